"""Obstacles given as points, treated as solids that other points cannot enter.

The vector from the weighted mean of the nearby obstacle points to a position approximates the
distance and the normal: it vanishes on a sheet of points, and points away from it on both sides.
Lengths are in particle spacings, except in the arguments of `Obstacles` and its methods.
"""

from typing import NamedTuple

import numpy as np

from simgnn.constants import ModelConstants
from simgnn.geometry.box import Box
from simgnn.jit import compile_kernel

MIN_CLEARANCE, MAX_CLEARANCE = 0.1, 0.25


class SurfaceKernel(NamedTuple):
    """The `obstacle_*` values of `ModelConstants`, in a form that numba accepts."""

    width: float
    cutoff: float
    contact_distance: float
    tangential_slack: float
    min_variance: float
    max_points: int
    max_substeps: int

    @classmethod
    def from_constants(cls, constants: ModelConstants) -> SurfaceKernel:
        return cls(
            constants.obstacle_kernel_width,
            3 * constants.obstacle_kernel_width,
            constants.obstacle_contact_distance,
            constants.obstacle_tangential_slack,
            constants.obstacle_min_variance,
            constants.obstacle_max_points,
            constants.obstacle_max_substeps,
        )


_DEFAULT_KERNEL = SurfaceKernel.from_constants(ModelConstants())


class Obstacles:
    """Obstacle points in `box`.

    Several graphs with equal periods can share one instance. `layer` then places them far apart
    on an extra axis, for the search alone.
    """

    def __init__(
        self,
        points: np.ndarray,  # [points, dim] at the end of a frame
        displacement: np.ndarray,  # [points, dim] during that frame
        spacing: float,
        box: Box,
        kernel: SurfaceKernel = _DEFAULT_KERNEL,
        layer: np.ndarray | None = None,  # [points] integers
    ) -> None:
        from scipy.spatial import cKDTree

        self.points, self.displacement, self.layer = points, displacement, layer
        self.spacing, self.box, self.kernel = spacing, box, kernel
        period = box.period if layer is None else np.append(box.period, 0)
        self.tree = cKDTree(
            self._to_tree_coordinates(points, layer), boxsize=period if period.any() else None
        )

    def measure_clearance(self, position: np.ndarray) -> float | None:  # [nodes, dim]
        """Return the least distance of any position from an obstacle, or None if none is near."""
        indices, starts, _, points = self._find_paths(
            position, np.zeros_like(position), self.kernel.cutoff
        )
        if not len(indices):
            return None
        return min(MAX_CLEARANCE, _compute_min_distance(starts, points, self.kernel))

    def compute_deflection(
        self,
        position: np.ndarray,  # [nodes, dim] at the start of the frame
        displacement: np.ndarray,  # [nodes, dim]
        clearance: float,
        layer: np.ndarray | None = None,  # [nodes]
    ) -> np.ndarray:  # [nodes, dim]
        """Return what to add to `displacement`, so that each node slides along the obstacles."""
        margin = self.kernel.contact_distance
        indices, *paths = self._find_paths(position, displacement, margin, layer)
        deflection = np.zeros_like(displacement)
        deflection[indices] = _project_paths(*paths, clearance, self.kernel) * self.spacing
        return deflection

    def find_crossings(self, position: np.ndarray, displacement: np.ndarray) -> np.ndarray:
        """Mark the nodes, [nodes] bool, whose straight path ends across an obstacle's surface."""
        indices, *paths = self._find_paths(position, displacement, self.kernel.contact_distance)
        has_crossed = np.zeros(len(position), bool)
        has_crossed[indices] = _count_crossings(*paths, self.kernel) % 2 == 1
        return has_crossed

    def _to_tree_coordinates(self, position: np.ndarray, layer: np.ndarray | None) -> np.ndarray:
        coordinates = self.box.to_tree_coordinates(position)
        if layer is None:
            return coordinates
        return np.column_stack([coordinates, layer * (1e12 * self.spacing)])

    def _find_paths(
        self,
        position: np.ndarray,
        displacement: np.ndarray,
        margin: float,
        layer: np.ndarray | None = None,
    ) -> tuple:
        """Find the nodes that may come within `margin` of an obstacle.

        Returns their indices and, in the obstacle's frame of reference, their start positions,
        their displacements and the obstacle points around them.
        """
        travel = np.sqrt(np.square(displacement).sum(1))
        travel += np.linalg.norm(self.displacement, axis=1).max()
        queries, cutoff = self._to_tree_coordinates(position, layer), travel + margin * self.spacing
        distance = self.tree.query(queries, distance_upper_bound=cutoff.max(initial=0))[0]
        indices = np.flatnonzero(distance < cutoff)
        support = travel[indices] + self.kernel.cutoff * self.spacing
        counts = self.tree.query_ball_point(queries[indices], support, return_length=True)
        count = min(counts.max(initial=1), self.kernel.max_points)
        nearest = self.tree.query(queries[indices], k=count)[1].reshape(-1, count)
        points = self.box.compute_offset(self.points[nearest], position[indices, None])
        if layer is not None and self.layer is not None:
            points[self.layer[nearest] != layer[indices, None]] = np.inf
        obstacle_motion = self.displacement[nearest[:, 0]]
        paths = obstacle_motion, displacement[indices] - obstacle_motion, points
        return indices, *(lengths / self.spacing for lengths in paths)


