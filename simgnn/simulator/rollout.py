"""Rollouts of one or many cases, in memory or streamed to a file."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simgnn.data.lazy_array import CHUNK_VALUE_COUNT
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.kernels.dispatch import to_numpy
from simgnn.simulator.dynamics import Dynamics
from simgnn.simulator.recorder import ProgressCallback, RolloutRecorder
from simgnn.simulator.rollout_series import RolloutSeries, Series
from simgnn.simulator.scenario import Scenario
from simgnn.simulator.stepper import DivergedError, Stepper

# On a CPU, a larger batch leaves the cache and is no faster per node.
_MAX_BATCH_NODE_COUNT = {"cpu": 16_000}
_MAX_DEVICE_BATCH_NODE_COUNT = 500_000
_STREAM_VALUE_COUNT = 2**14  # predicted values that are buffered between writes to a file


class RolloutJob(NamedTuple):
    scenario: Scenario
    start: int  # the first frame to predict
    step_count: int


def group_into_batches(dynamics: Dynamics, jobs: Sequence[RolloutJob]) -> list[list[int]]:
    """Partition the indices of `jobs` into batches of a bounded node count.

    Sources that lack different output fields start differently, so they do not share a batch.
    """
    max_node_count = _MAX_BATCH_NODE_COUNT.get(dynamics.device.type, _MAX_DEVICE_BATCH_NODE_COUNT)
    output_names = dynamics.metadata.get_fields("output").keys()
    batches: dict[frozenset[str], list[list[int]]] = defaultdict(list)
    node_counts: dict[frozenset[str], int] = defaultdict(int)  # of each group's last batch
    for index, (scenario, _, _) in enumerate(jobs):
        key = frozenset(output_names & scenario.trajectory.fields.keys())
        node_counts[key] += scenario.node_count
        if not batches[key] or node_counts[key] > max_node_count:
            batches[key].append([])
            node_counts[key] = scenario.node_count
        batches[key][-1].append(index)
    return [batch for group in batches.values() for batch in group]


def create_stepper(dynamics: Dynamics, jobs: Sequence[RolloutJob]) -> Stepper:
    return Stepper(dynamics, [job.scenario for job in jobs], [job.start for job in jobs])


class _BatchRollout:
    def __init__(
        self, dynamics: Dynamics, jobs: Sequence[RolloutJob], on_step: ProgressCallback | None
    ) -> None:
        stepper = create_stepper(dynamics, jobs)
        self.monitor = stepper.enable_monitoring()
        self.recorder = RolloutRecorder(stepper, [job.step_count for job in jobs], on_step)
        is_free = to_numpy(stepper.state.free)
        self.series = [
            RolloutSeries(job.scenario, job.start, is_free[nodes])
            for job, nodes in zip(jobs, stepper.batch.node_slices, strict=True)
        ]
        predicted_fields = dynamics.feature_config.predicted_fields.values()
        width = dynamics.metadata.dim + sum(field.channels for field in predicted_fields)
        self._frame_value_count = len(is_free) * width

    def iterate_rows(self, max_value_count: int) -> Iterator[tuple[int, Series]]:
        """Yield a case's index, and the next rows of each of its series."""
        max_steps = max(1, max_value_count // self._frame_value_count)
        for chunk in self.recorder.iterate_series(max_steps):
            for index, states in chunk.items():
                yield index, self.series[index].convert_states(states)

    def finish_trajectory(self, index: int, series: Series) -> Trajectory:
        rollout = self.series[index]
        declared = self.monitor.annotate_declared(index, rollout.scenario.trajectory.declared)
        return rollout.build_trajectory(series, declared)


class StreamingRollout:
    """One case as a `StreamingTrajectory`, which a native file takes a chunk at a time."""

    def __init__(self, dynamics: Dynamics, job: RolloutJob, on_step: ProgressCallback) -> None:
        self._rollout = _BatchRollout(dynamics, [job], on_step)
        self.initial_series, self.step_count = self._rollout.series[0].initial, job.step_count

    @property
    def error(self) -> DivergedError | None:
        return self._rollout.recorder.errors.get(0)

    def iterate_rows(self) -> Iterator[Series]:
        return (rows for _, rows in self._rollout.iterate_rows(_STREAM_VALUE_COUNT))

    def build_trajectory(self) -> Trajectory:
        return self._rollout.finish_trajectory(0, self.initial_series)


def run_rollouts(
    dynamics: Dynamics, jobs: Sequence[RolloutJob], on_step: ProgressCallback | None = None
) -> list[tuple[Trajectory, DivergedError | None]]:
    """Roll out `jobs` in batches. A diverged case keeps its earlier frames, beside its error."""
    results = {}
    for indices in group_into_batches(dynamics, jobs):
        batch = [jobs[index] for index in indices]
        rollout = _BatchRollout(dynamics, batch, on_step)
        buffers = [
            _SeriesBuffer(series.initial, job)
            for series, job in zip(rollout.series, batch, strict=True)
        ]
        for row, rows in rollout.iterate_rows(CHUNK_VALUE_COUNT // 8):
            buffers[row].append_rows(rows)
        for row, index in enumerate(indices):
            trajectory = rollout.finish_trajectory(row, buffers[row].get_series())
            if (error := rollout.recorder.errors.get(row)) is not None:
                error.trajectory, error.case_index = trajectory, index
            results[index] = trajectory, error
    return [results[index] for index in range(len(jobs))]


class _SeriesBuffer:
    """Holds a rollout's series in memory. They are allocated first, to refuse one too long."""

    def __init__(self, initial: Series, job: RolloutJob) -> None:
        self._pair_blocks = {
            path: list[np.ndarray]() for path in initial if path.startswith("pairs/")
        }
        try:
            self._arrays = {
                path: np.empty((job.start + job.step_count, *values.shape[1:]), values.dtype)
                for path, values in initial.items()
                if path not in self._pair_blocks
            }
        except MemoryError, ValueError:
            raise InputError(
                f"{job.step_count} steps of {job.scenario.node_count} nodes do not fit in memory. "
                "The command `simgnn rollout` writes them to disk as it goes."
            ) from None
        self._lengths = dict.fromkeys(self._arrays, 0)
        self.append_rows(initial)

    def append_rows(self, rows: Series) -> None:
        for path, array in self._arrays.items():
            begin, self._lengths[path] = self._lengths[path], self._lengths[path] + len(rows[path])
            array[begin : self._lengths[path]] = rows[path]
        for path, blocks in self._pair_blocks.items():
            blocks.append(rows[path])

    def get_series(self) -> Series:
        arrays = {path: array[: self._lengths[path]] for path, array in self._arrays.items()}
        return arrays | {path: np.concatenate(blocks) for path, blocks in self._pair_blocks.items()}
