"""The ground truth that a batch's predictions are compared with."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from simgnn.data.lazy_array import read_frames_clamped
from simgnn.features.state import State, move_to_device
from simgnn.simulator.scenario import ScenarioBatch


@dataclass(frozen=True, eq=False)
class PairTargets:
    endpoints: Tensor  # [pairs, 2] receiver and sender, in ascending order
    values: Tensor  # [pairs, channels]

    to = move_to_device

    def get_values(self, endpoints: Tensor) -> Tensor:  # [edges, 2] -> [edges, channels]
        """Look up the values on `endpoints`. A pair that is not listed has the value 0."""
        if not len(self.values):
            return self.values.new_zeros(len(endpoints), self.values.shape[1])
        keys, queries = (pairs[:, 0] * 2**31 + pairs[:, 1] for pairs in (self.endpoints, endpoints))
        rows = torch.searchsorted(keys, queries).clamp(max=len(keys) - 1)
        return self.values[rows] * (keys[rows] == queries)[:, None]


@dataclass(frozen=True, eq=False)
class Targets:
    position: Tensor  # [nodes, dim] at the state's frame, without noise
    next_position: Tensor  # [nodes, dim]; this and the next three are at the following frame
    fields: dict[str, Tensor]  # each [nodes, channels]
    totals: dict[str, Tensor]  # each [graphs, channels]
    pairs: dict[str, PairTargets]
    # [nodes] bool: those that are active from the previous frame to the following one, if not all
    is_persistent: Tensor | None

    to = move_to_device

    def get_mask(self, state: State) -> Tensor:  # [nodes] bool
        """Mark the nodes that have a valid target in `state`."""
        mask = torch.ones_like(state.free)
        for condition in (state.alive, state.core, self.is_persistent):
            mask = mask if condition is None else mask & condition
        return mask


def load_targets(batch: ScenarioBatch, frames: Sequence[int], position: Tensor) -> Targets:
    """Read what follows `frames`. `position` is the data's at `frames`."""
    next_frames, is_persistent = [frame + 1 for frame in frames], None
    sources = list(zip(batch.trajectories, next_frames, strict=True))
    if batch.has_events:
        is_persistent = batch.load_alive(frames) & batch.load_alive(next_frames)
        is_persistent &= batch.load_alive([frame - 1 for frame in frames])
    totals = {
        name: torch.from_numpy(
            np.array([read_frames_clamped(data.totals[name], f) for data, f in sources], np.float64)
        )
        for name in batch.metadata.totals
    }
    pairs = {}
    for name in batch.metadata.pairs:
        windows = [data.pairs[name].window(frame, frame + 1) for data, frame in sources]
        endpoints = [
            window.index[:, 1:] + rows.start
            for window, rows in zip(windows, batch.node_slices, strict=True)
        ]
        values = np.concatenate([window.values for window in windows], dtype=np.float64)
        pairs[name] = PairTargets(*map(torch.from_numpy, (np.concatenate(endpoints), values)))
    truth = batch.load_frame(next_frames)
    return Targets(position, truth.position, truth.fields, totals, pairs, is_persistent)
