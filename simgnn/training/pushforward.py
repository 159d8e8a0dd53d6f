"""Batches that mix fresh samples with the model's predicted states (the pushforward trick).

A model learns to correct its own kind of error only by training on it. A training step makes a
prediction anyway, so that prediction advances the sample, without gradients, and the result waits
in a buffer to be trained on. Long unrolls therefore cost no extra forward pass.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simgnn.features.builder import GraphInput
from simgnn.features.state import Prediction, State
from simgnn.geometry.neighbors import TooManyEdgesError
from simgnn.nn.graph import Graph
from simgnn.training.noise import add_noise, measure_drift, shift_grids
from simgnn.training.sampler import Sample, Sampler, TrainingBatch

_MIN_BUFFER_LENGTH = 8  # so that consecutive batches are not too alike
_VELOCITY, _ALIVE, _FIELD = "velocity", "alive", "field"


class BufferEntry(NamedTuple):
    sample: Sample
    values: dict[str, Tensor]  # by `_get_values`; empty for a sample that did not fit its batch


class PushforwardBatcher:
    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.dynamics, self.settings = sampler, sampler.dynamics, sampler.settings
        self.buffer: deque[BufferEntry] = deque()

    def draw_batch(
        self, rng: np.random.Generator, use_pushforward: bool
    ) -> tuple[TrainingBatch, GraphInput]:
        """Return a noisy batch and its graph."""
        entries = self._select_entries(rng, self.settings.unroll * use_pushforward)
        entries.sort(key=lambda entry: not entry.values)
        while (batch := self._load_entries(entries, rng)).predicted_count:
            try:
                return batch, self.dynamics.build_graph(batch.state, self.dynamics.max_degree)
            except TooManyEdgesError as error:
                if error.graph_index >= batch.predicted_count:
                    break  # the data's own states have no limit
                # A collapsed state teaches nothing, so take the data's state in its place.
                entries.append(BufferEntry(entries.pop(error.graph_index).sample, {}))
        return batch, self.dynamics.build_graph(batch.state)

    def iterate_calibration_graphs(self) -> Iterator[Graph]:
        """Yield the noisy graphs that a network's input normalizers are fitted to."""
        rng = np.random.default_rng(0)
        for sample in self.sampler.draw_samples(rng, self.settings.calibration):
            batch = self._load_entries([BufferEntry(sample, {})], rng)
            yield self.dynamics.build_graph(batch.state).graph

    @torch.no_grad()
    def push_forward(self, batch: TrainingBatch, prediction: Prediction) -> None:
        """Advance the batch by `prediction`, and buffer the samples whose chains continue."""
        sampler = self.sampler
        rows = [
            row
            for row, (index, frame, _, step_count) in enumerate(batch.samples)
            if step_count and frame + 2 < sampler.scenarios[index].frame_count
            if not sampler.needs_patch(index)  # whose halo has no valid prediction
        ]
        if not rows:
            return
        state = self.dynamics.integrate_prediction(batch.state, prediction, batch.load_forcing())
        # After a larger drift, a node's true change no longer suits its neighborhood, and the
        # model would learn to ignore that.
        drift = measure_drift(state, batch.targets, self.dynamics.feature_config)
        is_usable = drift <= self.settings.unroll_drift
        if state.alive is not None:
            is_usable &= state.domain.sum_by_graph(state.moving) > 0
        usable_rows, node_counts = is_usable.cpu().tolist(), state.domain.node_counts
        blocks = {
            key: values.split(node_counts, _get_node_axis(key))
            for key, values in _get_values(state).items()
        }
        for row in rows:
            if usable_rows[row]:
                index, frame, symmetry_index, step_count = batch.samples[row]
                sample = Sample(index, frame + 1, symmetry_index, step_count - 1)
                self.buffer.append(BufferEntry(sample, {k: v[row] for k, v in blocks.items()}))

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{index}.{key}": tensor
            for index, (sample, values) in enumerate(self.buffer)
            for key, tensor in ({"sample": torch.tensor(sample)} | values).items()
        }

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        records: dict[int, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            index, key = name.split(".")
            records.setdefault(int(index), {})[key] = tensor
        for _, record in sorted(records.items()):
            if "sample" not in record:
                record = _migrate_record(record, self.sampler)
            sample = Sample(*record.pop("sample").tolist())
            values = {key: tensor.to(self.dynamics.device) for key, tensor in record.items()}
            self.buffer.append(BufferEntry(sample, values))

    def _select_entries(self, rng: np.random.Generator, max_steps: int) -> list[BufferEntry]:
        """Take entries until the next would exceed `train.batch_edges`. One always fits."""
        max_size, max_count = self.settings.batch_edges, self.settings.batch_examples
        fresh_samples = self.sampler.draw_samples(rng, max_count, max_steps)
        entries: list[BufferEntry] = []
        size = 0
        while not entries or (len(entries) < max_count and size + size / len(entries) <= max_size):
            is_buffered = len(self.buffer) > _MIN_BUFFER_LENGTH
            entry = self.buffer.popleft() if is_buffered else BufferEntry(next(fresh_samples), {})
            size += self.sampler.estimate_size(entry.sample.trajectory_index)
            if entries and size > max_size:
                self.buffer.appendleft(entry)  # dropping it would favor small trajectories
                break
            entries.append(entry)
        return entries

    def _load_entries(
        self, entries: Sequence[BufferEntry], rng: np.random.Generator
    ) -> TrainingBatch:
        """Load `entries`. Those with predicted values must be first; the others get noise."""
        batch = self.sampler.load_batch([entry.sample for entry in entries], rng)
        state = shift_grids(batch.state, self.dynamics.feature_config, rng)
        predicted = [entry.values for entry in entries if entry.values]
        if len(predicted) < len(entries):
            state = add_noise(state, self.dynamics.feature_config, rng)
            restored = {  # a rollout makes no errors in a constant channel
                name: torch.where(mask, batch.state.fields[name], state.fields[name])
                for name, mask in self.dynamics.feature_config.constant_channels.items()
            }
            state = replace(state, fields=state.fields | restored) if restored else state
        if predicted:
            boundary = batch.scenarios.node_slices[len(predicted) - 1].stop
            state = _replace_leading_nodes(state, predicted, boundary)
        return replace(batch, state=state, predicted_count=len(predicted))


def _get_values(state: State) -> dict[str, Tensor]:
    """Return the node values that a step changes. Users' field names are not used as keys."""
    values = {"position": state.position, _VELOCITY: state.velocity}
    values |= {f"{_FIELD}{index}": field for index, field in enumerate(state.fields.values())}
    return values if state.alive is None else values | {_ALIVE: state.alive}


def _get_node_axis(key: str) -> int:
    return int(key == _VELOCITY)


def _replace_leading_nodes(
    state: State, graphs: Sequence[dict[str, Tensor]], node_count: int
) -> State:
    """Replace the values of the first `node_count` nodes by those of `graphs`."""
    merged = {}
    for key, values in _get_values(state).items():
        axis = _get_node_axis(key)
        blocks = [
            # An entry has no active mask if no sample of its earlier batch had one.
            graph[key] if key in graph else values.new_ones(len(graph["position"]))
            for graph in graphs
        ]
        remainder = values.narrow(axis, node_count, values.shape[axis] - node_count)
        merged[key] = torch.cat([*blocks, remainder], axis)
    return replace(
        state,
        position=merged["position"],
        velocity=merged[_VELOCITY],
        fields={name: merged[f"{_FIELD}{index}"] for index, name in enumerate(state.fields)},
        alive=merged.get(_ALIVE),
    )


def _migrate_record(record: dict[str, Tensor], sampler: Sampler) -> dict[str, Tensor]:
    """Convert an entry of run versions 1 to 4, which held the seed that had drawn its sample."""
    (seed, step_count, window_frame), dynamics = record.pop("0").tolist(), sampler.dynamics
    rng, metadata, group = np.random.default_rng(seed), dynamics.metadata, sampler.symmetries
    index, first_frame = sampler.locate_frames(rng.random(1))[0].tolist()
    frame = max(0, first_frame - dynamics.feature_config.history) + window_frame
    if sampler.needs_patch(index):  # the seed drew the patch's center before the symmetry
        rng.integers(sampler.scenarios[index].node_count)
    axis_order, sign = group.axis_orders[0].copy(), group.signs[0].copy()
    if len(group) > 1:
        axis_order[metadata.swap_axes] = rng.permutation(metadata.swap_axes)
        sign[metadata.mirror_axes] = rng.choice([-1.0, 1.0], len(metadata.mirror_axes))
    symmetry_index = ((group.axis_orders == axis_order) & (group.signs == sign)).all(1).argmax()
    sample = Sample(index, frame, int(symmetry_index), step_count - (frame - first_frame))
    if frame == first_frame:  # a fresh sample that did not fit its batch
        return {"sample": torch.tensor(sample)}
    values = {"position": record.pop("1"), _VELOCITY: record.pop("2")[-dynamics.history :]}
    for key, tensor in record.items():
        values[key if key == _ALIVE else f"{_FIELD}{int(key) - 3}"] = tensor
    return {"sample": torch.tensor(sample)} | values
