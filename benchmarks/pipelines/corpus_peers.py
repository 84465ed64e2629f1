"""datatrove, Daft and HF datasets do the corpus job here. They may call home, so they only run without a network.

python -m venv .venv-corpus
.venv-corpus/bin/pip install --editable . --requirement benchmarks/requirements-corpus.txt
export DO_NOT_TRACK=1 HF_HUB_OFFLINE=1
.venv-corpus/bin/python tests/loopback.py .venv-corpus/bin/python -m benchmarks corpus
"""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .corpus import LEAST_CHARACTERS, SPACES, Document, annotate, clean, is_long
from .workload import WORKERS, Contender


def _datatrove_steps(documents: Iterable[Any], rank: int, world_size: int) -> Iterator[Any]:
    for document in documents:
        if is_long(fields := clean({"text": document.text})):
            document.metadata |= annotate(fields)
            yield document


def _flattened(writer: object, document: Any) -> Document:
    """This spares the deep copy that the writer makes by default."""
    return {"id": document.id, **document.metadata}


def _datatrove(shards: list[Path], out: Path) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    reader = JsonlReader(str(shards[0].parent), add_file_path=False)
    writer = JsonlWriter(str(out), compression=None, adapter=_flattened)
    steps, logs = [reader, _datatrove_steps, writer], str(out / "logs")
    LocalPipelineExecutor(steps, len(shards), WORKERS, logs, start_method="fork").run()


def _daft(shards: list[Path], out: Path) -> None:
    """Daft gets its native expressions, so no Python runs for a document. Its writer does not keep the order."""
    import daft
    from daft.functions import count_matches, length, regexp_replace, strip

    daft.set_runner_native(num_threads=WORKERS)
    text = daft.col("text")
    frame = daft.read_json(list(map(str, shards)))
    frame = frame.with_column("text", strip(regexp_replace(text, SPACES.pattern, " ")))
    frame = frame.with_column("characters", length(text)).where(daft.col("characters") >= LEAST_CHARACTERS)
    frame.with_column("words", count_matches(text, " ").cast(daft.DataType.int64()) + 1).write_json(out)


def _datasets_steps(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    rows = (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
    kept = list(map(annotate, filter(is_long, map(clean, rows))))
    return {name: [row[name] for row in kept] for name in (*batch, "characters", "words")}


def _datasets(shards: list[Path], out: Path) -> None:
    import datasets

    datasets.disable_progress_bars()
    dataset = datasets.Dataset.from_json(
        list(map(str, shards)), cache_dir=str(out / "cache"), num_proc=WORKERS
    )
    dataset = dataset.map(_datasets_steps, batched=True, num_proc=WORKERS)
    dataset.to_json(out / "all.jsonl", num_proc=WORKERS, force_ascii=False)


def optional_peers(shards: list[Path]) -> list[Contender]:
    peer = functools.partial(Contender, calls_home=True)
    datatrove = "datatrove.executor", "datatrove.pipeline.readers", "datatrove.pipeline.writers"
    return [
        peer("datatrove", functools.partial(_datatrove, shards), datatrove),
        peer("Daft, in any order", functools.partial(_daft, shards), ("daft.functions",), ordered=False),
        peer("HF datasets", functools.partial(_datasets, shards), ("datasets",)),
    ]
