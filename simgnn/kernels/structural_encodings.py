"""The encodings of `geometry.structural_encodings` for a batch. SciPy computes them on the host."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from simgnn.geometry import structural_encodings
from simgnn.geometry.edges import EdgeArrays
from simgnn.kernels.dispatch import to_numpy
from simgnn.kernels.domain import Domain
from simgnn.kernels.edges import Edges


def compute_structural_encodings(
    names: tuple[str, ...],
    edges: Edges,
    position: Tensor,  # [nodes, dim]
    domain: Domain,
) -> Tensor:  # [nodes, encodings]
    arrays, points, encodings = edges.to(torch.device("cpu")).arrays, to_numpy(position), []
    for begin, end in pairwise(to_numpy(domain.node_offsets).tolist()):
        if end > begin:
            offsets = arrays.row_offsets[begin : end + 1]
            rows = slice(offsets[0], offsets[-1])
            senders, receivers = arrays.senders[rows] - begin, arrays.receivers[rows] - begin
            graph = EdgeArrays(senders, receivers, offsets - offsets[0])
            encodings.append(
                structural_encodings.compute_structural_encodings(names, graph, points[begin:end])
            )
    return torch.from_numpy(np.concatenate(encodings)).to(position.device)