@compile_kernel(inner=True)
def _compute_surface_offset(
    position: np.ndarray, points: np.ndarray, kernel: SurfaceKernel, output: np.ndarray
) -> float:
    """Write the vector from the surface to `output`. Returns its length, or infinity if clear."""
    total = mx = my = mz = xx = yy = zz = xy = xz = yz = 0.0
    min_square, exponent = np.inf, -0.5 / kernel.width**2
    for point in range(len(points)):
        x, y = position[0] - points[point, 0], position[1] - points[point, 1]
        z = position[2] - points[point, 2] if len(position) == 3 else 0.0
        square = x * x + y * y + z * z
        if square < kernel.cutoff**2:
            weight = np.exp(square * exponent)
            total, min_square = total + weight, min(min_square, square)
            mx, my, mz = mx + weight * x, my + weight * y, mz + weight * z
            xx, yy, zz = xx + weight * x * x, yy + weight * y * y, zz + weight * z * z
            xy, xz, yz = xy + weight * x * y, xz + weight * x * z, yz + weight * y * z
    if min_square > kernel.contact_distance**2:
        return np.inf
    mx, my, mz = mx / total, my / total, mz / total
    xx, yy = xx / total - mx * mx + kernel.min_variance, yy / total - my * my + kernel.min_variance
    zz = zz / total - mz * mz + kernel.min_variance
    xy, xz, yz = xy / total - mx * my, xz / total - mx * mz, yz / total - my * mz
    # The normal is the direction of least variance: inverse iteration, with the adjugate matrix.
    a, b, c = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
    ab, ac, bc = xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz
    x, y, z = mx, my, mz
    for _ in range(4):
        x, y, z = a * x + ab * y + ac * z, ab * x + b * y + bc * z, ac * x + bc * y + c * z
    projection = (mx * x + my * y + mz * z) / (x * x + y * y + z * z + 1e-200)
    x, y, z = projection * x, projection * y, projection * z
    tangential = np.sqrt((mx - x) ** 2 + (my - y) ** 2 + (mz - z) ** 2)
    excess = 1 - kernel.tangential_slack / max(tangential, kernel.tangential_slack)
    output[0], output[1] = x + excess * (mx - x), y + excess * (my - y)
    if len(output) == 3:
        output[2] = z + excess * (mz - z)
    return np.sqrt(_compute_dot(output, output))


@compile_kernel(inner=True)
def _compute_dot(left: np.ndarray, right: np.ndarray) -> float:
    total = 0.0
    for axis in range(len(left)):
        total += left[axis] * right[axis]
    return total


@compile_kernel(inner=True)
def _count_substeps(displacement: np.ndarray, max_length: float, kernel: SurfaceKernel) -> int:
    length = np.sqrt(_compute_dot(displacement, displacement))
    return int(min(length / max_length, kernel.max_substeps)) + 1


@compile_kernel()
def _compute_min_distance(position: np.ndarray, points: np.ndarray, kernel: SurfaceKernel) -> float:
    distance, offset = np.inf, np.empty(position.shape[1])
    for node in range(len(position)):
        distance = min(
            distance, _compute_surface_offset(position[node], points[node], kernel, offset)
        )
    return distance


@compile_kernel()
def _project_paths(
    starts: np.ndarray,  # [nodes, dim]
    displacement: np.ndarray,  # [nodes, dim]
    points: np.ndarray,  # [nodes, points, dim]
    clearance: float,
    kernel: SurfaceKernel,
) -> np.ndarray:  # [nodes, dim] the accumulated correction
    correction, dim = np.zeros_like(displacement), displacement.shape[1]
    position, offset = np.empty(dim), np.empty(dim)
    for node in range(len(displacement)):
        # A substep is too short to cross the surface.
        substep_count = _count_substeps(displacement[node], clearance / 2, kernel)
        for substep in range(1, substep_count + 1):
            for axis in range(dim):
                travel = displacement[node, axis] * substep / substep_count
                position[axis] = starts[node, axis] + travel + correction[node, axis]
            distance = _compute_surface_offset(position, points[node], kernel, offset)
            if 0 < distance < clearance:
                for axis in range(dim):
                    correction[node, axis] += offset[axis] * (clearance / distance - 1)
    return correction


@compile_kernel()
def _count_crossings(
    starts: np.ndarray, displacement: np.ndarray, points: np.ndarray, kernel: SurfaceKernel
) -> np.ndarray:
    counts, dim = np.zeros(len(displacement), np.int64), displacement.shape[1]
    position, offset, entry_offset = np.empty(dim), np.empty(dim), np.empty(dim)
    for node in range(len(displacement)):
        substep_count = _count_substeps(displacement[node], MIN_CLEARANCE, kernel)
        entry_offset[:] = 0
        for substep in range(substep_count + 1):
            for axis in range(dim):
                travel = displacement[node, axis] * substep / substep_count
                position[axis] = starts[node, axis] + travel
            if _compute_surface_offset(position, points[node], kernel, offset) == np.inf:
                entry_offset[:] = 0
            elif _compute_dot(offset, entry_offset) < 0 or not entry_offset.any():
                counts[node] += entry_offset.any()
                entry_offset[:] = offset
    return counts
