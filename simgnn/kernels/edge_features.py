"""Edge inputs: differences between an edge's endpoints, taken in float64 and only then cast."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from simgnn.geometry.periodic import wrap_offset
from simgnn.jit import compile_kernel, get_thread_count
from simgnn.kernels.dispatch import should_fuse_forward, to_numpy
from simgnn.kernels.domain import Domain
from simgnn.kernels.edges import Edges
from simgnn.kernels.normalization import COMPRESSION_THRESHOLD, compress_range


def compute_edge_features(
    position: Tensor,  # [nodes, dim] float64
    values: Tensor,  # [nodes, channels] float64
    edges: Edges,
    domain: Domain,
    radius: float,
    dtype: torch.dtype,
    fused: bool = True,
) -> Tensor:  # [edges, dim + 1 + channels]
    """Return the offset over `radius`, its length, and the compressed difference of `values`."""
    if should_fuse_forward(fused, position, values):
        output = torch.empty(len(edges), position.shape[1] + 1 + values.shape[1], dtype=dtype)
        arrays, layout = edges.arrays, domain.layout
        get_thread_count()
        _compute_differences(
            to_numpy(position), to_numpy(values), arrays.senders, arrays.receivers,
            layout.graph_index, layout.period, radius, output.numpy(),
        )  # fmt: skip
        return output
    senders, receivers = edges.senders.long(), edges.receivers.long()
    offset = domain.compute_offset(position[senders], position[receivers], receivers) / radius
    differences = compress_range(values[senders] - values[receivers])
    return torch.cat([offset, offset.norm(dim=1, keepdim=True), differences], 1).to(dtype)


@compile_kernel(parallel=True)
def _compute_differences(
    position: np.ndarray,
    values: np.ndarray,
    senders: np.ndarray,
    receivers: np.ndarray,
    graph_index: np.ndarray,
    period: np.ndarray,
    radius: float,
    output: np.ndarray,
) -> None:
    dim = position.shape[1]
    for edge in prange(len(senders)):
        sender, receiver = np.uint32(senders[edge]), np.uint32(receivers[edge])
        graph, squared_length = np.uint64(graph_index[receiver]), 0.0
        for axis in range(dim):
            offset = position[sender, axis] - position[receiver, axis]
            offset = wrap_offset(offset, period[graph, axis])
            output[edge, axis] = offset / radius
            squared_length += offset * offset
        output[edge, dim] = np.sqrt(squared_length) / radius
        for channel in range(values.shape[1]):
            difference = values[sender, channel] - values[receiver, channel]
            compression = np.sqrt(1 + abs(difference) / COMPRESSION_THRESHOLD)
            output[edge, dim + 1 + channel] = difference / compression
