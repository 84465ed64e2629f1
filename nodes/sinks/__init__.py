"""Sinks that write folders of files, with each item once."""

from .base import Encoded, FileSink, SinkOptions
from .jsonl import WriteJsonl

__all__ = ["Encoded", "FileSink", "SinkOptions", "WriteJsonl"]
