"""The periodic box of a data set, in which only some trajectories may show a crossing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from simgnn.data.lazy_array import iterate_chunks
from simgnn.data.periodicity import get_wrapped_axes, infer_periodic_axes, remove_inferred_box
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.geometry.box import Box
from simgnn.metadata.schema import DatasetMetadata, DomainMetadata

_MAX_OVERHANG = 0.02  # of the period: a solver may wrap its particles only every few steps


class PeriodicTrajectories(Sequence[Trajectory]):
    """The training trajectories, each with the periodic axes that any of them shows."""

    def __init__(self, trajectories: Sequence[Trajectory]) -> None:
        self.trajectories = trajectories
        self.changes: dict[int, dict[str, Any]] = {}  # by trajectory index
        # By axis: the most precise bounds, and their tolerance. Declared ones are exact.
        self.estimates: dict[int, tuple[float, float, float]] = {}
        undeclared_indices = []
        for index, source in enumerate(trajectories):
            trajectory = infer_periodic_axes(source)
            wrapped_axes, box = get_wrapped_axes(trajectory), trajectory.box
            if wrapped_axes or trajectory.periodic is None:
                undeclared_indices.append(index)
                self.changes[index] = _get_box_attributes(trajectory)
            for axis in np.flatnonzero(box.periodic).tolist():
                low, high = box.bounds[axis].tolist()
                estimate = wrapped_axes.get(axis, (low, high, 0.0))
                if axis not in self.estimates or estimate[2] < self.estimates[axis][2]:
                    self.estimates[axis] = estimate
        if not self.estimates:
            self.changes = {}
        for index in undeclared_indices if self.estimates else ():
            self.changes[index] = self._complete_box(self[index], index)

    def __len__(self) -> int:
        return len(self.trajectories)

    def __getitem__(self, index: Any) -> Any:
        trajectory = self.trajectories[index]
        return replace(trajectory, **self.changes[index]) if index in self.changes else trajectory

    def update_domain(self, domain: DomainMetadata) -> DomainMetadata:
        """Return `domain` with the data set's bounds on the periodic axes."""
        bounds = [
            self.estimates[axis][:2] if axis in self.estimates else pair
            for axis, pair in enumerate(domain.bounds)
        ]
        tolerance = max((estimate[2] for estimate in self.estimates.values()), default=0.0)
        return domain.with_changes({"bounds": bounds, "period_tolerance": tolerance})

    def _complete_box(self, trajectory: Trajectory, index: int) -> dict[str, Any]:
        if max(self.estimates) >= trajectory.dim:
            return {}  # which `classify_node_types` reports
        box, wrapped_axes = trajectory.box, get_wrapped_axes(trajectory)
        bounds = box.bounds.copy()
        for axis, (low, high, tolerance) in self.estimates.items():
            if axis in wrapped_axes:
                own_tolerance = wrapped_axes[axis][2]
                error = np.abs(bounds[axis] - (low, high)).max()
                if own_tolerance and error <= own_tolerance + tolerance:
                    bounds[axis] = low, high
            elif not np.isfinite(bounds[axis]).all():
                bounds[axis] = low, high
                if not _is_inside(trajectory.position, axis, low, high, tolerance):
                    raise InputError(
                        f"{'xyz'[axis]} is periodic from {low:g} to {high:g} in some training "
                        f"trajectories, but trajectory {index} exceeds that range without "
                        "wrapping. Set data.periodic, and data.bounds if any axis is periodic."
                    )
        periodic = np.isin(range(trajectory.dim), list(self.estimates))
        return {"bounds": bounds, "periodic": periodic}


def restrict_box_to_history(
    trajectory: Trajectory, metadata: DatasetMetadata, start: int
) -> Trajectory:
    """Replace the box of `infer_periodic_axes` by one that depends on no frame from `start` on.

    It is the declared box, or the one that the earlier frames show, or the training data's. Later
    frames can only contradict it, which raises InputError.
    """
    domain = metadata.domain
    wrapped_axes, trajectory = get_wrapped_axes(trajectory), remove_inferred_box(trajectory)
    if trajectory.periodic is not None or not any(domain.periodic):
        return trajectory
    history = infer_periodic_axes(trajectory.window(0, start))
    box = domain.get_box(history)
    check_inside_periodic_box(trajectory, history.position, box, metadata)
    is_undeclared = box.periodic & ~np.isfinite(trajectory.box.bounds).all(1)
    for axis in np.flatnonzero(is_undeclared).tolist():
        (low, high), coordinate = box.bounds[axis].tolist(), history.position[-1, :, axis]
        tolerance = domain.period_tolerance + get_wrapped_axes(history).get(axis, (0, 0, 0))[2]
        fills_box = np.ptp(coordinate) > high - low - 2 * metadata.spacing
        if axis in wrapped_axes and not fills_box:
            *later_bounds, later_tolerance = wrapped_axes[axis]
            if np.abs(box.bounds[axis] - later_bounds).max() > tolerance + later_tolerance:
                raise _make_box_error(axis, low, high)
    bounds = np.where(is_undeclared[:, None], box.bounds, trajectory.box.bounds)
    return replace(trajectory, bounds=bounds)


def check_inside_periodic_box(
    trajectory: Trajectory, position: np.ndarray, box: Box, metadata: DatasetMetadata
) -> None:
    """Raise InputError if `position` exceeds `box` where `trajectory` has no bounds of its own."""
    is_undeclared = box.periodic & ~np.isfinite(trajectory.box.bounds).all(1)
    for axis in np.flatnonzero(is_undeclared).tolist():
        low, high = box.bounds[axis].tolist()
        if not _is_inside(position, axis, low, high, metadata.domain.period_tolerance):
            raise _make_box_error(axis, low, high)


def _make_box_error(axis: int, low: float, high: float) -> InputError:
    return InputError(
        f"The data does not fit the training data's box, in which {'xyz'[axis]} is periodic from "
        f"{low:g} to {high:g}. Specify this scene's box as data.bounds."
    )


def _get_box_attributes(trajectory: Trajectory) -> dict[str, Any]:
    return {name: getattr(trajectory, name) for name in ("bounds", "periodic", "declared")}


def _is_inside(position: np.ndarray, axis: int, low: float, high: float, tolerance: float) -> bool:
    margin = tolerance + _MAX_OVERHANG * (high - low)
    return all(
        low - margin <= chunk[..., axis].min() and chunk[..., axis].max() <= high + margin
        for chunk in iterate_chunks(position)
    )
