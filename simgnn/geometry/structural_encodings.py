"""Structural node encodings: graph properties that message passing cannot compute.

Each encoding is permutation equivariant and has shape [nodes, ENCODING_WIDTHS[name]].
"""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components, dijkstra
from scipy.sparse.linalg import eigsh

from simgnn.geometry.edges import EdgeArrays

_EIGENVECTOR_COUNT = 12
_FILTER_POWERS = (1, 2, 4, 8)
_MAX_DENSE_NODE_COUNT = 300  # larger components use the sparse eigensolver
_ANCHOR_SET_SIZES = (1, 1, 1, 1, 2, 2, 4, 8)
ENCODING_WIDTHS = {
    "degree": 1,
    "cycles": 2,
    "laplacian": len(_FILTER_POWERS),
    "anchors": len(_ANCHOR_SET_SIZES),
}


def compute_structural_encodings(
    names: tuple[str, ...], edges: EdgeArrays, position: np.ndarray
) -> np.ndarray:
    """Concatenate the encodings in `names`. `position`, [nodes, dim], locates the anchors."""
    senders, receivers = edges.senders, edges.receivers
    endpoints = receivers[senders != receivers], senders[senders != receivers]
    adjacency = sparse.csr_array((np.ones(len(endpoints[0])), endpoints), (edges.node_count,) * 2)
    encoders = {
        "degree": lambda: np.log1p(adjacency.sum(1))[:, None] - 2,
        "cycles": lambda: np.log1p(_count_cycles(adjacency)) / 2,
        "laplacian": lambda: _compute_laplacian_encoding(adjacency),
        "anchors": lambda: _compute_anchor_encoding(adjacency, position),
    }
    return np.hstack([encoders[name]() for name in names])


def _count_cycles(adjacency: sparse.csr_array) -> np.ndarray:
    """Count the triangles and the 4-cycles through each node (ID-GNN, You et al. 2021)."""
    two_hop_walks, degree = adjacency @ adjacency, adjacency.sum(1)
    four_cycles = (two_hop_walks * two_hop_walks).sum(1) - degree**2 - adjacency @ degree + degree
    return np.column_stack([(two_hop_walks * adjacency).sum(1), four_cycles]) / 2


def _compute_laplacian_encoding(adjacency: sparse.csr_array) -> np.ndarray:
    """Return weighted sums of the squared lowest Laplacian eigenvectors of each component.

    Squaring removes the sign ambiguity. The weights depend only on the eigenvalue and are 0 at the
    largest one, so the result is also independent of the basis of a degenerate eigenspace.
    """
    laplacian = (sparse.diags_array(adjacency.sum(1)) - adjacency).tocsr()
    labels = connected_components(adjacency, directed=False)[1]
    order = np.argsort(labels, kind="stable")
    encoding = np.zeros((len(labels), len(_FILTER_POWERS)))
    for nodes in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if len(nodes) < 3:
            continue
        submatrix, mode_count = laplacian[nodes][:, nodes], min(_EIGENVECTOR_COUNT, len(nodes))
        if len(nodes) <= _MAX_DENSE_NODE_COUNT:
            values, vectors = linalg.eigh(submatrix.toarray(), subset_by_index=(0, mode_count - 1))
        else:
            initial_vector = np.random.default_rng(0).random(len(nodes))
            values, vectors = eigsh(submatrix.tocsc(), mode_count, sigma=-1e-4, v0=initial_vector)
        values, vectors = np.sort(values)[1:], vectors[:, np.argsort(values)[1:]]
        weights = (1 - values[:, None] / values[-1]) ** np.array(_FILTER_POWERS)
        encoding[nodes] = np.log1p(len(nodes) * vectors**2 @ weights)
    return encoding


def _compute_anchor_encoding(adjacency: sparse.csr_array, position: np.ndarray) -> np.ndarray:
    """Encode the hop distance to each anchor set (P-GNN, You et al. 2019).

    The anchors are the nodes nearest to fixed random points in the bounding box of `position`.
    All tied nodes are included, so the selection is independent of the node order.
    """
    rng, lower_bound, extent = np.random.default_rng(0), position.min(0), np.ptp(position, axis=0)
    columns = []
    for size in _ANCHOR_SET_SIZES:
        points = lower_bound + extent * rng.random((size, 1, len(lower_bound)))
        squared_distances = np.square(position - points).sum(2)
        is_nearest = squared_distances <= squared_distances.min(1, keepdims=True) * (1 + 1e-9)
        anchors = np.flatnonzero(is_nearest.any(0))
        hop_counts = dijkstra(adjacency, indices=anchors, unweighted=True, min_only=True)
        columns.append(2 / np.sqrt(1 + hop_counts))
    return np.column_stack(columns)
