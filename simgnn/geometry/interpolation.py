"""Linear interpolation of node values from a mesh to arbitrary points."""

import numpy as np
from scipy import sparse
from scipy.spatial import cKDTree

from simgnn.geometry.cell_types import group_by_cell_type
from simgnn.geometry.mesh import Mesh

# Nearest simplices to test in each pass, for the points that no simplex contains yet.
_CANDIDATE_COUNTS = (8, 64, 512)
_CHUNK_CANDIDATE_COUNT = 2**18


def build_interpolation_matrix(
    mesh: Mesh,
    points: np.ndarray,  # [points, rest dim]
) -> sparse.csr_array:  # [points, nodes]
    """Return barycentric weights. A point outside `mesh` is clamped to a nearby cell's boundary."""
    groups = list(group_by_cell_type(mesh.cells, mesh.types))
    dim, point_count = max(cell_type.dim for cell_type, _ in groups), len(points)
    simplices = np.concatenate([
        cells[:, cell_type.simplices].reshape(-1, dim + 1)
        for cell_type, cells in groups
        if cell_type.dim == dim
    ])  # fmt: skip
    corners = mesh.rest[simplices]
    inverse_basis, tree = np.linalg.pinv(corners[:, 1:] - corners[:, :1]), cKDTree(corners.mean(1))
    nodes, weights = np.zeros((point_count, dim + 1), np.int64), np.zeros((point_count, dim + 1))
    residual, tolerance = np.full(point_count, np.inf), 1e-9 * np.ptp(mesh.rest, axis=0).max()
    for candidate_count in _CANDIDATE_COUNTS:
        remaining = np.flatnonzero(residual > tolerance)
        chunk_count = 1 + len(remaining) * candidate_count // _CHUNK_CANDIDATE_COUNT
        for chunk in np.array_split(remaining, chunk_count):
            ranks = range(1, min(candidate_count, len(simplices)) + 1)
            candidates = tree.query(points[chunk], k=list(ranks))[1]
            # [points, candidates, corners, rest dim]
            offsets = corners[candidates] - points[chunk, None, None]
            local = np.einsum("pna,pnab->pnb", -offsets[:, :, 0], inverse_basis[candidates])
            barycentric = np.concatenate([1 - local.sum(2, keepdims=True), local], 2).clip(0)
            barycentric /= barycentric.sum(2, keepdims=True)
            distances = np.linalg.norm(np.einsum("pnc,pnca->pna", barycentric, offsets), axis=2)
            nearest = np.arange(len(chunk)), distances.argmin(1)
            nodes[chunk] = simplices[candidates[nearest]]
            weights[chunk], residual[chunk] = barycentric[nearest], distances[nearest]
    row_offsets = np.arange(point_count + 1) * (dim + 1)
    return sparse.csr_array(
        (weights.ravel(), nodes.ravel(), row_offsets), (point_count, len(mesh.rest))
    )
