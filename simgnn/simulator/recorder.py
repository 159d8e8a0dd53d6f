"""The one collector of a stepper's states, for files, trajectories and scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from simgnn.allocator import retain_freed_memory
from simgnn.data.pairs import Pairs
from simgnn.features.state import State
from simgnn.kernels.dispatch import to_numpy
from simgnn.simulator.stepper import DivergedError, Stepper

ProgressCallback = Callable[[int, int], None]  # of the steps taken and the total


@dataclass(frozen=True, eq=False)
class StateSeries:
    """Consecutive predicted frames of one case, in float64."""

    position: np.ndarray  # [steps, nodes, dim]
    fields: dict[str, np.ndarray]  # the predicted ones, each [steps, nodes, channels]
    alive: np.ndarray | None  # [steps, nodes] bool
    totals: dict[str, np.ndarray]  # each [steps, channels]; 0 once no particle is left
    pairs: dict[str, Pairs]  # whose frame indices count from the start of this series


class RolloutRecorder:
    """Runs each case of `stepper` for its number of steps, or until it diverges."""

    def __init__(
        self, stepper: Stepper, step_counts: Sequence[int], on_step: ProgressCallback | None = None
    ) -> None:
        stepper.check_forcing(step_counts, stepper.overrides)
        self.stepper, self.step_counts, self.on_step = stepper, step_counts, on_step
        self.errors: dict[int, DivergedError] = {}  # by case

    def iterate_series(self, max_steps: int) -> Iterator[dict[int, StateSeries]]:
        """Yield up to `max_steps` frames at a time, for each case that is still running."""
        stepper = self.stepper
        with retain_freed_memory():
            while stepper.case_indices:
                step_limit = min(self.step_counts[index] for index in stepper.case_indices)
                buffer = _StateBuffer(stepper, min(max_steps, step_limit - stepper.step_count))
                try:
                    while buffer.length < buffer.capacity:
                        buffer.append_state(stepper.step())
                        if self.on_step is not None:
                            self.on_step(stepper.step_count, max(self.step_counts))
                except DivergedError as error:
                    self.errors[error.case_index] = error
                if buffer.length:
                    rows = zip(stepper.case_indices, stepper.batch.node_slices, strict=True)
                    yield {
                        index: buffer.get_series(row, nodes)
                        for row, (index, nodes) in enumerate(rows)
                    }
                ended = [
                    index
                    for index in stepper.case_indices
                    if index in self.errors or self.step_counts[index] == stepper.step_count
                ]
                if ended:
                    stepper.remove_cases(ended)


class _StateBuffer:
    """Host arrays for `capacity` states of the stepper's whole batch."""

    def __init__(self, stepper: Stepper, capacity: int) -> None:
        metadata, state = stepper.dynamics.metadata, stepper.state
        shape, graph_count = (capacity, len(state.position)), state.domain.graph_count
        self.capacity, self.length = capacity, 0
        self.position = np.empty((*shape, metadata.dim))
        self.fields = {
            name: np.empty((*shape, field.channels))
            for name, field in metadata.get_fields("state", "output").items()
        }
        self.field_means = {name: metadata.fields[name].values.mean for name in self.fields}
        self.alive = None if state.alive is None else np.empty(shape, bool)
        self.totals = {
            name: np.zeros((capacity, graph_count, len(moments.mean)))
            for name, moments in metadata.totals.items()
        }
        self.pair_index = [np.empty((0, 3), np.int64)]  # step, receiver and sender
        self.pair_values = {
            name: [np.empty((0, len(moments.mean)))] for name, moments in metadata.pairs.items()
        }

    def append_state(self, state: State) -> None:
        step, self.length = self.length, self.length + 1
        self.position[step] = to_numpy(state.position)
        for name, values in self.fields.items():
            is_known = name in state.fields  # an output field is not, if no particle was ever free
            values[step] = to_numpy(state.fields[name]) if is_known else self.field_means[name]
        if self.alive is not None and state.alive is not None:
            self.alive[step] = to_numpy(state.alive)
        if (outputs := state.auxiliary_outputs) is None:
            return
        for name, totals in outputs.totals.items():
            self.totals[name][step] = to_numpy(totals)
        if outputs.endpoints is not None:
            self.pair_index.append(np.insert(to_numpy(outputs.endpoints), 0, step, axis=1))
        for name, pair_values in outputs.pairs.items():
            self.pair_values[name].append(to_numpy(pair_values))

    def get_series(self, row: int, nodes: slice) -> StateSeries:
        """Return the frames of graph `row`, which has the rows `nodes` of the batch."""
        steps, pairs = slice(self.length), {}
        if self.pair_values:
            index = _concatenate_in_place(self.pair_index)
            in_graph = (index[:, 1] >= nodes.start) & (index[:, 1] < nodes.stop)
            index = index[in_graph] - [0, nodes.start, nodes.start]
            pairs = {
                name: Pairs(index, _concatenate_in_place(blocks)[in_graph])
                for name, blocks in self.pair_values.items()
            }
        return StateSeries(
            self.position[steps, nodes],
            {name: values[steps, nodes] for name, values in self.fields.items()},
            None if self.alive is None else self.alive[steps, nodes],
            {name: values[steps, row] for name, values in self.totals.items()},
            pairs,
        )


def _concatenate_in_place(blocks: list[np.ndarray]) -> np.ndarray:
    """Replace `blocks` by their concatenation, so that a second call copies nothing."""
    if len(blocks) > 1:
        blocks[:] = [np.concatenate(blocks)]
    return blocks[0]
