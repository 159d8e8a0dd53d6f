"""Free-surface metrics: occupied volume and run-out distance."""

import math

import numpy as np
from scipy.linalg import null_space

from simgnn.geometry.box import Box

_OPEN_AXIS_CELL_COUNT = 2**20  # along a non-periodic axis; three such indices fit in an int64


def compute_occupied_volume(
    position: np.ndarray,  # [n, dim]
    box: Box,
    spacing: float,  # between particles at rest: each occupies spacing^dim
) -> float:
    """Return the area (2D) or volume (3D) where smoothed density exceeds half the bulk density.

    The smoothing length is slightly more than `spacing`. Occupancy is 0 below a quarter of the
    bulk density and 1 above three quarters, with a smoothstep in between. The bulk density is the
    particle count over the result, clamped to between 0.7 and 1.4 times the rest density, so a flat
    surface is unbiased under compression and an isolated particle occupies no volume. Smoothing
    rounds corners, which underestimates small bodies. Return NaN if `position` is not finite.
    """
    if not spacing > 0:
        raise ValueError(f"spacing must be positive, but is {spacing}.")
    if not len(position):
        return 0.0
    if not np.isfinite(position).all():
        return math.nan
    grid_shape = np.where(
        box.periodic, np.maximum(np.round(box.period / spacing), 1), _OPEN_AXIS_CELL_COUNT
    )
    cell_size = np.where(box.periodic, box.period / grid_shape, spacing)
    grid_position = (position - np.median(position, axis=0)) / cell_size
    density = _compute_smoothed_density(grid_position, grid_shape.astype(int))
    # Densities are in particles per cell.
    bulk_density = rest_density = cell_size.prod() / spacing ** len(cell_size)
    for _ in range(8):
        ramp = np.clip(2 * density / bulk_density - 0.5, 0, 1)
        occupied_cell_count = (ramp * ramp * (3 - 2 * ramp)).sum()
        bulk_density = np.clip(
            len(position) / max(occupied_cell_count, 1), 0.7 * rest_density, 1.4 * rest_density
        )
    return float(occupied_cell_count * cell_size.prod())


def _compute_smoothed_density(
    position: np.ndarray,  # [n, dim] in cells
    grid_shape: np.ndarray,  # [dim]; every axis wraps, the open ones far beyond the material
) -> np.ndarray:  # [cells near a particle]
    """Return the particles per cell after a binomial filter. Empty cells are never stored."""

    def sum_by_key(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        unique_keys, inverse = np.unique(keys.ravel(), return_inverse=True)
        return unique_keys, np.bincount(inverse, values.ravel())

    def ravel_index(index: np.ndarray) -> np.ndarray:  # [n, dim] -> [n]
        return np.ravel_multi_index(tuple(index.T), grid_shape, mode="wrap")

    dim = len(grid_shape)
    cell, fraction = np.divmod(position % grid_shape, 1)
    # Quadratic B-splines: linear ones alias with a lattice whose spacing is near the cell size.
    spline = np.array([(1 - fraction) ** 2 / 2, 0.75 - (fraction - 0.5) ** 2, fraction**2 / 2])
    offsets = np.array(list(np.ndindex((3,) * dim)))
    keys, density = sum_by_key(
        np.array([ravel_index(cell.astype(int) + offset) for offset in offsets]),
        np.array([spline[offset, :, range(dim)].prod(axis=0) for offset in offsets]),
    )
    # The wider 2D filter averages over about as many particles as the narrower 3D one.
    width = 4 if dim == 3 else 10
    filter_weights = np.array([math.comb(width, tap) for tap in range(width + 1)]) / 2**width
    for direction in np.eye(dim, dtype=int):
        index = np.transpose(np.unravel_index(keys, grid_shape))
        shifted_keys = np.array([ravel_index(index + tap * direction) for tap in range(width + 1)])
        keys, density = sum_by_key(shifted_keys, np.outer(filter_weights, density))
    return density


def compute_run_out(
    position: np.ndarray,  # [n, dim]
    box: Box,
    gravity_direction: np.ndarray,  # [dim] unit vector
) -> float:
    """Return the horizontal extent of a deposit, excluding the farthest 2% of its particles.

    In 2D, this is the distance between the 1st and 99th percentiles normal to `gravity_direction`.
    In 3D, it is the diameter of the horizontal circle about the median that contains 98% of the
    particles. A deposit that crosses a periodic boundary is unwrapped. Return NaN if `position` is
    not finite.
    """
    if not len(position):
        return 0.0
    if not np.isfinite(position).all():
        return math.nan
    position = position.astype(np.float64)
    for axis in np.flatnonzero(box.periodic):
        # Unwrap at the widest gap; unwrapping opposite the mean would split a long tail.
        period = box.period[axis]
        wrapped = position[:, axis] % period
        ascending = np.sort(wrapped)
        origin = ascending[np.diff(ascending, prepend=ascending[-1] - period).argmax()]
        position[:, axis] = (wrapped - origin) % period
    horizontal = position @ null_space(gravity_direction[None])  # [n, dim - 1]
    if horizontal.shape[1] == 1:
        return float(np.ptp(np.percentile(horizontal, [1, 99])))
    radius = np.linalg.norm(horizontal - np.median(horizontal, axis=0), axis=1)
    return float(2 * np.percentile(radius, 98))
