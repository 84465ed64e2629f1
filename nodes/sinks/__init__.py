"""Sinks that write folders of files, with each item once."""

from ..formulas import unguard_formula
from .base import Encoded, FileSink, SinkOptions
from .csv import WriteCsv
from .jsonl import WriteJsonl
from .npy import WriteNpy
from .parquet import WriteParquet
from .tfrecord import WriteTFRecord

__all__ = [
    "Encoded",
    "FileSink",
    "SinkOptions",
    "WriteCsv",
    "WriteJsonl",
    "WriteNpy",
    "WriteParquet",
    "WriteTFRecord",
    "unguard_formula",
]
