"""`ReadTFRecord`. Lengths are verified where the blocks are cut, and payloads by the workers."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.engine import Many, Reject

from ..tfexample.records import FRAMING_BYTES, Records, unframe
from .blocks import Block, Scan
from .files import damaged
from .streams import StreamReader


class ReadTFRecord(StreamReader):
    """Each record as bytes, with both checksums verified. A batch is `Records`, a packed sequence of bytes."""

    piece_bytes = 1 << 20

    def scan(self, block: Block, final: bool) -> Scan:
        from ..tfexample import framing

        framed = np.frombuffer(block.buffer, np.uint8)
        bounds = np.empty(len(framed) // FRAMING_BYTES + 1, np.int64)
        count, fault = framing.walk(framed, self.max_record_bytes, bounds)
        scan = Scan(bounds[:count], bounds[1 : count + 1], int(bounds[count]))
        offset, left = block.offset + scan.used, len(framed) - scan.used
        if fault == framing.TOO_LONG:
            scan.error = self.too_long(block, scan.used)
        elif fault == framing.BAD_LENGTH:
            hint = "" if offset else "; is it a TFRecord file, and is its compression the one given?"
            scan.error = damaged(block.name, offset, f"the record there has a damaged length{hint}")
        elif final and left:
            scan.error = damaged(block.name, offset, f"the record there ends after {left} bytes")
        return scan

    def within_limit(self, block: Block, scan: Scan) -> Scan:
        return scan  # a long record has been refused by its header

    def parse(self, block: Block) -> Iterator[Any]:
        size = self.batch_size or len(block.ends)
        for first in range(0, len(block.ends), size):
            some = slice(first, first + size)
            records, bad = unframe(block.buffer, block.starts[some], block.ends[some])
            runs = [records[a + 1 : b] for a, b in itertools.pairwise([-1, *bad, size])] if bad else [records]
            for run, index in itertools.zip_longest(runs, bad):
                if not self.batch_size:
                    yield Many(run)
                if index is not None:
                    cause = "the record there does not match its checksum"
                    yield Reject(records[index], damaged(block.name, block.offset_of(first + index), cause))
            if self.batch_size and len(bad) < len(records):
                yield Records.concatenate(runs)
