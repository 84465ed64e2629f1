"""TFRecord framing, and tf.Example without TensorFlow. numba loads when the first record is handled."""

from .arrays import RaggedArray, SparseArray
from .encoding import (
    EncodeExample,
    EncodeSequenceExample,
    encode_example,
    encode_examples,
    encode_sequence_example,
)
from .parsing import ParseExample, ParseSequenceExample, SequenceFeatures
from .partitions import RowLengths, RowLimits, RowSplits, RowStarts, UniformRowLength, ValueRowIds
from .records import Records
from .specs import FixedLen, FixedLenSequence, Ragged, Sparse, VarLen

__all__ = [
    "EncodeExample",
    "EncodeSequenceExample",
    "FixedLen",
    "FixedLenSequence",
    "ParseExample",
    "ParseSequenceExample",
    "Ragged",
    "RaggedArray",
    "Records",
    "RowLengths",
    "RowLimits",
    "RowSplits",
    "RowStarts",
    "SequenceFeatures",
    "Sparse",
    "SparseArray",
    "UniformRowLength",
    "ValueRowIds",
    "VarLen",
    "encode_example",
    "encode_examples",
    "encode_sequence_example",
]
