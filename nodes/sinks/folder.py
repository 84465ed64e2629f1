"""An output folder, and the way of a file into it.

Each job has a hidden staging folder there. A file grows in it as `NAME.spool`, which a restart can cut back. Once
it is committed it becomes `NAME`, still in staging, and is then renamed into view. Each step can be repeated.

A writer of an earlier attempt may live on, on a host that was cut off. It can change nothing: each attempt has its
own staging folder, which only the caller creates; whatever changes the view is a rename into or out of that folder;
and a spool that an earlier attempt may have open is replaced by a copy.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from headrace.engine import Code, Job, StatusError
from headrace.storage.disk import DISK, Lock

_PART = re.compile(r"part-\d{5,}-\d{7,}(\..+)?")
_STAGING = re.compile(r"\.headrace-[0-9a-f]+(\.\w+)?")
"""The job's id and, if it was resumed, the attempt."""
_RESUMABLE = "resumable"
"""In staging: a checkpointed job has yet to publish all its files."""
_REPLACING = "replacing"
"""In staging: the files in view are an earlier job's, and stay until a whole epoch can take their place."""


class OutputFolder:
    def __init__(self, path: Path, suffix: str, job: Job) -> None:
        self._path = path
        self._suffix = suffix
        self._job = job
        self._staging = path / f".headrace-{job.id}{f'.{job.attempt}' if job.attempt else ''}"

    @contextlib.contextmanager
    def claim(self, overwrite: bool) -> Iterator[None]:
        """In the caller: lock the folder and provide the staging, for as long as the job runs."""
        if self._job.resumed and not self._stagings_of_job():
            raise self._lost("its unfinished output")
        if self._path.is_file():
            raise StatusError(Code.INVALID_ARGUMENT, f"{self._path} is a file, but a sink writes a folder")
        self._path.mkdir(parents=True, exist_ok=True)
        refusal = f"another sink is writing to {self._path}; each needs a folder of its own"
        with contextlib.closing(Lock(self._path, refusal)):
            if self._stagings_of_job():
                self._take_over()
            else:
                self._prepare(overwrite)
            try:
                yield
            finally:
                if self._job.finished or not self._job.checkpointed:
                    shutil.rmtree(self._staging, ignore_errors=True)

    def enter(self) -> None:
        """In the interceptor, which starts only once the job's checkpoint exists."""
        if self._job.checkpointed:
            (self._staging / _RESUMABLE).touch()
            for folder in self._staging, self._path, self._path.parent:
                DISK.sync_folder(folder)

    def spool(self, epoch: int, number: int) -> Path:
        return self._staging / f"{self._name(epoch, number)}.spool"

    def sync(self) -> None:
        DISK.sync_folder(self._staging)

    def rewind(self, epoch: int, number: int, length: int) -> None:
        """Drop all that was written after `length` bytes of that file."""
        spool = self.spool(epoch, number)
        in_view = set() if self.replacing else set(os.listdir(self._path))
        if self._name(epoch, number) in in_view:
            raise StatusError(
                Code.ALREADY_EXISTS, f"{self._path} already holds this job's output of epoch {epoch}"
            )
        if self._job.resumed:
            present = in_view | {name.removesuffix(".spool") for name in os.listdir(self._staging)}
            for earlier in range(number):
                if (name := self._name(epoch, earlier)) not in present:
                    raise self._lost(name)
        if length:
            if not spool.exists() or spool.stat().st_size < length:
                raise self._lost(f"the end of {spool.name}")
            self._cut_back(spool, length)
        for path in self._staging.glob("part-*"):
            earlier_in_epoch = self._name(epoch, 0) <= path.name < self._name(epoch, number)
            if not earlier_in_epoch and not (length and path == spool):
                path.unlink()

    def complete(self, epoch: int, number: int, convert: Callable[[Path, Path], None] | None) -> None:
        """Make the finished file of a committed spool, unless that is done."""
        spool, target = self.spool(epoch, number), self._staging / self._name(epoch, number)
        if not spool.exists():
            return
        source = spool
        if convert is not None:
            source = self._staging / f"converting-{target.name}"
            source.unlink(missing_ok=True)
            convert(spool, source)
        if self._job.checkpointed or self.replacing:
            _sync_file(source)
        source.rename(target)
        if self._job.checkpointed:
            self.sync()
        spool.unlink(missing_ok=True)

    def publish(self, epoch: int, number: int) -> None:
        name = self._name(epoch, number)
        if not self.replacing and (self._staging / name).exists():
            (self._staging / name).rename(self._path / name)
            if self._job.checkpointed:
                DISK.sync_folder(self._path)

    def end_epoch(self, epoch: int, files: int) -> None:
        """All files are complete: publish those that were waiting for the old output to go."""
        if self.replacing:
            for name in self._parts():
                (self._path / name).rename(self._staging / "replaced").unlink()
            DISK.sync_folder(self._path)
            (self._staging / _REPLACING).unlink()
            self.sync()
        for number in range(files):
            self.publish(epoch, number)
        (self._staging / _RESUMABLE).unlink(missing_ok=True)

    @property
    def replacing(self) -> bool:
        return (self._staging / _REPLACING).exists()

    def _name(self, epoch: int, number: int) -> str:
        return f"part-{epoch:05}-{number:07}{self._suffix}"

    def _parts(self) -> list[str]:
        return [path.name for path in self._path.iterdir() if _PART.fullmatch(path.name) and path.is_file()]

    def _stagings_of_job(self) -> list[Path]:
        return [path for path in self._path.glob(".headrace-*") if path.stem == self._staging.stem]

    def _take_over(self) -> None:
        """One rename shuts out an earlier attempt. Its files then move to a new folder, because a network file
        system's client knows a folder by a handle that survives a rename."""
        retired = self._staging.with_suffix(".retired")
        for earlier in set(self._stagings_of_job()) - {self._staging, retired}:
            earlier.rename(retired)
        if retired.is_dir():
            self._staging.mkdir(exist_ok=True)
            for path in retired.iterdir():
                path.rename(self._staging / path.name)
            self.sync()
            retired.rmdir()
            DISK.sync_folder(self._path)

    def _cut_back(self, spool: Path, length: int) -> None:
        if not self._job.attempt:
            os.truncate(spool, length)
            return
        copy = self._staging / "copying"
        copy.unlink(missing_ok=True)  # an earlier attempt may still be writing to it
        shutil.copyfile(spool, copy)
        os.truncate(copy, length)
        _sync_file(copy)
        copy.rename(spool)
        self.sync()

    def _prepare(self, overwrite: bool) -> None:
        stagings = [path for path in self._path.iterdir() if _STAGING.fullmatch(path.name)]
        parts = self._parts()
        if not overwrite:
            if any((staging / _RESUMABLE).exists() for staging in stagings):
                raise StatusError(
                    Code.ALREADY_EXISTS,
                    f"{self._path} holds the output of an unfinished job; run that job again with its "
                    "checkpoint, choose another folder, or pass overwrite=True",
                )
            alike = [path.name for path in self._path.glob(f"[!.]*{self._suffix}") if path.is_file()]
            if others := parts or alike:
                raise StatusError(
                    Code.ALREADY_EXISTS,
                    f"{self._path} already holds output, such as {min(others)}; choose another folder, or "
                    "pass overwrite=True, which replaces the part files of earlier jobs and keeps all others",
                )
        for staging in stagings:
            shutil.rmtree(staging)
        self._staging.mkdir()
        if parts:
            (self._staging / _REPLACING).touch()
        if self._job.checkpointed:
            self.sync()
            DISK.sync_folder(self._path)

    def _lost(self, what: str) -> StatusError:
        return StatusError(
            Code.FAILED_PRECONDITION,
            f"the job cannot go on, because {what} is gone from {self._path}; "
            "to start afresh, delete its checkpoint and pass overwrite=True",
        )


def _sync_file(path: Path) -> None:
    with path.open("rb") as file:
        DISK.sync(file.fileno())
