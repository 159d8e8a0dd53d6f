"""Green's strain in each cell, and the nodal terms that follow from it.

At small strain, any isotropic elastic force is a sum of two terms: the divergence of the strain,
and the gradient of its trace. The network has only to weight them. Sums over edges are no
substitute: on an irregular mesh they are far from zero at equilibrium.
"""

import numpy as np
import torch
from torch import Tensor

from simgnn.geometry.mesh import Elements
from simgnn.geometry.periodic import wrap_offset
from simgnn.jit import compile_kernel
from simgnn.kernels.dispatch import should_fuse_forward, to_numpy
from simgnn.kernels.domain import Domain


def compute_elastic_terms(
    position: Tensor,  # [nodes, dim] float64
    elements: Elements,  # of tensors
    domain: Domain,
    fused: bool = True,
) -> Tensor:  # [nodes, 2 dim + 2]
    """Return the two terms, per unit length, then the mean trace and shear norm around a node."""
    output = position.new_zeros(len(position), 2 * position.shape[1] + 2)
    if should_fuse_forward(fused, position):
        layout, arrays = domain.layout, Elements(*map(to_numpy, elements))
        _accumulate_terms(
            to_numpy(position), arrays, layout.graph_index, layout.period, output.numpy()
        )
        return output
    corners, shape_gradients, tangent, volume_fractions = elements
    corners = corners.long()
    offsets = domain.compute_offset(position[corners.T], position[corners[:, 0]], corners[:, 0])
    gradient = offsets.permute(1, 2, 0) @ shape_gradients
    strain = (gradient.mT @ gradient - tangent) / 2
    trace = strain.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    shear = (strain - trace / 3 * tangent).norm(dim=(1, 2), keepdim=True)
    invariants = torch.cat([trace, shear], 2).expand(-1, corners.shape[1], -1)
    forces = [shape_gradients @ strain @ gradient.mT, trace * shape_gradients @ gradient.mT]
    terms = volume_fractions[..., None] * torch.cat([*forces, invariants], 2)
    return output.index_add(0, corners.flatten(), terms.flatten(0, 1))


@compile_kernel()
def _accumulate_terms(
    position: np.ndarray,
    elements: Elements,
    graph_index: np.ndarray,
    period: np.ndarray,
    output: np.ndarray,
) -> None:
    corners, shape_gradients, tangent, volume_fractions = elements
    dim, rest_dim = position.shape[1], shape_gradients.shape[2]
    gradient, strain, stress = np.zeros((3, 3)), np.zeros((3, 3)), np.zeros((3, 3))
    for cell in range(len(corners)):
        gradient[:] = 0
        graph = graph_index[corners[cell, 0]]
        for corner in range(1, corners.shape[1]):
            for a in range(dim):
                offset = position[corners[cell, corner], a] - position[corners[cell, 0], a]
                offset = wrap_offset(offset, period[graph, a])
                for b in range(rest_dim):
                    gradient[a, b] += offset * shape_gradients[cell, corner, b]
        trace = squared_shear = 0.0
        for a in range(rest_dim):
            for b in range(rest_dim):
                product = 0.0
                for c in range(3):
                    product += gradient[c, a] * gradient[c, b]
                strain[a, b] = (product - tangent[cell, a, b]) / 2
            trace += strain[a, a]
        for a in range(rest_dim):
            for b in range(rest_dim):
                squared_shear += (strain[a, b] - trace / 3 * tangent[cell, a, b]) ** 2
        for a in range(3):
            for b in range(3):
                stress[a, b] = 0
                for c in range(3):
                    stress[a, b] += gradient[a, c] * strain[c, b]
        for corner in range(corners.shape[1]):
            node, fraction = corners[cell, corner], volume_fractions[cell, corner]
            for a in range(dim):
                strain_term = trace_term = 0.0
                for b in range(rest_dim):
                    strain_term += stress[a, b] * shape_gradients[cell, corner, b]
                    trace_term += gradient[a, b] * shape_gradients[cell, corner, b]
                output[node, a] += fraction * strain_term
                output[node, dim + a] += fraction * trace * trace_term
            output[node, 2 * dim] += fraction * trace
            output[node, 2 * dim + 1] += fraction * np.sqrt(squared_shear)
