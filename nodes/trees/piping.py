"""A file's content, filtered through a shell command."""

import codecs
import contextlib
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import psutil

from headrace.engine import Code, StatusError

from ..readers.files import InputFile, Pieces

_FINE = (0, 128 + signal.SIGPIPE)
"""A broken pipe means that a later part of the command, such as `head`, had enough."""


def piped(command: str, file: InputFile, content: Pieces, piece_bytes: int) -> Pieces:
    arguments = ["bash", "-o", "pipefail", "-c", command]
    with (
        tempfile.TemporaryFile() as complaints,
        subprocess.Popen(
            arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=complaints
        ) as shell,
        ThreadPoolExecutor(1) as thread,
    ):
        assert shell.stdin and shell.stdout
        try:
            feeding, taken = thread.submit(_feed, content, shell.stdin), 0
            while piece := shell.stdout.read(piece_bytes):
                # How far the command has read depends on timing, so progress is a guess from its output.
                taken += len(piece)
                yield file.size * taken // (taken + 2 * file.size), piece
            feeding.result()
            if shell.wait() not in _FINE:
                complaints.seek(max(0, complaints.seek(0, 2) - 2000))
                said = complaints.read().decode(errors="replace").strip()
                cause = f"pipe_command {command!r} ended with the status {shell.returncode}: {said}"
                raise StatusError(Code.ABORTED, f"{file.name}: {cause.removesuffix(': ')}")
        finally:
            if shell.poll() is None:
                _end(psutil.Process(shell.pid))
            shell.stdout.close()


def _feed(content: Pieces, stdin: IO[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), stdin, contextlib.closing(content):
        for number, (_, piece) in enumerate(content):
            stdin.write(piece if number else piece.removeprefix(codecs.BOM_UTF8))


def _end(shell: psutil.Process) -> None:
    shell.suspend()  # so that it starts nothing more
    for process in (*shell.children(recursive=True), shell):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
