"""The one autoregressive loop. Rollouts, scores and `fit` all step through it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from simgnn.allocator import configure_allocator
from simgnn.data.trajectory import Trajectory
from simgnn.features.connectivity import NeighborCache
from simgnn.features.state import State
from simgnn.geometry.neighbors import TooManyEdgesError
from simgnn.simulator.dynamics import Dynamics
from simgnn.simulator.forcing import Forcing, complete_forcing
from simgnn.simulator.memory import check_memory
from simgnn.simulator.out_of_distribution import RangeMonitor
from simgnn.simulator.scenario import Scenario, ScenarioBatch
from simgnn.simulator.scenario_checks import check_forcing_ends, check_initial_state


class DivergedError(RuntimeError):
    """A rollout could not continue. The command line exits with status 3."""

    trajectory: Trajectory  # the frames before the divergence
    trajectories: list[Trajectory]  # of a batched rollout: every case, as far as it went

    def __init__(self, frame: int, step: int, reason: str, case_index: int = 0) -> None:
        super().__init__(f"The rollout diverged at frame {frame} (step {step}): {reason}.")
        self.frame, self.step, self.reason, self.case_index = frame, step, reason, case_index

    def __reduce__(self) -> tuple:
        return DivergedError, (self.frame, self.step, self.reason), vars(self)


class Stepper:
    """Advances a simulation frame by frame. `Simulator.create_stepper` makes one.

    `state` is the latest State, and `frame` its index in the trajectory.
    """

    def __init__(
        self, dynamics: Dynamics, scenarios: Sequence[Scenario], start_frames: Sequence[int]
    ) -> None:
        """Batch `scenarios`. `start_frames` has the first frame to predict in each."""
        configure_allocator()
        self.dynamics, self.batch = dynamics, ScenarioBatch(scenarios)
        check_memory(dynamics, len(self.batch.node_type), training=False)
        self.start_frames = list(start_frames)
        self.case_indices = list(range(len(scenarios)))  # of the scenarios still in the batch
        self.step_count = 0
        self.state = self.batch.load_state(self._get_frames(-1), dynamics.history)
        self.state = self.state.to(dynamics.device)
        self.overrides = Forcing()  # all that the caller has imposed so far
        self.monitor: RangeMonitor | None = None
        self._cache = NeighborCache()
        self._checked_cases: set[int] = set()

    @property
    def frame(self) -> int:
        return self.start_frames[0] + self.step_count - 1

    def step(self, forcing: Forcing | Mapping[str, Any] | None = None) -> State:
        """Predict one frame, and return its state.

        `forcing` imposes positions, fields or parameters on that frame. They hold in later frames,
        in place of the data's, until another `forcing` changes them. A dictionary may have the
        keys `position`, `fields` and `parameters`. After an error, the state is unchanged.
        """
        overrides = self.overrides
        with torch.no_grad():
            if forcing is not None:
                changes = complete_forcing(forcing, self.state, self.dynamics.metadata)
                overrides = overrides.merge_overrides(changes)
            self.check_forcing([self.step_count + 1] * len(self.case_indices), overrides)
            self.state = self.compute_next_state(
                self.state, self.step_count, overrides, self._cache
            )
        self.overrides, self.step_count = overrides, self.step_count + 1
        if self.monitor is not None:
            frames = self._get_frames(self.step_count - 1)
            self.monitor.check_state(self.state, self.case_indices, frames, self._cache)
        return self.state

    def enable_monitoring(self) -> RangeMonitor:
        """Check the initial state, and report from now on what leaves the training range."""
        check_initial_state(self.batch, self.state, self._get_frames(-1))
        self.monitor = RangeMonitor(self.dynamics.feature_config)
        self.monitor.check_element_sizes(self.batch.scenarios, self._get_frames(-1))
        self.monitor.check_gravity(self.state, self._get_frames(-1))
        self.monitor.check_state(self.state, self.case_indices, self._get_frames(-1), self._cache)
        return self.monitor

    def check_forcing(self, step_counts: Sequence[int], overrides: Forcing) -> None:
        """Raise InputError unless each case's forcing is known for its first `step_counts`."""
        cases = zip(self.case_indices, self.batch.scenarios, self.start_frames, strict=True)
        for (index, scenario, start), step_count in zip(cases, step_counts, strict=True):
            if start + step_count > scenario.frame_count and index not in self._checked_cases:
                check_forcing_ends(scenario, start + step_count - 1, overrides)
                self._checked_cases.add(index)

    def compute_next_state(
        self, state: State, step_index: int, overrides: Forcing, cache: NeighborCache | None = None
    ) -> State:
        """Take step `step_index` from `state`, differentiably and without changing the stepper."""
        forcing = self.batch.load_forcing(self._get_frames(step_index), self.dynamics.device)
        try:
            state = self.dynamics.step(state, forcing.merge_overrides(overrides), cache)
        except TooManyEdgesError as error:
            reason = f"particles have clumped, and {error}"
            raise self._make_error(error.graph_index, step_index, reason) from None
        speed = state.velocity[-1].detach().abs()
        is_valid = speed.max() <= self.dynamics.max_speed
        for name in state.free_fields.keys() & state.fields.keys():
            is_valid &= state.fields[name].detach().sum().isfinite()
        if not is_valid:
            raise self._diagnose_divergence(state, step_index)
        return state

    def remove_cases(self, case_indices: Sequence[int]) -> None:
        """Drop finished or diverged cases from the batch. The others continue unaffected."""
        rows = [row for row, index in enumerate(self.case_indices) if index not in case_indices]
        self.case_indices = [self.case_indices[row] for row in rows]
        if rows:
            self.start_frames = [self.start_frames[row] for row in rows]
            self.batch = ScenarioBatch([self.batch.scenarios[row] for row in rows])
            self.state, self._cache = self.state.select_graphs(rows), NeighborCache()

    def _get_frames(self, step_index: int) -> list[int]:
        return [start + step_index for start in self.start_frames]

    def _diagnose_divergence(self, state: State, step_index: int) -> DivergedError:
        velocity, domain = state.velocity[-1].detach(), state.domain
        values = torch.cat([velocity, *(field.detach() for field in state.fields.values())], 1)
        is_finite = domain.sum_by_graph(values).isfinite().all(1)
        if not is_finite.all():
            row, reason = (~is_finite).long().argmax(), "the prediction holds NaN or infinity"
        else:
            row = domain.graph_index[velocity.abs().amax(1).argmax()]
            reason = "nodes move far faster than any in the training data"
        return self._make_error(int(row), step_index, reason)

    def _make_error(self, row: int, step_index: int, reason: str) -> DivergedError:
        frame = self.start_frames[row] + step_index
        return DivergedError(frame, step_index + 1, reason, self.case_indices[row])
