"""LagrangeBench's Sinkhorn divergence, in time and memory linear in the number of points.

The Gibbs kernel is a wide, separable Gaussian, so it is applied by scattering onto a small grid,
one matrix product per axis, and gathering. The interpolation uses cubic B-splines: their weights
are positive, so sums keep their relative accuracy far into the tails. The few outliers beyond the
grid are summed exactly, in the log domain, at the cost of one pass each.

Lengths are in units of sqrt(epsilon) throughout, and so costs and potentials in units of epsilon.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from simgnn.console import log
from simgnn.geometry.box import Box
from simgnn.jit import compile_kernel

_RELATIVE_EPSILON = 0.05
_TOLERANCE = 1e-4  # on the marginal error of the transport plan
_MAX_ITERATIONS = 2000
_MAX_GRID_HALF_WIDTH = 10.0  # about the median point; the kernel would underflow on a wider grid
_MAX_EXACT_POINT_COUNT = 64  # clouds up to this size are summed exactly


def compute_sinkhorn_divergence(
    source: np.ndarray,  # [n, dim]
    target: np.ndarray,  # [m, dim]
    box: Box,
) -> float:
    """Return OT(p, q) - (OT(p, p) + OT(q, q)) / 2 for p = `source` and q = `target`.

    The result is in squared length units, and NaN if a point is not finite. The cost is the squared
    minimum-image distance and the weights are uniform. All three terms share one KL regularizer,
    with epsilon = 0.05 x the mean cost between the clouds.

    The grid smooths the cost's cusp at half a period. That matters only where a period is under
    about 6 sqrt(epsilon) and the clouds differ by small, uncorrelated noise: the error is then
    several percent, or tens of percent on a very short axis. Otherwise it is under 1%.
    """
    if not (len(source) and len(target)):
        raise ValueError(
            "The Sinkhorn divergence needs at least one point in each cloud, but source has "
            f"{len(source)} and target has {len(target)}."
        )
    points = np.concatenate([source, target], dtype=np.float64)
    if not np.isfinite(points).all():
        return float("nan")
    if np.array_equal(source, target):
        return 0.0
    points = box.compute_offset(points, np.median(points, axis=0))
    clouds = np.split(points.T.copy(), [len(source)], axis=1)  # each [dim, points]
    epsilon = _RELATIVE_EPSILON * sum(map(_compute_mean_cost, *clouds, box.period, strict=True))
    if epsilon == 0:
        return 0.0
    kernel = _GibbsKernel([cloud / epsilon**0.5 for cloud in clouds], box.period / epsilon**0.5)
    potential, source_cost = _solve_self_transport(kernel, 0)
    _, target_cost = _solve_self_transport(kernel, 1)
    divergence = _solve_transport(kernel, potential, (source_cost + target_cost) / 2)
    return float(epsilon * max(divergence, 0.0))


def _compute_mean_cost(source: np.ndarray, target: np.ndarray, period: float) -> float:  # [n], [m]
    """Return the mean squared distance on one axis, for coordinates within `period` / 2 of 0."""
    mean = source.var() + target.var() + (source.mean() - target.mean()) ** 2
    if period:
        source, target = np.sort(source), np.sort(target)
        for upper, lower in ((source, target), (target, source)):
            # The minimum image replaces distance^2 with (period - distance)^2.
            wrap_counts = np.searchsorted(lower, upper - period / 2)
            distance_sums = wrap_counts * upper - np.append(0.0, lower.cumsum())[wrap_counts]
            correction = period * (period * wrap_counts - 2 * distance_sums).sum()
            mean += correction / (len(source) * len(target))
    return mean


@dataclass(frozen=True)
class _PointCloud:
    position: np.ndarray  # [dim, points] inliers, which are on the grid, then outliers
    base_node: np.ndarray  # [inliers] flat index of the first grid node of each point's stencil
    weight: np.ndarray  # [inliers, dim, 4]


class _GibbsKernel:
    """The Gibbs kernel within and between two point clouds, approximated on a grid."""

    def __init__(self, clouds: list[np.ndarray], period: np.ndarray) -> None:  # [dim, n], [dim]
        dim, self.period = len(period), period
        uses_grid = max(cloud.shape[1] for cloud in clouds) > _MAX_EXACT_POINT_COUNT
        half_width = _MAX_GRID_HALF_WIDTH if uses_grid else 0.0
        masks = [np.abs(cloud).max(axis=0) < half_width for cloud in clouds]
        inlier_sets = [
            cloud.compress(mask, axis=1) for cloud, mask in zip(clouds, masks, strict=True)
        ]
        all_inliers = np.hstack(inlier_sets)
        lower, upper = all_inliers.min(axis=1, initial=0.0), all_inliers.max(axis=1, initial=0.0)
        # Three cells per unit length resolve the Gaussian; short axes and 2D grids use more.
        cell_size = np.clip((upper - lower) / (20 if dim == 3 else 64), 1e-3, 1 / 3)
        self.shape = ((upper - lower) / cell_size).astype(int) + 4
        self.factors = list(map(_build_axis_kernel, self.shape, cell_size, period, strict=True))
        # A point's stencil consists of rows of four consecutive grid nodes.
        rows = np.indices((4,) * (dim - 1) + (1,)).reshape(dim, -1)
        self.row_offsets = np.ravel_multi_index(tuple(rows), self.shape).astype(np.uint64)
        self.clouds = []
        for cloud, mask, inliers in zip(clouds, masks, inlier_sets, strict=True):
            fraction, cell = np.modf((inliers - lower[:, None]) / cell_size[:, None])
            t = fraction.T
            powers = np.stack([np.ones_like(t), t, t**2, t**2 * t], 2)
            spline = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
            weight = (powers.reshape(-1, 4) @ spline).reshape(powers.shape)
            base_node = np.ravel_multi_index(tuple(cell.astype(int)), self.shape).astype(np.uint64)
            position = np.ascontiguousarray(np.hstack([inliers, cloud[:, ~mask]]))
            self.clouds.append(_PointCloud(position, base_node, weight))

    def compute_softmin(
        self, potential: np.ndarray, source_index: int, target_index: int
    ) -> np.ndarray:
        """Return -log mean_j exp(potential_j - cost_ij) for source points j and target points i."""
        source, target = self.clouds[source_index], self.clouds[target_index]
        source_inlier_count, target_inlier_count = len(source.base_node), len(target.base_node)
        log_sum = np.full(target.position.shape[1], -np.inf)
        if source_inlier_count and target_inlier_count:
            max_potential = potential[:source_inlier_count].max()
            grid = np.zeros(self.shape.prod())
            scaling = np.exp(potential[:source_inlier_count] - max_potential)
            _scatter_to_grid(scaling, source.base_node, source.weight, self.row_offsets, grid)
            for factor in self.factors:  # each product moves its axis to the last position
                grid = grid.reshape(len(factor), -1).T @ factor
            sums = np.empty(target_inlier_count)
            _gather_from_grid(grid.ravel(), target.base_node, target.weight, self.row_offsets, sums)
            log_sum[:target_inlier_count] = np.log(np.maximum(sums, 1e-300)) + max_potential
        if source_inlier_count < len(potential) or target_inlier_count < len(log_sum):
            _add_outlier_terms(
                potential,
                source.position,
                source_inlier_count,
                target.position,
                target_inlier_count,
                self.period,
                log_sum,
            )
        return np.log(len(potential)) - log_sum


def _build_axis_kernel(
    node_count: int, cell_size: float, period: float
) -> np.ndarray:  # [nodes, nodes]
    """Return the kernel that equals exp(-distance^2) after convolution with both B-splines."""
    index = np.arange(node_count)
    distance = index * cell_size
    if period:
        distance = np.abs(distance - period * np.round(distance / period))
    # Saddle-point deconvolution: subtract the splines' cumulant generating function,
    # 8 log(sinh(t) / t) at t = slope x cell_size, from the Gaussian's. Unlike subtracting
    # variances, this is also accurate in the tails.
    slope = distance + 1e-9
    for _ in range(5):
        t = slope * cell_size
        slope = distance + 1e-9 + 4 * cell_size * np.maximum(1 / np.tanh(t) - 1 / t, 0.0)
    t = slope * cell_size
    cost = 2 * slope * distance - slope**2 + 8 * np.log(np.sinh(t) / t)
    # The kernel is narrower by the splines' variance, and has the same integral.
    amplitude = (1 - 4 / 3 * cell_size**2) ** -0.5
    return amplitude * np.exp(-cost)[np.abs(index[:, None] - index)]


@compile_kernel(inline="always")
def _compute_row_weight(weight: np.ndarray, point: int, row: int) -> float:
    if weight.shape[1] == 3:
        return weight[point, 0, row >> 2] * weight[point, 1, row & 3]
    return weight[point, 0, row] if weight.shape[1] == 2 else 1.0


@compile_kernel()
def _scatter_to_grid(
    values: np.ndarray,
    base_node: np.ndarray,
    weight: np.ndarray,
    row_offsets: np.ndarray,
    grid: np.ndarray,
) -> None:
    for point in range(len(base_node)):
        last_axis = weight[point, -1]
        # A tuple stays in registers, although `grid` might alias `weight`.
        column_weights = (last_axis[0], last_axis[1], last_axis[2], last_axis[3])
        for row in range(len(row_offsets)):
            row_value = values[point] * _compute_row_weight(weight, point, row)
            node = base_node[point] + row_offsets[row]
            for column in range(4):
                grid[node + np.uint64(column)] += row_value * column_weights[column]


@compile_kernel()
def _gather_from_grid(
    grid: np.ndarray,
    base_node: np.ndarray,
    weight: np.ndarray,
    row_offsets: np.ndarray,
    values: np.ndarray,
) -> None:
    for point in range(len(base_node)):
        total = 0.0
        for row in range(len(row_offsets)):
            node, row_sum = base_node[point] + row_offsets[row], 0.0
            for column in range(4):
                row_sum += grid[node + np.uint64(column)] * weight[point, -1, column]
            total += row_sum * _compute_row_weight(weight, point, row)
        values[point] = total


@compile_kernel()
def _add_outlier_terms(
    potential: np.ndarray,  # [n]
    source: np.ndarray,  # [dim, n] inliers first
    source_inlier_count: int,
    target: np.ndarray,  # [dim, m] inliers first
    target_inlier_count: int,
    period: np.ndarray,  # [dim]
    log_sum: np.ndarray,  # [m] logarithms of the partial sums, updated in place
) -> None:
    """Add exp(potential - cost) to `log_sum` for every pair that includes an outlier."""
    for i in range(len(log_sum)):
        max_term, scaled_sum = log_sum[i], 1.0
        for j in range(source_inlier_count if i < target_inlier_count else 0, len(potential)):
            term = potential[j]
            for axis in range(len(period)):
                offset = target[axis, i] - source[axis, j]
                if period[axis]:
                    offset -= period[axis] * np.rint(offset / period[axis])
                term -= offset * offset
            if term > max_term:
                max_term, scaled_sum = term, 1.0 + scaled_sum * np.exp(max_term - term)
            elif term > max_term - 40:  # smaller terms are below the rounding error
                scaled_sum += np.exp(term - max_term)
        log_sum[i] = max_term + np.log(scaled_sum)


def _solve_self_transport(kernel: _GibbsKernel, cloud_index: int) -> tuple[np.ndarray, float]:
    """Return the symmetric potential [points] of one cloud, and its transport cost to itself."""
    potential = np.zeros(kernel.clouds[cloud_index].position.shape[1])
    for iteration in range(_MAX_ITERATIONS):
        update = kernel.compute_softmin(potential, cloud_index, cloud_index) - potential
        # Stricter than _TOLERANCE, because the divergence is a small difference of these costs.
        if np.abs(update).mean() < _TOLERANCE / 100:
            break
        # The Jacobian's eigenvalues lie in [1, 2], so a step of 2/3 damps both extremes equally.
        potential += update * (2 / 3 if iteration else 1 / 2)
    return potential, (2 * potential + update).mean()


def _solve_transport(kernel: _GibbsKernel, potential: np.ndarray, baseline: float) -> float:
    """Return OT(p, q) - `baseline`, by L-BFGS on the semi-dual from p's initial `potential` [n].

    Sinkhorn iterations converge slowly if mass must cross the cloud, and more so to an outlier.
    """

    def evaluate_dual(potential: np.ndarray) -> tuple[float, np.ndarray]:
        target_potential = kernel.compute_softmin(potential, 0, 1)
        # The logarithm of the plan's marginal over the mass of each source point.
        log_ratio = potential - kernel.compute_softmin(target_potential, 1, 0)
        value = potential.mean() + target_potential.mean() - baseline
        return value, -np.expm1(np.minimum(log_ratio, 50.0))

    # One Sinkhorn iteration initializes the outliers, whose potentials may be off by thousands.
    potential = kernel.compute_softmin(kernel.compute_softmin(potential, 0, 1), 1, 0)
    value, gradient = evaluate_dual(potential)
    history: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=10)
    for _ in range(_MAX_ITERATIONS):
        direction = _compute_lbfgs_direction(gradient, history)
        slope = direction @ gradient / len(gradient)
        # The mean error alone is insufficient: nearly equal clouds satisfy _TOLERANCE immediately,
        # and the mass of one outlier is below it.
        error = np.abs(gradient)
        is_feasible = error.mean() < _TOLERANCE and error.max() < 0.1
        if slope < 1e-15 or (is_feasible and slope < 1e-4 * value):
            break
        step, value, new_gradient = _run_line_search(
            evaluate_dual, potential, direction, value, slope
        )
        if not step.any():
            break
        if (curvature := step @ (gradient - new_gradient)) > 0:
            history.append((step, gradient - new_gradient, curvature))
        potential, gradient = potential + step, new_gradient
    else:
        log.warning(
            "The Sinkhorn divergence did not converge in %d iterations and is underestimated.",
            _MAX_ITERATIONS,
        )
    return value


def _compute_lbfgs_direction(
    gradient: np.ndarray,  # [n]
    history: deque[tuple[np.ndarray, np.ndarray, float]],  # step, gradient decrease, their product
) -> np.ndarray:  # [n]
    """Run the two-loop recursion. An empty `history` gives a Sinkhorn step, to first order."""
    direction, coefficients = gradient.copy(), []
    for step, gradient_decrease, curvature in reversed(history):
        coefficients.append(step @ direction / curvature)
        direction -= coefficients[-1] * gradient_decrease
    for step, gradient_decrease, curvature in history:
        direction += (coefficients.pop() - gradient_decrease @ direction / curvature) * step
    return direction


def _run_line_search(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,  # [n]
    direction: np.ndarray,  # [n]
    value: float,
    slope: float,
) -> tuple[np.ndarray, float, np.ndarray]:
    """Return a step that satisfies the Wolfe conditions, with the value and gradient there.

    The step is zero if the improvement is below the rounding error.
    """
    min_size, max_size, step_size = 0.0, np.inf, 1.0
    for _ in range(40):
        new_value, gradient = objective(start + step_size * direction)
        if not new_value >= value + 1e-4 * step_size * slope:
            max_size = step_size
        elif gradient @ direction > 0.9 * slope * len(start):
            min_size = step_size
        else:
            return step_size * direction, new_value, gradient
        step_size = min(4 * step_size, (min_size + max_size) / 2)
    return min_size * direction, *objective(start + min_size * direction)
