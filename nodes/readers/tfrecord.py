"""`ReadTFRecord`. Lengths are verified where the blocks are cut, and payloads by the workers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.engine import Many, Reject, StatusError

from ..tfexample import records
from .blocks import Block, Scan
from .files import damaged
from .streams import StreamReader


class ReadTFRecord(StreamReader):
    """Each record as bytes, with both checksums verified. A batch is `Records`, a packed sequence of bytes."""

    piece_bytes = 1 << 20

    def scan(self, block: Block, final: bool) -> Scan:
        from ..tfexample.framing import find_bounds

        framed = np.frombuffer(block.buffer, np.uint8)
        facts: dict[str, Any] = {
            "final": final,
            "max_record_bytes": self.max_record_bytes,
            "source": block.name,
        }
        count = used = 0
        fault = None
        try:  # only a fault in the first record is raised, so the second call is what finds one
            count, used = records.measure(framed, offset=block.offset, **facts)
            records.measure(framed[used:], offset=block.offset + used, **facts)
        except StatusError as error:
            fault = error
        bounds = np.empty(count + 1, np.int64)
        find_bounds(framed, bounds)
        return Scan(bounds[:-1], bounds[1:], used, fault)

    def within_limit(self, block: Block, scan: Scan) -> Scan:
        return scan  # a long record has been refused by its header

    def parse(self, block: Block) -> Iterator[Any]:
        framed = block.packed()
        bounds = np.concatenate(([0], np.cumsum(block.ends - block.starts)))
        size = self.batch_size or len(block.ends)
        for first in range(0, len(block.ends), size):
            stop, parts = min(first + size, len(block.ends)), []
            while first < stop:
                try:
                    sound, _ = records.scan(
                        framed[bounds[first] : bounds[stop]], max_record_bytes=self.max_record_bytes
                    )
                except StatusError:
                    offset = block.offset_of(first)
                    error = damaged(block.name, offset, "the record there does not match its checksum")
                    yield Reject(
                        bytes(framed[bounds[first] + records.HEADER_BYTES : bounds[first + 1] - 4]), error
                    )
                    first += 1
                    continue
                first += len(sound)
                if self.batch_size:
                    parts.append(sound)
                else:
                    yield Many(sound.tolist())
            if parts:
                yield records.Records.concatenate(parts)
