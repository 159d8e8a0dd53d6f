"""Test thread counts, caches and clocks in restricted environments."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from simgnn import jit
from simgnn.training.logs import write_logs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses libgomp and XDG directories")
KERNEL_SCRIPT = """
import ctypes
from simgnn.jit import compile_kernel, get_thread_count

@compile_kernel()
def increment(value):
    return value + 1

get_thread_count()
print(increment(1), ctypes.CDLL("libgomp.so.1").omp_get_max_threads(), increment.stats.cache_path)
"""


def test_kernel_runs_without_writable_home_and_keeps_openmp_thread_count(tmp_path):
    (tmp_path / "script.py").write_text(KERNEL_SCRIPT)
    for name in ("home", "__pycache__"):  # a file blocks a directory, even for root
        (tmp_path / name).touch()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "NUMBA_"))}
    environment |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)}
    # torch takes its thread count from this OpenMP runtime when it is imported later.
    environment |= {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "3"}
    environment |= {"NUMBA_THREADING_LAYER": "omp"}
    command = [sys.executable, tmp_path / "script.py"]
    value, thread_count, cache = subprocess.check_output(command, env=environment).decode().split()
    assert (value, thread_count) == ("2", "1")
    assert Path(cache).is_relative_to(tmp_path / f"simgnn-{os.getuid()}")
    assert any(Path(cache).glob("*.nbi"))


def test_temporary_cache_avoids_a_directory_that_others_can_write(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    shared_directory = tmp_path / f"simgnn-{os.getuid()}"
    shared_directory.mkdir()
    shared_directory.chmod(0o777)
    root = jit._create_temporary_cache_root.__wrapped__()
    assert root != shared_directory and root.stat().st_mode & 0o777 == 0o700


def test_tensorboard_events_from_1970_are_rewritten_with_unix_time(tmp_path):
    now = time.time()
    for start_time in (0.0, now):
        write_logs(tmp_path, [[100, 2.0, 0.5, None], [200, 5.0, 0.25, None]], start_time)
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [event.wall_time - now for event in events] == pytest.approx([2, 5], abs=1e-3)
