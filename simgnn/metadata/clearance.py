"""The least distance of free nodes from prescribed ones, which shows whether those are solid."""

from collections.abc import Callable, Iterable

import numpy as np

from simgnn.data.lazy_array import iterate_chunks
from simgnn.data.trajectory import Trajectory
from simgnn.geometry.box import Box
from simgnn.geometry.obstacles import MAX_CLEARANCE, MIN_CLEARANCE, Obstacles

_MARGIN = 0.9  # on the least distance, for the closer approaches of unseen data
_MAX_QUERY_COUNT = 20_000  # points per measurement, each of which holds its neighbors in memory


def infer_clearance(
    trajectories: Iterable[Trajectory],
    get_free_mask: Callable[[Trajectory], np.ndarray],
    spacing: float,
) -> float | None:
    """Return the minimum distance from free to prescribed particles in any frame, in spacings.

    Return None if the free particles never approach the prescribed ones, or penetrate them.
    """
    clearance = np.inf
    for trajectory in trajectories:
        free = get_free_mask(trajectory)
        for chunk in iterate_chunks(trajectory.position) if free.any() and not free.all() else ():
            points, obstacles = (chunk.compress(m, 1).astype(np.float64) for m in (free, ~free))
            if (obstacles == obstacles[0]).all():  # one search then serves all frames
                points, obstacles = points.reshape(1, -1, trajectory.dim), obstacles[:1]
            for frame_points, frame_obstacles in zip(points, obstacles, strict=True):
                clearance = _reduce_clearance(
                    clearance, frame_points, frame_obstacles, spacing, trajectory.box
                )
                if _MARGIN * clearance < MIN_CLEARANCE:
                    return None
    return _MARGIN * clearance if clearance <= MAX_CLEARANCE else None


def _reduce_clearance(
    clearance: float, points: np.ndarray, obstacle_points: np.ndarray, spacing: float, box: Box
) -> float:
    """Return the smaller of `clearance` and the least distance of `points` from the obstacles."""
    obstacles = Obstacles(obstacle_points, np.zeros_like(obstacle_points), spacing, box)
    kernel = obstacles.kernel  # beyond its contact distance, a point only shows an approach
    cutoff = (kernel.contact_distance if np.isfinite(clearance) else kernel.cutoff) * spacing
    distance = obstacles.tree.query(box.to_tree_coordinates(points), distance_upper_bound=cutoff)[0]
    points = points[np.isfinite(distance)]
    for start in range(0, len(points), _MAX_QUERY_COUNT):
        measured = obstacles.measure_clearance(points[start : start + _MAX_QUERY_COUNT])
        clearance = clearance if measured is None else min(clearance, measured)
    return clearance
