"""Detecting when a rollout has left the range of its training data."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from simgnn.console import log
from simgnn.data.trajectory import Declared
from simgnn.features.config import FeatureConfig
from simgnn.features.connectivity import NeighborCache
from simgnn.features.state import State
from simgnn.kernels.dispatch import to_numpy
from simgnn.metadata.coverage import (
    compute_size_ratio,
    get_element_size_range,
    measure_element_size,
)
from simgnn.metadata.schema import GRAVITY
from simgnn.simulator.scenario import Scenario

_MAX_OUTLIER_FRACTION = 0.01  # of the nodes; an accurate rollout also has a few outside the range
_MARGIN = 0.1  # of a range
_MAX_SIZE_RATIO = 1.25  # of a mesh's median edge length to the nearest one in training
_GRAVITY_TOLERANCE = 0.01
# Stored in the notes of rollout files, where it identifies those that a later rollout replaces.
_NOTE_MARKER = "the rollout is beyond its training"


@dataclass(frozen=True)
class _Range:
    low: np.ndarray  # [channels]
    high: np.ndarray
    limits: tuple[Tensor, Tensor]  # the same with a margin, on the device

    def __str__(self) -> str:
        return f"{_format_values(self.low)} to {_format_values(self.high)}"

    def find_outliers(self, values: Tensor) -> Tensor | None:  # [rows, channels] -> [rows] bool
        """Mark the rows outside the range, or return None if there are none."""
        clamped = values.clamp(*self.limits)
        return None if torch.equal(clamped, values) else (clamped != values).any(1)


class RangeMonitor:
    """Records, for each case, the first frame at which each quantity leaves its range."""

    def __init__(self, config: FeatureConfig) -> None:
        self.config, self.metadata = config, config.metadata
        self._first_frames: dict[int, dict[str, int]] = defaultdict(dict)  # by case and quantity
        self._notes: dict[int, list[str]] = defaultdict(list)
        self._last_values: dict[str, Tensor] = {}
        top_speed = np.abs(self.metadata.get_covered_range(self.metadata.velocity)).max(0)
        self._speed = self._make_range(-top_speed, top_speed, 0)
        self._fields = {
            name: self._make_range(
                *self.metadata.get_covered_range(field.values), _MARGIN, field.rounding_error
            )
            for name, field in config.input_fields.items()
        }
        self._parameters = {
            name: self._make_range(*self.metadata.get_covered_range(moments), 0)
            for name, moments in self.metadata.parameters.items()
        }

    def check_state(
        self, state: State, cases: Sequence[int], frames: Sequence[int], cache: NeighborCache
    ) -> None:
        """Check `state`, whose graphs are the `cases` at `frames`."""

        def find_violations(
            key: str, bounds: _Range, values: Tensor, mask: Tensor | None = None
        ) -> list[int]:
            """Return the graphs that leave `bounds` for the first time."""
            if self._last_values.get(key) is values or not self._is_unreported(key, cases):
                return []
            self._last_values[key] = values
            if (outliers := bounds.find_outliers(values)) is None:
                return []
            if not key.startswith("parameters."):
                mask = torch.ones_like(outliers) if mask is None else mask
                outliers = state.domain.mean_by_graph(outliers, mask) > _MAX_OUTLIER_FRACTION
            rows = np.flatnonzero(to_numpy(outliers)).tolist() if outliers.any() else []
            return [row for row in rows if key not in self._first_frames[cases[row]]]

        if self.metadata.predicts_motion:
            for row in find_violations("speed", self._speed, state.velocity[-1], state.moving):
                top_speed = _format_values(self._speed.high / self.metadata.dt)
                self._add_note(
                    cases[row], "speed", frames[row], f"nodes move faster than {top_speed}"
                )
        for name, bounds in self._fields.items():
            key = f"fields.{name}"
            for row in find_violations(key, bounds, state.fields[name]):
                self._add_note(cases[row], key, frames[row], f"{name} is not within {bounds}")
        for name, bounds in self._parameters.items():
            key, values = f"parameters.{name}", state.parameters[name]
            for row in find_violations(key, bounds, values):
                value = _format_values(to_numpy(values[row]))
                message = f"{name} = {value} is outside the training range, {bounds}"
                self._add_note(cases[row], key, frames[row], message)
        self._check_density(state, cases, frames, cache)

    def check_gravity(self, state: State, frames: Sequence[int]) -> None:
        """Check the initial `state`, as a scene may give an equivariant model its own gravity."""
        if not self.metadata.accepts_gravity or state.gravity is None:
            return
        expected = math.hypot(*self.metadata.gravity or ()) / self.metadata.dt**2
        for case, gravity in enumerate(to_numpy(state.gravity)):
            actual = math.hypot(*gravity) / self.metadata.dt**2
            if abs(actual - expected) > _GRAVITY_TOLERANCE * expected:
                message = f"gravity is {actual:.4g}, not {expected:.4g}"
                self._add_note(case, f"parameters.{GRAVITY}", frames[case], message)

    def check_element_sizes(self, scenarios: Sequence[Scenario], frames: Sequence[int]) -> None:
        """Check each mesh's resolution. That of particles is checked as their density."""
        for case, scenario in enumerate(scenarios if self.metadata.mesh else ()):
            size = measure_element_size(scenario.trajectory, scenario.box, [])
            if compute_size_ratio(self.metadata, size) > _MAX_SIZE_RATIO:
                low, high = get_element_size_range(self.metadata)
                message = (
                    f"the median edge length {size:.3g} is outside the training range, "
                    f"{low:.3g} to {high:.3g}"
                )
                self._add_note(case, "spacing", frames[case], message)

    def annotate_declared(self, case: int, declared: Declared) -> Declared:
        """Return `declared` with this case's notes, in place of those of any earlier rollout."""
        notes = [note for note in declared.notes if _NOTE_MARKER not in note] + self._notes[case]
        return declared.model_copy(
            update={"beyond": self._first_frames[case], "notes": tuple(notes)}
        )

    def _check_density(
        self, state: State, cases: Sequence[int], frames: Sequence[int], cache: NeighborCache
    ) -> None:
        """Check the mean degree of the last graph, which was built on the previous frame."""
        degree_range = self.metadata.neighbor_count_range
        if not (cache.last_search and degree_range and self._is_unreported("density", cases)):
            return
        (edges, is_moving), (low, high) = cache.last_search, degree_range
        counts = torch.stack([edges.row_offsets.diff() * is_moving, is_moving])
        totals = to_numpy(state.domain.sum_by_graph(counts.T)).tolist()
        for case, frame, (edge_count, node_count) in zip(cases, frames, totals, strict=True):
            mean = edge_count / max(1, node_count) - self.config.settings.graph.self_loops
            if node_count and not (1 - 3 * _MARGIN) * low <= mean <= (1 + _MARGIN) * high:
                message = f"particles have {mean:.1f} neighbours, not {low:.1f} to {high:.1f}"
                self._add_note(case, "density", frame - 1, message)

    def _is_unreported(self, key: str, cases: Sequence[int]) -> bool:
        return any(key not in self._first_frames[case] for case in cases)

    def _make_range(
        self,
        low: np.ndarray,
        high: np.ndarray,
        margin: float,
        rounding_error: np.ndarray | float = 0.0,
    ) -> _Range:
        slack = margin * (high - low) + 1e-6 * np.maximum(-low, high) + rounding_error
        limits = self.config.to_tensor(low - slack), self.config.to_tensor(high + slack)
        return _Range(low, high, limits)

    def _add_note(self, case: int, key: str, frame: int, message: str) -> None:
        if key not in self._first_frames[case]:
            self._first_frames[case][key] = frame
            self._notes[case].append(f"From frame {frame} {_NOTE_MARKER}: {message}.")
            log.warning("%s", self._notes[case][-1])


def _format_values(values: np.ndarray) -> str:
    text = ", ".join(f"{value:.4g}" for value in values)
    return text if len(values) == 1 else f"({text})"
