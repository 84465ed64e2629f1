"""The input files of a reader: finding them, sharing them out, and noticing that they change."""

import collections
import contextlib
import fnmatch
import glob
import os
import pathlib
import stat
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

from headrace.engine import Code, GraphError, StatusError, check_count
from headrace.storage.manifest import MANIFEST, PART, part_name, read_manifest, size_fault

from .compression import BrokenStream, check_compression, compression_of, decompress

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]
Pieces = Generator[tuple[int, bytes]]
"""A file's content. Each piece comes with how far the reading has come on disk."""
_Asked = collections.defaultdict[str, set[str]]
"""For each folder that was searched, the patterns of the names that were looked for in it."""

_CHECKSUMMED_BYTES = 256 << 20
_SAMPLE_BYTES = 1 << 20
_NOT_DATA = {"_SUCCESS", "_metadata", "_common_metadata", "_temporary"}
"""What Spark and Dask leave beside their output. The last holds attempts that were never committed."""


@dataclass(frozen=True)
class InputFile:
    """A file as it was when the reader was made."""

    name: str
    """As the user gave it."""
    path: str
    size: int
    modified_ns: int
    compression: str | None
    share: tuple[int, int] = (0, 1)
    """This shard takes part `index` of `count` of the rows."""

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with open(self.path, "rb") as stream:
            self.check(stream)
            yield stream

    def check(self, stream: BinaryIO) -> None:
        now = os.fstat(stream.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.size, self.modified_ns):
            raise StatusError(
                Code.DATA_LOSS if now.st_size < self.size else Code.FAILED_PRECONDITION,
                f"{self.name} has changed since the reader was made: it had {self.size} bytes, "
                f"and has been written to and now ends at offset {now.st_size}",
            )

    def chunks(self, chunk_bytes: int, start: int = 0) -> Iterator[tuple[int, bytes]]:
        """The bytes on disk, each chunk with the offset of its end."""
        with self.open() as stream:
            stream.seek(start)
            while True:
                chunk = stream.read(chunk_bytes)
                self.check(stream)
                if not chunk:
                    return
                yield stream.tell(), chunk

    def content(self, piece_bytes: int, start: int = 0) -> Pieces:
        """The bytes from the offset `start` on, decompressed."""
        if self.compression is None:
            yield from self.chunks(piece_bytes, start)
            return
        try:
            yield from skip(decompress(self.chunks(piece_bytes // 4), self.compression, piece_bytes), start)
        except BrokenStream as broken:
            raise damaged(self.name, *broken.args) from None

    def expansion(self) -> float:
        """Estimate the bytes of content for each byte on disk, from the front. A fault is left for the reading."""
        reached = size = 0
        with (
            contextlib.suppress(StatusError, OSError),
            contextlib.closing(self.content(_SAMPLE_BYTES // 8)) as pieces,
        ):
            while size < _SAMPLE_BYTES and (found := next(pieces, None)):
                reached, size = found[0], size + len(found[1])
        return max(1.0, size / max(1, reached))


def skip(pieces: Iterable[tuple[int, bytes]], start: int) -> Pieces:
    """The pieces after the first `start` bytes."""
    for reached, piece in pieces:
        if start < len(piece):
            yield reached, piece[start:]
        start = max(0, start - len(piece))


def damaged(name: str, offset: int, cause: object) -> StatusError:
    return StatusError(Code.DATA_LOSS, f"{name} is cut or damaged at offset {offset}: {cause}")


def find_files(owner: str, paths: Paths, compression: str | None, allow_incomplete: bool) -> list[InputFile]:
    check_compression(owner, compression)
    alone = isinstance(paths, str | bytes | os.PathLike)
    given = [paths] if isinstance(paths, str | bytes | os.PathLike) else list(paths)
    if not given:
        raise StatusError(Code.NOT_FOUND, f"{owner} was given an empty list of files")
    if isinstance(paths, set | frozenset):
        given.sort(key=os.fspath)
    asked: _Asked = collections.defaultdict(set)
    expanded = [(path, _expand(path, asked)) for path in map(os.path.expanduser, map(os.fsdecode, given))]
    files = []
    for name in (name for _, names in expanded for name in names):
        found = os.stat(name)
        if not stat.S_ISREG(found.st_mode):
            raise GraphError(f"{owner}: {name} is not a regular file, so it could not be read again")
        kind = compression_of(name) if compression == "infer" else compression
        files.append(InputFile(name, os.path.abspath(name), found.st_size, found.st_mtime_ns, kind))
    if not allow_incomplete:
        _check_outputs(owner, files, asked, one_file=alone and os.path.isfile(expanded[0][0]))
    for path, names in expanded:
        if not names:
            raise StatusError(Code.NOT_FOUND, f"{owner}: {_why_nothing(path)}")
    return files


def _expand(path: str, asked: _Asked) -> list[str]:
    if os.path.isdir(path):
        return list(_walk(path, asked))
    if os.path.exists(path):
        return [path]
    unasked = _NOT_DATA - set(path.split(os.sep))

    def matches(pattern: str) -> list[str]:
        return [m for m in sorted(glob.glob(pattern, recursive=True)) if unasked.isdisjoint(m.split(os.sep))]

    folders, pattern = os.path.split(path)
    for manifest in matches(os.path.join(folders, MANIFEST)):  # also where no file matches
        asked[os.path.abspath(manifest.removesuffix(str(MANIFEST)))].add(pattern)
    inside = (_walk(match, asked) if os.path.isdir(match) else [match] for match in matches(path))
    return list(dict.fromkeys(name for some in inside for name in some))


def _walk(folder: str, asked: _Asked) -> Iterator[str]:
    """Hidden entries are left out, such as what a sink has staged."""
    asked[os.path.abspath(folder)].add("*")
    for name in sorted(os.listdir(folder)):
        if not name.startswith(".") and name not in _NOT_DATA:
            path = os.path.join(folder, name)
            yield from _walk(path, asked) if os.path.isdir(path) else [path]


def _why_nothing(path: str) -> str:
    if os.path.isdir(path):
        return (
            f"the folder {path} holds no files (a sink that got no rows leaves none, unless empty_file=True)"
        )
    return f"there is no file {path}" if glob.escape(path) == path else f"no file matches {path}"


def _check_outputs(owner: str, files: list[InputFile], asked: _Asked, one_file: bool) -> None:
    """Refuse to read a part of a sink's output as if it were all. One file that the user named is whole in itself.

    The manifests are read after the files were listed, so a job that changes a folder meanwhile is noticed too.
    """
    listed: dict[str, dict[str, int]] = {folder: {} for folder in asked}
    for file in files:
        folder, name = os.path.split(file.path)
        listed.setdefault(folder, {})[name] = file.size
    for folder, sizes in listed.items():
        advice = (
            f"to read what is there, pass allow_incomplete=True to {owner}, or delete {folder}/{MANIFEST}"
        )
        if (manifest := read_manifest(pathlib.Path(folder), advice)) is None:
            continue
        names = [part_name(0, 0, manifest.suffix), *manifest.files]
        wanted = {name for pattern in asked[folder] for name in fnmatch.filter(names, pattern)}
        wanted.update(filter(PART.fullmatch, sizes))
        if wanted and not manifest.finished and not one_file:
            raise StatusError(
                Code.FAILED_PRECONDITION,
                f"{folder} is unfinished: the job that writes it has failed, was stopped or is still running; {advice}",
            )
        for name in sorted(wanted & manifest.files.keys()):
            if fault := size_fault(os.path.join(folder, name), sizes.get(name), manifest.files[name]):
                raise StatusError(Code.DATA_LOSS, f"{fault}; {advice}")


def take_shard(owner: str, files: list[InputFile], shard: tuple[int, int]) -> list[InputFile]:
    """Files are dealt out whole for as long as every shard gets one. The rest are shared by rows."""
    if not isinstance(shard, Sequence) or len(shard) != 2:
        raise GraphError(f"{owner}: shard must be (index, count), not {shard!r}")
    index = check_count(owner, "the shard's index", shard[0], least=0)
    count = check_count(owner, "the number of shards", shard[1])
    if index >= count:
        raise GraphError(f"{owner}: the index of one of {count} shards is 0 to {count - 1}, not {index}")
    whole = len(files) // count * count
    shared = [replace(file, share=((index + n) % count, count)) for n, file in enumerate(files[whole:])]
    return files[index:whole:count] + shared


def fingerprints(files: Sequence[InputFile]) -> dict[str, str]:
    """What tells each file from a changed one: its content if the input is small, or else its time."""
    small = sum(file.size for file in files) <= _CHECKSUMMED_BYTES
    return {
        file.name: f"{file.size} bytes, "
        + (f"checksum {_checksum(file):08x}" if small else f"modified at {file.modified_ns} ns")
        for file in files
    }


def _checksum(file: InputFile) -> int:
    from isal import isal_zlib

    checksum = 0
    for _, chunk in file.chunks(1 << 20):
        checksum = isal_zlib.crc32(chunk, checksum)
    return checksum
