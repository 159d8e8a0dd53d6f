"""The element size of a trajectory, and the range of it that the training data covers."""

from collections.abc import Iterable

import numpy as np

from simgnn.data.mesh_cache import get_mesh
from simgnn.data.trajectory import Trajectory
from simgnn.geometry.box import Box
from simgnn.metadata.schema import DatasetMetadata

_MIN_PARTICLE_COUNT = 16  # the distances between fewer particles do not define a spacing
_MAX_QUERY_COUNT = 2000


def measure_element_size(trajectory: Trajectory, box: Box, prescribed_types: list[int]) -> float:
    """Return a mesh's median edge length, or the free particles' spacing in frame 0, or else 0."""
    if (mesh := get_mesh(trajectory)) is not None:
        return float(np.median(mesh.lengths)) if len(mesh.lengths) else 0.0
    is_free = ~np.isin(trajectory.node_type, prescribed_types)
    if trajectory.alive is not None:
        is_free &= trajectory.alive[0]
    if is_free.sum() < _MIN_PARTICLE_COUNT:
        return 0.0
    tree = box.build_tree(trajectory.position[0][is_free].astype(np.float64))
    queries = tree.data[:: 1 + tree.n // _MAX_QUERY_COUNT]
    return float(np.median(tree.query(queries, k=[2 * trajectory.dim + 1])[0]))


def measure_element_size_range(
    trajectories: Iterable[Trajectory], prescribed_types: list[int], spacing: float
) -> tuple[float, float]:
    """Return the range of `spacing` and of the element sizes of `trajectories`."""
    sizes = [measure_element_size(data, data.box, prescribed_types) for data in trajectories]
    sizes = [spacing, *filter(None, sizes)]
    return min(sizes), max(sizes)


def get_element_size_range(metadata: DatasetMetadata) -> tuple[float, float]:
    """Return the stored range, or estimate it for a run that lacks it."""
    if metadata.element_size_range is not None:
        return metadata.element_size_range
    if metadata.neighbor_count_range is None:
        return metadata.spacing, metadata.spacing
    counts = np.maximum([metadata.mean_neighbor_count, *metadata.neighbor_count_range], 1e-9)
    high, low = metadata.spacing * (counts[0] / counts[1:]) ** (1 / metadata.dim)
    return float(low), float(high)


def compute_size_ratio(metadata: DatasetMetadata, size: float) -> float:
    """Return the factor, at least 1, by which `size` lies outside the training range."""
    low, high = get_element_size_range(metadata)
    return max(1.0, size / high, low / size) if size else 1.0
