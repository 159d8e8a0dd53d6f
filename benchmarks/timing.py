"""Benchmark helpers: time and memory measurement, a scalable scene and Markdown tables."""

import ctypes
import itertools
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

NEIGHBOR_COUNT = 15


def measure_seconds(function: Callable[[], object], budget: float = 2.0) -> float:
    """Return the median duration of calls within `budget` seconds, excluding a warm-up call.

    If only one call fits, return its duration.
    """
    durations: list[float] = []
    while sum(durations) < budget:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[1:] or durations)


def read_memory_megabytes(status_key: str) -> float:
    """Read `status_key` (`VmRSS` or `VmHWM`) of this process. Linux only."""
    match = re.search(rf"{status_key}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) / 1024


def measure_time_and_memory(
    function: Callable[[], object], budget: float, device: str = "cpu"
) -> dict[str, float]:
    """Return the duration (`ms`) and the peak memory increase (`mb`) of `function`."""
    if device == "cuda":
        from torch import cuda

        function()  # compiles its kernels
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        ms = 1000 * measure_seconds(lambda: (function(), cuda.synchronize()), budget)
        return {"ms": ms, "mb": (cuda.max_memory_allocated() - before) / 2**20}
    ctypes.CDLL(None).malloc_trim(0)  # otherwise reused free memory is not counted
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    before = read_memory_megabytes("VmRSS")
    return {
        "ms": 1000 * measure_seconds(function, budget),
        "mb": read_memory_megabytes("VmHWM") - before,
    }


def make_drifting_particles(particle_count: int, dim: int) -> tuple[np.ndarray, float]:
    """Return 8 frames of random particles in a unit box, and the radius for NEIGHBOR_COUNT."""
    rng = np.random.default_rng(0)
    radius = (NEIGHBOR_COUNT / particle_count / (np.pi if dim == 2 else 4 / 3 * np.pi)) ** (1 / dim)
    initial_position = rng.random((particle_count, dim))
    velocity = rng.normal(0, radius / 500, (8, particle_count, dim)).cumsum(0)
    return initial_position + velocity.cumsum(0), radius


def format_table(header: list[str], rows: list[list[str]]) -> str:
    lines = itertools.chain([header, ["---"] * len(header)], rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
