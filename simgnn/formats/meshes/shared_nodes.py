"""Nodes that several parts or spectral elements of a mesh each store a copy of."""

import numpy as np
from scipy.spatial import cKDTree

from simgnn.errors import InputError
from simgnn.formats.assembly.raw_frame import MAX_COORDINATE

_TOLERANCE = 0.01  # as a fraction of the distance between neighbouring nodes


def check_coordinates(label: str, points: np.ndarray) -> None:
    if not (np.abs(points) < MAX_COORDINATE).all():
        raise InputError(f"In {label}, a coordinate is NaN or infinite.")


def compute_spacing(points: np.ndarray) -> np.ndarray:  # [points, dim] -> [points]
    """Return the distance from each point to the nearest one at another position, or 0."""
    distinct_points = np.unique(points, axis=0)
    return np.nan_to_num(cKDTree(distinct_points).query(points, [2])[0][:, 0], posinf=0)


def number_shared_nodes(
    points: np.ndarray,  # [points, dim]
    spacing: np.ndarray,  # [points]
) -> np.ndarray:  # [points]
    """Number the nodes by first appearance. Points that differ only by round-off are one node.

    The tolerance is local, since a boundary layer's cells may be smaller than round-off elsewhere.
    """
    distinct_points, first_indices, inverse = np.unique(
        points, axis=0, return_index=True, return_inverse=True
    )
    tree, radius = cKDTree(distinct_points), _TOLERANCE * spacing[first_indices]
    for index in np.flatnonzero(tree.query(distinct_points, [2])[0][:, 0] <= radius):
        neighbours = tree.query_ball_point(distinct_points[index], radius[index])
        first_indices[neighbours] = first_indices[neighbours].min()
    return np.unique(first_indices, return_inverse=True)[1][inverse.ravel()]


def average_by_node(
    nodes: np.ndarray,  # [rows] node indices
    values: np.ndarray,  # [rows, channels]
    node_count: int,
) -> np.ndarray:  # [nodes, channels]
    """Return the mean of each node's rows, which is exact if they are equal, or 0 without rows."""
    mean = np.zeros((node_count, values.shape[1]), values.dtype)
    mean[nodes] = values
    if values.dtype.kind == "f":
        row_counts = np.maximum(np.bincount(nodes, minlength=node_count), 1)
        with np.errstate(invalid="ignore", over="ignore"):
            for channel, deviation in enumerate((values - mean[nodes]).T):
                mean[:, channel] += np.bincount(nodes, deviation, node_count) / row_counts
    return mean
