"""Readers of files, and the bases for writing another."""

from .csv import ReadCsv
from .jsonl import ReadJsonl
from .lines import ReadLines
from .npy import ReadNpy
from .parquet import ReadParquet
from .text import BadRow, TextOptions, TextReader
from .tfrecord import ReadTFRecord

__all__ = [
    "BadRow",
    "ReadCsv",
    "ReadJsonl",
    "ReadLines",
    "ReadNpy",
    "ReadParquet",
    "ReadTFRecord",
    "TextOptions",
    "TextReader",
]
