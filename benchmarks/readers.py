"""Time every reader at sizes a factor of ten apart in nodes, frames and trajectories. Linux only.

python benchmarks/readers.py [READER]...   # all readers, or those whose names contain a READER
python benchmarks/readers.py gigabyte      # import a 1 GB TFRecord
"""

import ctypes
import gc
import importlib.util
import logging
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from reader_inputs import (
    FORMATS,
    MIN_NODE_COUNT,
    UNMEASURED_READERS,
    Format,
    Run,
    encode_particle_record,
)
from timing import format_table

import simgnn
from simgnn.formats.registry import READERS

MIN_SIZE = (MIN_NODE_COUNT, 3, 1)  # nodes, frames and trajectories
LIBC = ctypes.CDLL(None)


def read_cpu_seconds() -> float:
    """Return the CPU time of this process, and of its running and finished children."""
    finished = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds, clock = time.process_time() + finished.ru_utime + finished.ru_stime, ctypes.c_int()
    for worker in psutil.Process().children():
        LIBC.clock_getcpuclockid(worker.pid, ctypes.byref(clock))
        seconds += time.clock_gettime(clock.value)
    return seconds


def measure_read_seconds(source_format: Format, size: tuple[int, ...], repeat_count: int) -> float:
    """Write a source of `size`, and return the least CPU time that reading all of it takes."""
    node_count, frame_count, trajectory_count = size
    durations = []
    with tempfile.TemporaryDirectory() as name:
        for seed in range(trajectory_count):
            source_format.write(Path(name) / f"run{seed}", Run(node_count, frame_count, seed))
        for _ in range(repeat_count):
            for file in Path(name).rglob("*"):
                os.utime(file)  # the check of an unchanged HDF5 file is cached
            LIBC.malloc_trim(0)  # otherwise only the smaller size finds freed memory to reuse
            start_time = read_cpu_seconds()
            entries = simgnn.open_dataset(Path(name) / source_format.pattern).entries
            frame_counts = [entry.read().load_frames().frames for entry in entries]
            durations.append(read_cpu_seconds() - start_time)
    if frame_counts != [frame_count if source_format.sizes[1] else 1] * trajectory_count:
        raise RuntimeError(f"{source_format.reader} of size {size} has {frame_counts} frames.")
    return min(durations)


def measure_format(source_format: Format) -> list[str]:
    """Return the table row of `source_format`: the larger size, time and ratio for each axis."""
    measure_read_seconds(source_format, MIN_SIZE, 1)  # starts the worker and imports the reader
    row = [", ".join(filter(None, [source_format.reader, source_format.variant]))]
    for axis, count in enumerate(source_format.sizes):
        if not count:
            row += ["", ""]
            continue
        small_seconds, large_seconds = (
            measure_read_seconds(source_format, (*MIN_SIZE[:axis], n, *MIN_SIZE[axis + 1 :]), k)
            for n, k in ((count, 2), (10 * count, 1))
        )
        row += [f"{10 * count:,} in {large_seconds:.2f} s", f"{large_seconds / small_seconds:.1f}"]
    print(*row, sep=" | ", file=sys.stderr)
    return row


def measure_readers(name_filters: list[str]) -> None:
    covered_names = {*UNMEASURED_READERS, *(source_format.reader for source_format in FORMATS)}
    if missing_names := [reader.name for reader in READERS if reader.name not in covered_names]:
        sys.exit(f"reader_inputs.FORMATS lacks: {', '.join(missing_names)}.")
    formats = [f for f in FORMATS if any(text in f.reader for text in name_filters or [""])]
    if not importlib.util.find_spec("lasso"):
        print("LS-DYNA is not measured, since simgnn[lsdyna] is not installed.", file=sys.stderr)
        formats = [f for f in formats if "LS-DYNA" not in f.reader]
    logging.getLogger("simgnn").setLevel(logging.ERROR)
    gc.freeze()  # a full collection of the imported modules would land in one arbitrary measurement
    header = ["Reader", "Nodes", "Ratio", "Frames", "Ratio", "Trajectories", "Ratio"]
    print(format_table(header, [measure_format(source_format) for source_format in formats]))
    print(f"\nThe run took {read_cpu_seconds():.0f} s of CPU time.")


def measure_gigabyte_import() -> None:
    start = np.random.default_rng(0).random((1000, 2))
    record = encode_particle_record(start + np.arange(1001)[:, None, None] ** 2 * 1e-7, [5] * 1000)
    with tempfile.TemporaryDirectory() as name:
        with (source := Path(name) / "train.tfrecord").open("wb") as file:
            file.writelines([record] * (10**9 // len(record) + 1))
        start_time = time.perf_counter()
        command = [sys.executable, "-m", "simgnn", "import", source, "-o", Path(name) / "out.h5"]
        subprocess.run(command, check=True)
        rate = source.stat().st_size / 1e6 / (time.perf_counter() - start_time)
    peak_memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"{rate:.0f} MB/s, in {peak_memory:.0f} MB of memory")


if __name__ == "__main__":
    if sys.argv[1:] == ["gigabyte"]:
        measure_gigabyte_import()
    else:
        measure_readers(sys.argv[1:])
