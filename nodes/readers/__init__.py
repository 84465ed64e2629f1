"""Readers of files, and the bases for writing another."""

from .csv import ReadCsv
from .jsonl import ReadJsonl
from .lines import ReadLines

__all__ = ["ReadCsv", "ReadJsonl", "ReadLines"]
