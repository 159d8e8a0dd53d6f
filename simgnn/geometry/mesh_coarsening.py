"""A grid hierarchy over a mesh that preserves the mesh's connectivity.

Each grid node is split into one node per connected component of its support, so no information
crosses a gap or a solid. The result depends on coordinates and edges, never on the node order.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from simgnn.geometry.edges import EdgeArrays
from simgnn.geometry.grid import GridLevel, build_grid


def build_mesh_levels(
    coordinates: np.ndarray,  # [nodes, dim] in cells of the finest level
    edges: EdgeArrays,
    periodic_cell_counts: np.ndarray,  # [dim] finest cells along each periodic axis; otherwise 0
    level_count: int,
) -> list[GridLevel]:
    levels, cell_counts = [], np.round(periodic_cell_counts).astype(np.int64)
    adjacency = sparse.csr_array(
        (np.ones(len(edges)), edges.senders, edges.row_offsets), (edges.node_count,) * 2
    )
    for _ in range(level_count):
        graph_index = np.zeros(len(coordinates), np.int64)
        grid, grid_coordinates, _ = build_grid(coordinates, cell_counts[None], graph_index)
        corners, parent_nodes = _split_grid_nodes(grid, adjacency)
        point, corner = np.nonzero(grid.weights)
        prolongation = sparse.csr_array(
            (grid.weights[point, corner], (point, corners[point, corner])),
            (len(corners), len(parent_nodes)),
        )
        adjacency = (prolongation.T @ (adjacency @ prolongation + prolongation)).tocsr()
        neighbors = _select_stencil_neighbors(adjacency, parent_nodes, grid.neighbors)
        levels.append(GridLevel(corners, grid.weights, neighbors))
        coordinates, cell_counts = grid_coordinates[parent_nodes] / 2, cell_counts // 2
    return levels


def _split_grid_nodes(
    grid: GridLevel, adjacency: sparse.csr_array
) -> tuple[np.ndarray, np.ndarray]:  # [points, 2**dim], [split nodes]
    """Return each point's corners as split nodes, and each split node's parent in `grid`."""
    point_count, corner_count = grid.corners.shape
    has_weight = grid.weights > 0
    grid_nodes = np.where(has_weight, grid.corners, -1 - np.arange(point_count)[:, None])
    pairs = sparse.triu(adjacency, 1, "coo")
    edge, row_corner, column_corner = np.nonzero(
        grid_nodes[pairs.row, :, None] == grid_nodes[pairs.col, None]
    )
    endpoints = (
        pairs.row[edge] * np.int64(corner_count) + row_corner,
        pairs.col[edge] * np.int64(corner_count) + column_corner,
    )
    corner_graph = sparse.coo_array(
        (np.ones(len(edge), bool), endpoints), (point_count * corner_count,) * 2
    )
    components = connected_components(corner_graph, directed=False)[1].reshape(grid.corners.shape)
    _, first_index, split_nodes = np.unique(
        components[has_weight], return_index=True, return_inverse=True
    )
    corners = np.zeros_like(grid.corners)
    corners[has_weight] = split_nodes
    return corners, grid.corners[has_weight][first_index]


def _select_stencil_neighbors(
    adjacency: sparse.csr_array,  # [split nodes, split nodes]
    parent_nodes: np.ndarray,  # [split nodes]
    grid_neighbors: np.ndarray,  # [grid nodes, 3**dim]
) -> np.ndarray:  # [split nodes, 3**dim]
    """Select the most strongly coupled node in each direction, or -1 unless that is mutual."""
    pairs, node_count, tap_count = adjacency.tocoo(), len(parent_nodes), grid_neighbors.shape[1]
    edge, tap = np.nonzero(grid_neighbors[parent_nodes[pairs.row]] == parent_nodes[pairs.col, None])
    node, neighbor, weight = pairs.row[edge], pairs.col[edge], pairs.data[edge]
    max_weight = np.zeros((node_count, tap_count))
    np.maximum.at(max_weight, (node, tap), weight)
    is_maximum = weight > (1 - 1e-6) * max_weight[node, tap]
    tie_count = np.zeros((node_count, tap_count), int)
    np.add.at(tie_count, (node, tap), is_maximum)
    neighbors = np.full((node_count, tap_count), -1, np.int32)
    neighbors[node[is_maximum], tap[is_maximum]] = neighbor[is_maximum]
    neighbors[tie_count > 1] = -1  # breaking a tie would depend on the node order
    opposite_taps = np.arange(tap_count)[::-1]
    neighbors[neighbors[neighbors, opposite_taps] != np.arange(node_count)[:, None]] = -1
    neighbors[:, tap_count // 2] = np.arange(node_count)
    return neighbors
