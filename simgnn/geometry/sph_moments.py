"""Kernel-weighted sums over the points around each point, well beyond the connectivity radius.

A particle solver's forces are sums of this kind, over more neighbors than a graph can afford.
They cost a few multiplications per pair, where an edge costs thousands.

With `r` the offset to a neighbor over the cutoff, `v` its relative velocity, and each of the
weights `w = (1 - r.r) ** power`, the moments are the sums of w, w r.v, w r and w v.
"""

import numpy as np
from numba import prange

from simgnn.geometry.box import BatchLayout
from simgnn.geometry.cell_list import CellList, allocate_workspace, build_cell_list, find_neighbors
from simgnn.geometry.periodic import wrap_offset
from simgnn.jit import compile_kernel, get_thread_count

POWERS = (4, 6, 10, 16)  # from wide to narrow; their combinations approximate any smooth kernel


def compute_sph_moments(
    position: np.ndarray,  # [nodes, dim]
    velocity: np.ndarray,  # [nodes, dim]
    cutoff: float,
    layout: BatchLayout,
    mask: np.ndarray,  # [nodes] bool; the other nodes contribute, but their moments are 0
) -> np.ndarray:  # [nodes, 2 + 2 dim, powers]
    node_count, dim = position.shape
    cells, sorted_velocity = build_cell_list(position, cutoff, layout), np.zeros((node_count, 3))
    sorted_velocity[:, 3 - dim :] = velocity.take(cells.order, axis=0)
    moments = np.zeros((node_count, 2 + 2 * dim, len(POWERS)))
    _accumulate_moments(cells, sorted_velocity, mask, get_thread_count(), moments)
    return moments


@compile_kernel(parallel=True)
def _accumulate_moments(
    cells: CellList, velocity: np.ndarray, mask: np.ndarray, thread_count: int, moments: np.ndarray
) -> None:
    for thread in prange(thread_count):
        begin = np.int64(len(moments) * thread // thread_count)
        end = np.int64(len(moments) * (thread + 1) // thread_count)
        _accumulate_slots(cells, velocity, mask, begin, end, moments)


@compile_kernel(inner=True)
def _accumulate_slots(
    cells: CellList,
    velocity: np.ndarray,  # [slots, 3]
    mask: np.ndarray,
    begin: int,
    end: int,
    moments: np.ndarray,
) -> None:
    workspace, points, dim = allocate_workspace(cells), cells.points, moments.shape[1] // 2 - 1
    period, scale = cells.period, 1 / cells.cutoff
    for slot in range(begin, end):
        node, graph = cells.order[slot], cells.graph_index[slot]
        if not mask[node]:
            continue
        period_x, period_y, period_z = period[graph, 0], period[graph, 1], period[graph, 2]
        # Tuples stay in registers, where each becomes one SIMD vector.
        density = divergence = xs = ys = zs = us = vs = ws = (0.0, 0.0, 0.0, 0.0)
        for index in range(find_neighbors(cells, slot, workspace)):
            neighbor = workspace[0][index]
            x = wrap_offset(points[neighbor, 0] - points[slot, 0], period_x) * scale
            y = wrap_offset(points[neighbor, 1] - points[slot, 1], period_y) * scale
            z = wrap_offset(points[neighbor, 2] - points[slot, 2], period_z) * scale
            u = velocity[neighbor, 0] - velocity[slot, 0]
            v = velocity[neighbor, 1] - velocity[slot, 1]
            w = velocity[neighbor, 2] - velocity[slot, 2]
            base = 1 - x * x - y * y - z * z
            weights = base ** POWERS[0], base ** POWERS[1], base ** POWERS[2], base ** POWERS[3]
            density = _add_scaled(density, weights, 1.0)
            divergence = _add_scaled(divergence, weights, x * u + y * v + z * w)
            xs, us = _add_scaled(xs, weights, x), _add_scaled(us, weights, u)
            ys, vs = _add_scaled(ys, weights, y), _add_scaled(vs, weights, v)
            zs, ws = _add_scaled(zs, weights, z), _add_scaled(ws, weights, w)
        for power in range(len(POWERS)):
            moments[node, 0, power], moments[node, 1, power] = density[power], divergence[power]
            if dim == 3:
                moments[node, 2, power], moments[node, 5, power] = xs[power], us[power]
            moments[node, dim, power], moments[node, dim + 1, power] = ys[power], zs[power]
            moments[node, 2 * dim, power], moments[node, 2 * dim + 1, power] = vs[power], ws[power]


@compile_kernel(inner=True)
def _add_scaled(sums: tuple, weights: tuple, value: float) -> tuple:
    return (
        sums[0] + weights[0] * value,
        sums[1] + weights[1] * value,
        sums[2] + weights[2] * value,
        sums[3] + weights[3] * value,
    )
