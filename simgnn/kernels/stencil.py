"""Weighted sums of the differences along each node's edges, such as a gradient."""

import numpy as np
from numba import prange
from torch import Tensor

from simgnn.geometry.periodic import wrap_offset
from simgnn.jit import compile_kernel, get_thread_count
from simgnn.kernels.dispatch import should_fuse_forward, to_numpy
from simgnn.kernels.domain import Domain
from simgnn.kernels.edges import Edges


def apply_stencil(
    values: Tensor,  # [nodes, channels] float64
    weights: Tensor,  # [edges, sums] float64
    edges: Edges,
    domain: Domain,
    is_position: bool = False,  # whether differences of `values` take the minimum image
    fused: bool = True,
) -> Tensor:  # [nodes, sums, channels]
    output = values.new_zeros(len(values), weights.shape[1], values.shape[1])
    if should_fuse_forward(fused, values):
        arrays, layout = edges.arrays, domain.layout
        period = layout.period if is_position else np.zeros((domain.graph_count, values.shape[1]))
        get_thread_count()
        _sum_differences(
            to_numpy(values), to_numpy(weights), arrays.senders, arrays.row_offsets,
            layout.graph_index, period, output.numpy(),
        )  # fmt: skip
        return output
    senders, receivers = edges.senders.long(), edges.receivers.long()
    if is_position:
        differences = domain.compute_offset(values[senders], values[receivers], receivers)
    else:
        differences = values[senders] - values[receivers]
    return output.index_add(0, receivers, weights[:, :, None] * differences[:, None])


@compile_kernel(parallel=True)
def _sum_differences(
    values: np.ndarray,
    weights: np.ndarray,
    senders: np.ndarray,
    row_offsets: np.ndarray,
    graph_index: np.ndarray,
    period: np.ndarray,
    output: np.ndarray,
) -> None:
    for node in prange(len(values)):
        graph = np.uint64(graph_index[node])
        for edge in range(row_offsets[node], row_offsets[node + 1]):
            for channel in range(values.shape[1]):
                difference = values[np.uint32(senders[edge]), channel] - values[node, channel]
                difference = wrap_offset(difference, period[graph, channel])
                for row in range(weights.shape[1]):
                    output[node, row, channel] += weights[edge, row] * difference
