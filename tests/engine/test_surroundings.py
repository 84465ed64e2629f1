"""Where users run: scripts, notebooks, small containers, and under signals."""

import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from support import collect, finished, is_gone, python, script, wait_until

from headrace.engine import Carrier, WorkerDied
from headrace.nodes import Map, Source

IMPORTS = """
        import itertools, os, resource, signal, subprocess, sys, threading, time
        import numpy as np
        from headrace.engine import Carrier
        from headrace.nodes import Map, Source
"""


def start(folder, text):
    return python(script(folder, IMPORTS + text), cwd=folder)


def test_a_script_without_a_guard_prints_only_its_own(tmp_path):
    (tmp_path / "engine.py").write_text("def double(x): return 2 * x")
    text = """
        import engine
        print("once")
        print(list(Source(range(3)) | Map(engine.double, workers=2) | Map(lambda x: x + 1)))
        never_closed = iter(Source(itertools.count))
        next(never_closed)
    """
    assert finished(start(tmp_path, text)) == (0, "once\n[1, 3, 5]\n", "")


def test_kept_arrays_outgrow_the_edge_memory_with_few_descriptors(tmp_path):
    text = """
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with Carrier(Source(range(640)) | Map(lambda n: np.full(25_000, n), workers=4), memory=32 << 20) as carrier:
            kept = list(carrier)
        print(all((array == n).all() for n, array in enumerate(kept)), len(kept))
        shared = [line for line in open("/proc/self/maps") if "memfd" in line and line.split()[1].endswith("s")]
        del kept
        print(bool(shared) or "memfd" in open("/proc/self/maps").read())
    """
    assert finished(start(tmp_path, text)) == (0, "True 640\nFalse\n", "")


def test_32_workers_feed_32(tmp_path):
    text = """
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        print(list(Source(range(5000)) | Map(str, workers=32) | Map(int, workers=32)) == list(range(5000)))
    """
    assert finished(start(tmp_path, text)) == (0, "True\n", "")


def test_a_small_dev_shm(tmp_path):
    text = "        print(sum(a[-1] for a in Source(range(40)) | Map(lambda n: np.full(2_500_000, n), workers=8)))"
    mounted = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m none /dev/shm && "$@"',
        "-",
    ]
    if subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    done = subprocess.run(
        [*mounted, sys.executable, script(tmp_path, IMPORTS + text)], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "780\n", "")


def test_a_cell_is_redefined(tmp_path):
    text = """
        cell = '''
        import dataclasses
        @dataclasses.dataclass
        class Row:
            n: int
        make = lambda n: Row(n * FACTOR)
        rows = list(Source([1]) | Map(make, workers=2))
        print(rows, isinstance(rows[0], Row))
        '''
        for factor in "23":
            exec(cell.replace("FACTOR", factor))
    """
    assert finished(start(tmp_path, text)) == (0, "[Row(n=2)] True\n[Row(n=3)] True\n", "")


LOCK = threading.Lock()


def under_the_lock(n):
    with LOCK:
        return n


def test_a_lock_that_the_caller_holds_is_free_in_the_workers():
    with LOCK:
        assert collect(Source(range(9)) | Map(under_the_lock, max_items=4)) == list(range(9))


def test_a_carrier_in_a_thread_that_has_ended():
    with Carrier(Source(range(3)) | Map(str)) as carrier:
        got = []
        thread = threading.Thread(target=lambda: got.extend(carrier))
        thread.start()
        thread.join()
        assert list(carrier) == got == ["0", "1", "2"]
        assert carrier.stats()["Map(str)"].restarts == 0


STUCK = """
        def work(n):
            if n == 0:
                subprocess.Popen(["sleep", "1000"])
                subprocess.Popen(["sleep", "1000"], start_new_session=True)
            print("busy", flush=True)
            time.sleep(1000) if n == 0 else sum(range(10**15))
        flow = Source(range(2)) | Map(work, workers=2)
"""


def when_busy(process):
    assert process.stdout.read(10).count("busy") == 2
    return [child.pid for child in psutil.Process(process.pid).children(recursive=True)]


def test_killing_the_caller_ends_every_descendant(tmp_path):
    process = start(tmp_path, STUCK + "        list(flow)")
    descendants = when_busy(process)
    assert len(descendants) == 6
    process.kill()
    finished(process)
    wait_until(lambda: all(map(is_gone, descendants)))


def test_killing_the_carrier_ends_the_job_and_every_descendant(tmp_path):
    process = start(tmp_path, STUCK + "        list(flow)")
    descendants = when_busy(process)
    psutil.Process(process.pid).children()[0].kill()
    status, _, err = finished(process)
    assert status == 1 and WorkerDied.__name__ in err and "the carrier's process" in err
    wait_until(lambda: all(map(is_gone, descendants)))


def test_one_ctrl_c_during_long_items(tmp_path):
    text = """
        try:
            list(flow)
        except KeyboardInterrupt:
            print(list(Source([1]) | Map(str)))
    """
    process = start(tmp_path, STUCK + text)
    descendants = when_busy(process)
    os.killpg(process.pid, signal.SIGINT)
    assert finished(process) == (0, "['1']\n", "")
    assert all(map(is_gone, descendants))


def test_one_ctrl_c_during_start_up_and_the_carrier_goes_on(tmp_path):
    text = """
        with Carrier(Source(range(3)) | Map(str, workers=4)) as carrier:
            try:
                items = iter(carrier)
                os.killpg(0, signal.SIGINT)
                time.sleep(1000)
            except KeyboardInterrupt:
                print(list(carrier))
    """
    assert finished(start(tmp_path, text)) == (0, "['0', '1', '2']\n", "")


def test_a_handler_for_sigterm_takes_the_state(tmp_path):
    text = """
        flow = Source(range(100_000)) | Map(str, workers=2)
        states = []
        with Carrier(flow) as carrier:
            signal.signal(signal.SIGTERM, lambda *_: states.append(carrier.state_dict()))
            for item in carrier:
                if item == "500":
                    os.killpg(0, signal.SIGTERM)
                    break
        with Carrier(flow) as carrier:
            carrier.load_state_dict(*states)
            print(list(carrier) == [str(n) for n in range(501, 100_000)])
    """
    assert finished(start(tmp_path, text)) == (0, "True\n", "")


def test_a_limit_on_file_sizes_is_named():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))"
    status, _, err = finished(python("-c", f"{limit}; from headrace.nodes import Source; list(Source([1]))"))
    assert status == 1 and "(ulimit -f)" in err
