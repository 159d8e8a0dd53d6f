"""Measure training throughput with one and with two single-threaded processes.

Usage: processes.py DATA... All processes use the same batch size, so the sample count is
proportional to steps times processes.
"""

import csv
import os
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from timing import format_table

STEP_COUNT, WARMUP_STEP_COUNT = 1500, 300  # each process builds its meshes during warm-up


def measure_steps_per_second(data: str, process_count: int) -> float:
    """Measure over the log.csv intervals that include no validation."""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", str(process_count)]
    with tempfile.TemporaryDirectory() as run:
        command = [*launcher, "-m", "simgnn", "train", data, "-o", run, "--steps", str(STEP_COUNT)]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, *command], env=environment, check=True, capture_output=True)
        rows = list(csv.DictReader(Path(run, "log.csv").read_text().splitlines()))
    rows = [row for row in rows if int(row["step"]) >= WARMUP_STEP_COUNT]
    intervals = [(a, b) for a, b in pairwise(rows) if not a["valid_mse20"]]
    step_count, seconds = (
        sum(float(b[k]) - float(a[k]) for a, b in intervals) for k in ("step", "seconds")
    )
    return step_count / seconds


if __name__ == "__main__":
    rows = []
    for data in sys.argv[1:]:
        serial_rate, parallel_rate = (measure_steps_per_second(data, count) for count in (1, 2))
        speedup = 2 * parallel_rate / serial_rate
        rows.append(
            [Path(data).stem, f"{serial_rate:.1f}", f"{parallel_rate:.1f}", f"**{speedup:.2f}x**"]
        )
    print(format_table(["Data", "One process, steps a second", "Two", "Examples a second"], rows))
