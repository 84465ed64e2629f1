"""The purchases example runs beside its plain script, on public data that lies beside the checkout."""

from pathlib import Path
from typing import Any

from isal import igzip

from examples import purchases, purchases_plain
from headrace.engine import Flow
from headrace.nodes import ReadCsv, WriteJsonl

from .workload import CHECKOUT, WORKERS, Contender, Inputs, Workload

_PUBLIC = CHECKOUT.parent / "shared/data/interactions/purchases.csv.gz"
_ROWS = 1_464_471


def write_purchases(folder: Path, count: int, by_time: bool) -> None:
    """Copy the first rows. They are in order of user, so sorting them by time interleaves the users."""
    header, *rows = igzip.decompress(_PUBLIC.read_bytes()).splitlines(keepends=True)[: count + 1]
    if by_time:
        rows.sort(key=lambda row: int(row.rpartition(b",")[2]))
    (folder / _PUBLIC.name).write_bytes(igzip.compress(header + b"".join(rows)))


class Purchases(Workload):
    def __init__(self, inputs: Inputs) -> None:
        if not _PUBLIC.exists():
            raise FileNotFoundError(f"the public data is not at {_PUBLIC}")
        self.count, self.path = min(_ROWS, inputs.scaled(_ROWS)), _PUBLIC
        if inputs.quick or inputs.variant:
            self.path = inputs.generated(write_purchases, self.count, inputs.variant) / _PUBLIC.name
        self.title = f"{self.count:,} purchases in order of {'time' if inputs.variant else 'user'}"

    def flow(self, out: Path) -> Flow[Any]:
        """This is the example's flow, except that the reader has two workers too."""
        reader = ReadCsv(self.path, types=purchases.COLUMNS, workers=WORKERS)
        return reader | purchases.histories(WORKERS) | WriteJsonl(out)

    def plain(self, out: Path) -> None:
        purchases_plain.convert(self.path, out / "all.jsonl")

    def rivals(self) -> list[Contender]:
        return [Contender("the plain script", self.plain)]
