"""The simulation box: periodic axes, walls, and the minimum-image convention."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np


class BatchLayout(NamedTuple):
    """Which graph each node belongs to. The nodes of one graph are contiguous."""

    graph_index: np.ndarray  # [nodes] int64, ascending
    node_offsets: np.ndarray  # [graphs + 1] int64
    period: np.ndarray  # [graphs, dim]; 0 on an axis that is not periodic


def apply_minimum_image(offset: Any, period: Any, frequency: Any) -> Any:
    """Reduce `offset`, an array or a tensor, to the nearest periodic image.

    `frequency` is 1 / `period`. Both are 0 on an axis that is not periodic.
    """
    return offset - period * (offset * frequency).round()


@dataclass(frozen=True, eq=False)
class Box:
    """Each axis is periodic, or has two sides that are each a wall or open."""

    bounds: np.ndarray  # [dim, 2] low and high; infinite where a side has no position
    periodic: np.ndarray  # [dim] bool
    walls: np.ndarray  # [dim, 2] bool; never on a periodic axis

    @classmethod
    def open(cls, dim: int) -> Box:
        """Return unbounded space."""
        bounds = np.tile([-np.inf, np.inf], (dim, 1))
        return cls(bounds, np.zeros(dim, bool), np.zeros((dim, 2), bool))

    @cached_property
    def period(self) -> np.ndarray:  # [dim]
        """The length of each periodic axis, and 0 on the others."""
        return np.where(self.periodic, self.bounds[:, 1] - self.bounds[:, 0], 0.0)

    @cached_property
    def wall_planes(self) -> np.ndarray:  # [dim, 2]
        """The coordinate of each wall, and infinity on the other sides."""
        return np.where(self.walls, self.bounds, [-np.inf, np.inf])

    @cached_property
    def _frequency(self) -> np.ndarray:  # [dim]
        return self.periodic / np.where(self.periodic, self.period, 1.0)

    def get_layout(self, node_count: int) -> BatchLayout:
        """Describe a batch of one graph in this box."""
        graph_index = np.zeros(node_count, np.int64)
        return BatchLayout(graph_index, np.array([0, node_count]), self.period[None])

    def compute_offset(self, end: np.ndarray, start: np.ndarray) -> np.ndarray:  # each [..., dim]
        """Return `end - start`, by the minimum image on periodic axes."""
        if not self.periodic.any():
            return end - start
        return apply_minimum_image(end - start, self.period, self._frequency)

    def compute_displacements(self, position: np.ndarray) -> np.ndarray:
        """Return each frame's displacement from the previous one: [frames - 1, ...], float64."""
        position = position.astype(np.float64, copy=False)
        return self.compute_offset(position[1:], position[:-1])

    def wrap_position(self, position: np.ndarray) -> np.ndarray:  # [..., dim]
        """Move `position` into the box on periodic axes."""
        if not self.periodic.any():
            return position
        low = np.where(self.periodic, self.bounds[:, 0], 0.0)
        return position - self.period * np.floor((position - low) * self._frequency)

    def to_tree_coordinates(self, position: np.ndarray) -> np.ndarray:  # [..., dim]
        """Map periodic axes to [0, period), as SciPy's k-d tree requires."""
        for axis in np.flatnonzero(self.periodic):
            position = position.copy()
            # Twice, because the remainder of a tiny negative number rounds to the period.
            position[..., axis] = position[..., axis] % self.period[axis] % self.period[axis]
        return position

    def build_tree(self, points: np.ndarray) -> Any:  # [points, dim]
        """Build SciPy's k-d tree. Query points must pass through `to_tree_coordinates`."""
        from scipy.spatial import cKDTree

        box_size = self.period if self.periodic.any() else None
        return cKDTree(self.to_tree_coordinates(points), boxsize=box_size)

    def apply_symmetry(self, axis_order: np.ndarray, sign: np.ndarray) -> Box:  # each [dim]
        """Return the box of the points `position[..., axis_order] * sign`."""
        is_mirrored = (sign < 0)[:, None]
        bounds, walls = self.bounds[axis_order], self.walls[axis_order]
        return Box(
            np.where(is_mirrored, -bounds[:, ::-1], bounds),
            self.periodic[axis_order],
            np.where(is_mirrored, walls[:, ::-1], walls),
        )


def estimate_spacing(tree: Any, neighbor_count: int = 1) -> float:
    """Return the median, over a sample of points, of the mean distance to the nearest neighbors."""
    sample = tree.data[:: 1 + tree.n // 2000]
    distances = tree.query(sample, k=list(range(2, neighbor_count + 2)))[0]
    return float(np.median(distances.mean(1)))
