"""The predictors that are scored, a model and a trivial baseline, behind one signature."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from simgnn.data.lazy_array import read_frames_clamped, split_frame_range
from simgnn.data.pairs import Pairs
from simgnn.kernels.dispatch import to_numpy
from simgnn.simulator.dynamics import Dynamics
from simgnn.simulator.recorder import RolloutRecorder, StateSeries
from simgnn.simulator.rollout import RolloutJob, create_stepper, group_into_batches
from simgnn.simulator.scenario import Scenario, ScenarioBatch

HORIZON = 20  # the steps of a short rollout, which always fit in one chunk


@dataclass(frozen=True, eq=False)
class RolloutChunk:
    position: np.ndarray  # [steps, nodes, dim] float64
    fields: dict[str, np.ndarray]  # each [steps, nodes, channels]
    diverged: bool = False  # the last valid frame is then repeated
    alive: np.ndarray | None = None  # [steps, nodes] bool, where particles enter or leave
    # Each step's totals and values on pairs. A total is stored as the value of the pair (0, 0).
    auxiliary: dict[str, list[Pairs]] = field(default_factory=dict)

    def get_active_positions(self, step: int, mask: np.ndarray | bool = True) -> np.ndarray:
        """Return the positions, [active nodes, dim], of the nodes in `mask` at `step`."""
        alive = np.ones(self.position.shape[1], bool) if self.alive is None else self.alive[step]
        return self.position[step].compress(alive & mask, axis=0)


Window = tuple[int, int]  # the first frame to predict, and the step count
# Yields the chunks of each window in turn. If there are several windows, each fits in one chunk.
Predictor = Callable[[Scenario, Sequence[Window]], Iterator[RolloutChunk]]


def split_into_chunks(scenario: Scenario, start: int, step_count: int) -> list[Window]:
    frame_size = 8 * scenario.node_count * scenario.metadata.dim
    ranges = split_frame_range(step_count, frame_size, 0, HORIZON)
    return [(start + begin, end - begin) for begin, end in ranges]


def load_ground_truth(scenario: Scenario, start: int, step_count: int) -> RolloutChunk:
    data, metadata, frames = (
        scenario.trajectory,
        scenario.metadata,
        range(start, start + step_count),
    )

    def read_series(series: np.ndarray) -> np.ndarray:
        return read_frames_clamped(series, frames).astype(np.float64, copy=False)

    names = [name for name in metadata.get_fields("state", "output") if name in data.fields]
    alive = None if data.alive is None else read_frames_clamped(data.alive, frames)
    if alive is None and metadata.outlets:
        alive = np.ones((step_count, data.nodes), bool)
    auxiliary = {
        name: _convert_totals(read_series(series))
        for name, series in data.totals.items()
        if name in metadata.totals
    }
    for name in data.pairs.keys() & metadata.pairs.keys():
        auxiliary[name] = [data.pairs[name].window(frame, frame + 1) for frame in frames]
    fields = {name: read_series(data.fields[name]) for name in names}
    return RolloutChunk(read_series(data.position), fields, alive=alive, auxiliary=auxiliary)


def predict_with_model(
    dynamics: Dynamics, scenario: Scenario, windows: Sequence[Window]
) -> Iterator[RolloutChunk]:
    """Roll out `windows` in batches."""
    all_jobs = [RolloutJob(scenario, *window) for window in windows]
    for indices in group_into_batches(dynamics, all_jobs):
        jobs = [all_jobs[index] for index in indices]
        recorder = RolloutRecorder(create_stepper(dynamics, jobs), [job.step_count for job in jobs])
        chunk_lengths = [[length for _, length in split_into_chunks(*job)] for job in jobs]
        series = recorder.iterate_series(max(lengths[0] for lengths in chunk_lengths))
        pending: list[list[StateSeries]] = [[] for _ in jobs]
        for row, job in enumerate(jobs):
            chunk = load_ground_truth(scenario, job.start - 1, 1)
            for length in chunk_lengths[row]:
                while row not in recorder.errors and _count_steps(pending[row]) < length:
                    for index, states in next(series, {}).items():
                        pending[index].append(states)
                chunk, pending[row] = _assemble_chunk(pending[row], length, chunk), []
                yield chunk


def predict_constant_velocity(
    scenario: Scenario, windows: Sequence[Window]
) -> Iterator[RolloutChunk]:
    """Keep each node's last velocity, unless its path is imposed, and all other last values."""
    batch = ScenarioBatch([scenario])
    for start, step_count in windows:
        velocity = to_numpy(batch.load_state([start - 1], 1).velocity)
        initial = load_ground_truth(scenario, start - 1, 1)
        for first, length in split_into_chunks(scenario, start, step_count):
            truth = load_ground_truth(scenario, first, length)
            elapsed = np.arange(length)[:, None, None] + first - start + 1
            position = scenario.box.wrap_position(initial.position + elapsed * velocity)
            yield replace(
                truth,
                position=np.where(batch.is_kinematic[:, None], truth.position, position),
                fields={
                    name: np.broadcast_to(values, truth.fields[name].shape)
                    for name, values in initial.fields.items()
                },
                auxiliary={name: steps * length for name, steps in initial.auxiliary.items()},
            )


def _count_steps(segments: Sequence[StateSeries]) -> int:
    return sum(len(states.position) for states in segments)


def _convert_totals(totals: np.ndarray) -> list[Pairs]:  # [steps, channels]
    return [Pairs(np.zeros((1, 3), np.int64), values[None]) for values in totals]


def _assemble_chunk(
    segments: Sequence[StateSeries], length: int, previous: RolloutChunk
) -> RolloutChunk:
    """Join `segments`. If they are shorter than `length`, repeat the last valid frame."""
    missing_count = length - _count_steps(segments)

    def join_arrays(arrays: Sequence[np.ndarray], earlier: np.ndarray) -> np.ndarray:
        if len(arrays) == 1 and not missing_count:
            return arrays[0]
        last_frame = (arrays[-1] if arrays else earlier)[-1:]
        return np.concatenate([*arrays, last_frame.repeat(missing_count, 0)])

    auxiliary: dict[str, list[Pairs]] = {}
    for states in segments:
        for name, totals in states.totals.items():
            auxiliary.setdefault(name, []).extend(_convert_totals(totals))
        for name, pairs in states.pairs.items():
            steps = (pairs.window(step, step + 1) for step in range(len(states.position)))
            auxiliary.setdefault(name, []).extend(steps)
    masks = [states.alive for states in segments if states.alive is not None]
    return RolloutChunk(
        join_arrays([states.position for states in segments], previous.position),
        {
            name: join_arrays([states.fields[name] for states in segments], values)
            for name, values in previous.fields.items()
        },
        missing_count > 0,
        None if previous.alive is None else join_arrays(masks, previous.alive),
        auxiliary,
    )
