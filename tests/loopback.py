"""`python tests/loopback.py COMMAND...` runs a command with no network but 127.0.0.1, and a home of its own.

Ray must only be started this way: it asks cloud metadata addresses and sends a usage report, even with statistics
off. Where the system allows no network namespace the command is skipped, or fails if HEADRACE_NO_SKIPS is set.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

_UNSHARE = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
_SET_FLAGS, _UP = 0x8914, 1


def is_isolated():
    return [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"] and (
        "HEADRACE_LOOPBACK" in os.environ
    )


def _inside(command):
    with socket.socket() as probe:
        fcntl.ioctl(probe, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # with this, Ray asks for no metadata
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}
        variables = {**os.environ, **quiet, "HOME": home, "RAY_TMPDIR": home, "HEADRACE_LOOPBACK": "1"}
        return subprocess.run(command, env=variables).returncode


def main(arguments):
    if arguments[0] == "--inside":
        return _inside(arguments[1:])
    if not shutil.which("unshare") or subprocess.run([*_UNSHARE, "true"]).returncode:
        print(
            "Skipped: Ray needs a network namespace here, which this system does not allow.", file=sys.stderr
        )
        return int("HEADRACE_NO_SKIPS" in os.environ)
    return subprocess.run([*_UNSHARE, sys.executable, __file__, "--inside", *arguments]).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
