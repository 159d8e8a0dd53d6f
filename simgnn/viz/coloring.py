"""Map node types and per-node values to colors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from simgnn.data.lazy_array import find_changing_nodes
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError, make_unknown_name_error
from simgnn.viz.quantities import FIELD_PREFIX, POSITION, resolve_color_name, select_error_quantity
from simgnn.viz.sampling import (
    MAX_MAGNITUDE,
    check_magnitude,
    read_frame,
    read_positions,
    remove_outliers,
    sample_frame_indices,
)
from simgnn.viz.theme import COLORMAP_SIZE, Theme, make_colormap, parse_colors

_MIN_RELATIVE_RANGE = 1e-12  # a field that varies less is drawn as constant
# Returns the values [nodes] of one frame, or None if the trajectory has no values for it.
ValueFunction = Callable[[Trajectory, int], np.ndarray | None]


@dataclass(frozen=True, eq=False)
class CategoricalColoring:
    """One color per node type."""

    types: np.ndarray  # [types] ascending
    names: list[str]
    palette: np.ndarray  # [types, 3] uint8

    def compute_colors(self, trajectory: Trajectory, frame: int) -> np.ndarray:  # [nodes, 3] uint8
        return self.palette[np.searchsorted(self.types, trajectory.node_type)]


@dataclass(frozen=True, eq=False)
class ContinuousColoring:
    """A colormap and value range, shared by all panels and frames."""

    title: str
    low: float
    high: float
    palette: np.ndarray  # [COLORMAP_SIZE, 3] uint8
    compute_values: ValueFunction
    neutral: np.ndarray  # [3] uint8
    obstacle_masks: dict[Trajectory, np.ndarray]  # [nodes] bool; these nodes get `neutral`

    def compute_colors(self, trajectory: Trajectory, frame: int) -> np.ndarray:  # [nodes, 3] uint8
        values = self.compute_values(trajectory, frame)
        if values is None:
            return np.tile(self.neutral, (trajectory.nodes, 1))
        fraction = (values.clip(self.low, self.high) - self.low) / (self.high - self.low)
        colors = self.palette[(fraction * (COLORMAP_SIZE - 1)).round().astype(int)]
        colors[self.obstacle_masks[trajectory]] = self.neutral
        return colors


def make_coloring(
    trajectories: list[Trajectory], name: str, theme: Theme
) -> CategoricalColoring | ContinuousColoring:
    """Build the coloring `name` for `trajectories`, which lists the ground truth first."""
    trajectory = trajectories[-1]
    name = resolve_color_name(trajectory, name)
    if name == "error" and name not in trajectory.fields:
        return make_error_coloring(trajectory, "auto", theme)
    if name in trajectory.fields:
        return _make_field_coloring(trajectories, name, theme)
    if name == "type":
        return _make_type_coloring(trajectories, theme)
    if name != "speed":
        names = ["auto", "speed", "type", "error", *trajectory.fields]
        raise make_unknown_name_error("color", name, names)
    obstacle_masks = {panel: _find_obstacles(panel) for panel in trajectories}
    sources = _select_range_sources(trajectories)
    high = _compute_value_range(_compute_speed, sources, obstacle_masks)[1] or 1.0
    return ContinuousColoring(
        "Speed",
        0.0,
        high,
        make_colormap(theme.sequential),
        _compute_speed,
        parse_colors(theme.neutral)[0],
        obstacle_masks,
    )


def make_error_coloring(rollout: Trajectory, name: str, theme: Theme) -> ContinuousColoring:
    """Color by the error of the quantity that `select_error_quantity` chooses for color `name`."""
    truth, path = rollout.reference, select_error_quantity(rollout, name)
    if truth is not None and truth.nodes != rollout.nodes:
        raise InputError(
            f"Coloring by error requires equal node counts in the rollout ({rollout.nodes}) "
            f"and the ground truth ({truth.nodes})."
        )
    if truth is None or path is None:
        raise InputError(
            "Coloring by error requires a rollout with ground truth for a predicted quantity. "
            "Change color or error_panel."
        )
    is_field_error, name = path != POSITION, path.removeprefix(FIELD_PREFIX)

    def compute_values(trajectory: Trajectory, frame: int) -> np.ndarray | None:
        if frame >= truth.frames:
            return None
        if is_field_error:
            predicted = read_frame(trajectory.fields[name], frame)
            residual = predicted - read_frame(truth.fields[name], frame)
        else:
            residual = rollout.box.compute_offset(
                read_positions(trajectory, frame), read_positions(truth, frame)
            )
        return np.linalg.norm(residual, axis=1)

    obstacle_masks = {panel: _find_obstacles(panel) for panel in (truth, rollout)}
    high = _compute_value_range(compute_values, [rollout], obstacle_masks)[1] or 1.0
    title = name if is_field_error else "Position"
    return ContinuousColoring(
        f"{title} error",
        0.0,
        high,
        make_colormap(theme.error),
        compute_values,
        parse_colors(theme.neutral)[0],
        obstacle_masks,
    )


def _make_type_coloring(trajectories: list[Trajectory], theme: Theme) -> CategoricalColoring:
    types = np.unique(np.concatenate([panel.node_type for panel in trajectories]))
    names = [
        trajectories[-1].declared.type_names.get(node_type, f"type {node_type}")
        for node_type in types.tolist()
    ]
    return CategoricalColoring(
        types, names, np.resize(parse_colors(*theme.categories), (len(types), 3))
    )


def _make_field_coloring(
    trajectories: list[Trajectory], name: str, theme: Theme
) -> ContinuousColoring:
    def compute_values(trajectory: Trajectory, frame: int) -> np.ndarray | None:
        if name not in trajectory.fields:
            return None
        values = read_frame(trajectory.fields[name], frame)  # [nodes, channels]
        return values[:, 0] if values.shape[1] == 1 else np.linalg.norm(values, axis=1)

    obstacle_masks = {
        panel: _find_obstacles(panel) & (panel.cells is not None) for panel in trajectories
    }
    low, high = _compute_value_range(
        compute_values,
        _select_range_sources([p for p in trajectories if name in p.fields]),
        obstacle_masks,
    )
    stops = theme.sequential
    if high - low <= _MIN_RELATIVE_RANGE * abs(high):
        low, high = low - (abs(low) or 1.0), high + (abs(high) or 1.0)
    elif min(-low, high) > 0.25 * max(-low, high):
        # Both signs are significant, so center a diverging colormap on zero.
        high, stops = max(-low, high), theme.diverging
        low = -high
    title = name if trajectories[-1].fields[name].shape[2] == 1 else f"{name} (magnitude)"
    return ContinuousColoring(
        title,
        low,
        high,
        make_colormap(stops),
        compute_values,
        parse_colors(theme.neutral)[0],
        obstacle_masks,
    )


def _compute_speed(trajectory: Trajectory, frame: int) -> np.ndarray | None:
    if len(trajectory.position) == 1:
        return np.zeros(trajectory.nodes)
    start = max(frame - 1, 0)  # frame 0 reuses the speed of frame 1
    position = read_frame(trajectory.position, range(start, start + 2))
    distance = np.linalg.norm(trajectory.box.compute_displacements(position)[0], axis=1)
    return distance.clip(max=MAX_MAGNITUDE * trajectory.dt) / trajectory.dt


def _find_obstacles(trajectory: Trajectory) -> np.ndarray:  # [nodes] bool
    """Mask the prescribed nodes, and the static nodes if any other node moves."""
    is_moving = find_changing_nodes(trajectory.position)[0]
    is_prescribed = np.isin(trajectory.node_type, trajectory.declared.prescribed_types)
    is_obstacle = is_prescribed | ~is_moving if is_moving.any() else is_prescribed
    # A clamped boundary node belongs to its connected component, so it is not an obstacle.
    if trajectory.cells is not None:
        component_labels = trajectory.build_mesh().components
        is_obstacle = ~np.isin(component_labels, component_labels[~is_obstacle])
    return is_obstacle if not is_obstacle.all() else ~is_obstacle


def _select_range_sources(trajectories: list[Trajectory]) -> list[Trajectory]:
    """Select the trajectories that determine the color range.

    A prediction may diverge, so use only the ground truth if it covers at least half the frames.
    """
    return (
        trajectories[:1] if 2 * trajectories[0].frames >= trajectories[-1].frames else trajectories
    )


def _compute_value_range(
    compute_values: ValueFunction,
    trajectories: list[Trajectory],
    obstacle_masks: dict[Trajectory, np.ndarray],
) -> tuple[float, float]:
    pooled = []
    for trajectory in trajectories:
        frame_values = (
            compute_values(trajectory, frame) for frame in sample_frame_indices(trajectory)
        )
        samples = np.stack([values for values in frame_values if values is not None])
        pooled.append(remove_outliers(samples[:, ~obstacle_masks[trajectory], None]))
    values = np.concatenate(pooled)
    low, high = np.quantile(values, [0.01, 0.99])
    # Nearly all values are equal, so the range must include the outliers.
    if low == high:
        low, high = values.min(), values.max()
    check_magnitude("The colored values", np.array([low, high]))
    return float(low), float(high)
