"""Documents in gzipped JSONL shards are cleaned with a regex, filtered, given two more fields and written as JSONL."""

import functools
import io
import multiprocessing
import random
import re
import zlib
from pathlib import Path
from typing import Any

import orjson
from isal import igzip

from headrace.engine import Flow
from headrace.nodes import Filter, Map, ReadJsonl, WriteJsonl

from .workload import WORKERS, Contender, Inputs, Workload

type Document = dict[str, Any]
SPACES = re.compile(r"\s+")
LEAST_CHARACTERS = 500


def clean(document: Document) -> Document:
    document["text"] = SPACES.sub(" ", document["text"]).strip()
    return document


def is_long(document: Document) -> bool:
    return len(document["text"]) >= LEAST_CHARACTERS


def annotate(document: Document) -> Document:
    document["characters"] = len(document["text"])
    document["words"] = document["text"].count(" ") + 1
    return document


def convert_shard(out: Path, shard: Path) -> None:
    with (
        io.BufferedReader(igzip.open(shard), 1 << 20) as lines,
        (out / shard.stem).open("wb", 1 << 20) as sink,
    ):
        for line in lines:
            if is_long(document := clean(orjson.loads(line))):
                sink.write(orjson.dumps(annotate(document), option=orjson.OPT_APPEND_NEWLINE))


def write_shards(folder: Path, count: int, shards: int, mean_sentences: int, tagged: bool) -> None:
    """Write made-up text with ragged spacing. A sentence has about 75 bytes, and one in fifty is not ASCII."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlucmfwyp", k=rng.randint(2, 8))) for _ in range(20_000)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    drawn = iter(rng.choices(words, weights, k=12 * 50_000))
    ends = rng.choices([". ", ".  ", ".\n\n", '?"\t', " café — "], [30, 8, 8, 3, 1], k=50_000)
    sentences = [" ".join(next(drawn) for _ in range(12)) + end for end in ends]
    for shard in range(shards):
        with igzip.open(folder / f"{shard:05}.jsonl.gz", "wb") as file:
            for number in range(count * shard // shards, count * (shard + 1) // shards):
                text = "".join(rng.choices(sentences, k=1 + int(rng.gammavariate(2, mean_sentences / 2))))
                document = {
                    "id": f"{number:09}",
                    "url": f"https://example.org/{rng.choice(words)}",
                    "text": text,
                }
                if tagged:
                    document["tags"] = rng.choices(words, k=rng.randint(1, 4))
                file.write(orjson.dumps(document, option=orjson.OPT_APPEND_NEWLINE))


class Corpus(Workload):
    def __init__(self, inputs: Inputs) -> None:
        count, shards, sentences = (30_000, 6, 80) if inputs.variant else (120_000, 32, 20)
        self.count, shards = inputs.scaled(count), max(shards, inputs.scaled(shards))
        self.folder = inputs.generated(write_shards, self.count, shards, sentences, inputs.variant)
        self.shards = sorted(self.folder.iterdir())
        self.title = f"{self.count:,} documents of about {sentences * 0.075:.1f} kB in {shards} shards"

    def flow(self, out: Path) -> Flow[Any]:
        return (
            ReadJsonl(self.folder, workers=WORKERS)
            | Map(clean, workers=WORKERS)
            | Filter(is_long, workers=WORKERS)
            | Map(annotate, workers=WORKERS)
            | WriteJsonl(out)
        )

    def pool(self, out: Path) -> None:
        with multiprocessing.Pool(WORKERS) as pool:
            pool.map(functools.partial(convert_shard, out), self.shards, chunksize=1)

    def rivals(self) -> list[Contender]:
        from .corpus_peers import optional_peers

        return [Contender("Pool, a shard a task", self.pool), *optional_peers(self.shards)]

    def digest_files(self, paths: list[Path], ordered: bool) -> object:
        """Compare values, because the peers differ in how they escape text and order keys."""
        documents = (orjson.loads(line) for path in paths for line in path.read_bytes().splitlines())
        sums = [
            (each["id"], zlib.crc32(orjson.dumps(each, option=orjson.OPT_SORT_KEYS))) for each in documents
        ]
        return len(sums), zlib.crc32(orjson.dumps(sums if ordered else sorted(sums)))
