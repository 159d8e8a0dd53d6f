"""Strain limiting: keeping a sheet's edges near their rest lengths (Provot 1995).

Cloth is so stiff that a force crosses all of it within one frame, further than any message.
"""

import numpy as np

from simgnn.geometry.box import BatchLayout, Box
from simgnn.geometry.edges import EdgeArrays
from simgnn.geometry.mesh import Mesh
from simgnn.geometry.periodic import wrap_offset
from simgnn.jit import compile_kernel


def compute_strains(mesh: Mesh, position: np.ndarray, box: Box) -> np.ndarray:  # [edges]
    edges = mesh.edges
    offsets = box.compute_offset(position.take(edges.senders, 0), position.take(edges.receivers, 0))
    return np.linalg.norm(offsets, axis=1) / mesh.lengths - 1


def solve_strain_limit(
    position: np.ndarray,  # [nodes, dim]
    is_free: np.ndarray,  # [nodes] bool
    edges: EdgeArrays,
    rest_lengths: np.ndarray,  # [edges]
    layout: BatchLayout,
    strain_range: tuple[float, float],
    tolerance: float,  # of the strain
    max_iterations: int,
    min_excess: float,  # of the strain, above which an edge counts as violated
) -> np.ndarray:  # [nodes, dim]
    """Return displacements of the free nodes that bring each edge towards `strain_range`."""
    return _iterate_jacobi(
        position, is_free, edges.senders, edges.row_offsets, rest_lengths, layout.node_offsets,
        layout.period, *strain_range, tolerance, max_iterations, min_excess,
    )  # fmt: skip


@compile_kernel()
def _iterate_jacobi(
    position: np.ndarray,
    is_free: np.ndarray,
    senders: np.ndarray,
    row_offsets: np.ndarray,
    rest_lengths: np.ndarray,
    node_offsets: np.ndarray,
    period: np.ndarray,
    min_strain: float,
    max_strain: float,
    tolerance: float,
    max_iterations: int,
    min_excess: float,
) -> np.ndarray:
    """Use Jacobi's method, so that node order does not matter. Each graph converges by itself."""
    correction, update, dim = np.zeros_like(position), np.zeros_like(position), position.shape[1]
    initial_offsets, offset = np.empty((len(senders), dim)), np.empty(dim)
    for graph in range(len(period)):
        begin, end = node_offsets[graph], node_offsets[graph + 1]
        for node in range(begin, end):
            for edge in range(row_offsets[node], row_offsets[node + 1]):
                for axis in range(dim):
                    difference = position[senders[edge], axis] - position[node, axis]
                    initial_offsets[edge, axis] = wrap_offset(difference, period[graph, axis])
        for _ in range(max_iterations):
            max_excess = 0.0
            for node in range(begin, end):
                violation_count = 0
                for edge in range(row_offsets[node], row_offsets[node + 1] if is_free[node] else 0):
                    sender, squared_length = senders[edge], 0.0
                    for axis in range(dim):
                        offset[axis] = initial_offsets[edge, axis] + correction[sender, axis]
                        offset[axis] -= correction[node, axis]
                        squared_length += offset[axis] ** 2
                    strain = np.sqrt(squared_length) / rest_lengths[edge] - 1
                    excess = strain - min(max(strain, min_strain), max_strain)
                    if abs(excess) > min_excess and squared_length:
                        violation_count += 1
                        max_excess = max(max_excess, abs(excess))
                        weight = excess / (strain + 1) * (0.5 if is_free[sender] else 1.0)
                        for axis in range(dim):
                            update[node, axis] += weight * offset[axis]
                for axis in range(dim):
                    update[node, axis] /= max(1.0, violation_count / 2)
            for node in range(begin, end):
                for axis in range(dim):
                    correction[node, axis] += update[node, axis]
                    update[node, axis] = 0
            if max_excess <= tolerance:
                break
    return correction
