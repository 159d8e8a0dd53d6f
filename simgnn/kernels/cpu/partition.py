"""Partitioning of rows and nodes among threads."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from simgnn.jit import compile_kernel, get_thread_count


def partition_rows(row_count: int) -> np.ndarray:  # [threads + 1]
    """Return each thread's row bounds. Static partitions keep floating-point sums reproducible."""
    thread_count = get_thread_count()
    return np.arange(thread_count + 1) * row_count // thread_count


def partition_nodes(row_offsets: np.ndarray, node_cost: int) -> np.ndarray:  # [threads + 1]
    """Return each thread's node bounds, with a node costing as much as `node_cost` edges."""
    cumulative_cost = row_offsets + np.arange(0, len(row_offsets) * node_cost, node_cost)
    return np.searchsorted(cumulative_cost, partition_rows(cumulative_cost[-1]))


@compile_kernel(inner=True)
def partition_guided(
    row_count: int, granularity: int, thread_count: int
) -> np.ndarray:  # [partitions + 1]
    """Return bounds of decreasing partitions, which idle threads claim (guided scheduling).

    A slow core then does less work. Use it only where the result is independent of which thread
    runs a partition. Sizes are multiples of `granularity`, except for the last.
    """
    bounds = [0]
    while bounds[-1] < row_count:
        size = (row_count - bounds[-1]) // (2 * thread_count - 1)
        bounds.append(min(row_count, bounds[-1] + (size // granularity + 1) * granularity))
    return np.array(bounds)


@intrinsic
def fetch_and_increment(_: Any, counter: Any) -> Any:
    """Atomically add 1 to the int64 `counter[0]`, and return its previous value."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", pointer, context.get_constant(types.int64, 1), "monotonic")

    return types.int64(counter), generate_code
