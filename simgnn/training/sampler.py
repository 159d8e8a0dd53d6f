"""Choosing training samples on the host, and loading them as one batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from simgnn.data.holdout import MIN_FRAME_COUNT
from simgnn.data.lazy_array import find_changing_nodes, read_frames_clamped
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.features.state import State
from simgnn.kernels.dispatch import to_numpy
from simgnn.simulator.dynamics import Dynamics
from simgnn.simulator.forcing import Forcing
from simgnn.simulator.memory import check_memory
from simgnn.simulator.scenario import Scenario, ScenarioBatch
from simgnn.training.patches import extract_patch
from simgnn.training.symmetry import BatchSymmetry, SymmetryGroup
from simgnn.training.targets import Targets, load_targets
from simgnn.training.trajectory_cache import TrajectoryCache


class Sample(NamedTuple):
    trajectory_index: int
    frame: int  # the last known one; the change to the next is to be predicted
    symmetry_index: int = 0
    pushforward_steps: int = 0  # how many more steps the model may take from it


@dataclass(frozen=True, eq=False)
class TrainingBatch:
    """Samples as one batch of graphs, on the model's device and with their symmetries applied."""

    samples: Sequence[Sample]
    state: State
    targets: Targets
    scenarios: ScenarioBatch
    frames: Sequence[int]  # of `state`, within `scenarios`
    is_patch: Sequence[bool]
    symmetry: BatchSymmetry | None
    predicted_count: int = 0  # the first samples hold the model's states, and not the data's

    def load_forcing(self) -> Forcing:
        """Return what the data imposes on the following frame."""
        next_frames = [frame + 1 for frame in self.frames]
        forcing = self.scenarios.load_forcing(next_frames, self.state.position.device)
        return forcing if self.symmetry is None else self.symmetry.transform_forcing(forcing)


class Sampler:
    def __init__(self, cache: TrajectoryCache, dynamics: Dynamics) -> None:
        self.cache, self.dynamics = cache, dynamics
        self.settings, metadata = dynamics.config.train, dynamics.metadata
        self.scenarios = [self._create_scenario(entry) for entry in cache.entries]
        node_counts = [scenario.node_count for scenario in self.scenarios]
        if metadata.totals and min(node_counts) > self.settings.patch:
            raise InputError(
                f"Totals are learned from whole graphs, and all of these have more nodes than "
                f"train.patch = {self.settings.patch}. Raise it, or set fields.NAME=ignored for "
                "each total."
            )
        check_memory(dynamics, min(max(node_counts), self.settings.patch), training=True)
        axes = (metadata.mirror_axes, metadata.swap_axes) if self.settings.augment else ([], [])
        self.symmetries = SymmetryGroup(metadata.dim, *axes)
        # [candidates, 2] trajectory and frame, and the cumulative weight of each.
        self.candidates, self.cumulative_weights = self._weigh_frames()
        self._sizes: dict[int, int] = {}

    def draw_samples(
        self, rng: np.random.Generator, count: int, max_pushforward_steps: int = 0
    ) -> Iterator[Sample]:
        frames = self.locate_frames(rng.random(count))
        symmetry_indices = rng.integers(len(self.symmetries), size=count)
        step_counts = np.zeros(count, np.int64)
        if max_pushforward_steps:
            # A chain gives (steps + 1) / 2 predicted states on average, which sets how many start.
            fraction, mean_length = self.settings.unroll_share, (max_pushforward_steps + 1) / 2
            starts_chain = rng.random(count) * (1 - fraction) * mean_length < fraction
            step_counts = starts_chain * rng.integers(1, max_pushforward_steps + 1, count)
        return map(Sample._make, np.column_stack([frames, symmetry_indices, step_counts]).tolist())

    def locate_frames(self, quantiles: np.ndarray) -> np.ndarray:  # [count] -> [count, 2]
        """Map uniform numbers to trajectory and frame indices, by their weights."""
        weights = self.cumulative_weights
        rows = np.searchsorted(weights, quantiles * weights[-1], side="right")
        return self.candidates.take(rows, axis=0, mode="clip")

    def needs_patch(self, trajectory_index: int) -> bool:
        return self.scenarios[trajectory_index].node_count > self.settings.patch

    def estimate_size(self, trajectory_index: int) -> int:
        """Return a sample's expected edge count, or its node count if that is larger.

        It is the largest of the trajectory's first, middle and last frames, measured once.
        """
        if trajectory_index not in self._sizes:
            self._sizes[trajectory_index] = self._measure_size(trajectory_index)
        return self._sizes[trajectory_index]

    def load_batch(self, samples: Sequence[Sample], rng: np.random.Generator) -> TrainingBatch:
        """Load the data's states at `samples`, without noise."""
        dynamics, symmetry = self.dynamics, None
        scenarios = [self.scenarios[sample.trajectory_index] for sample in samples]
        frames, cores = [sample.frame for sample in samples], {}
        for row, sample in enumerate(samples):
            if self.needs_patch(sample.trajectory_index):
                scenarios[row], frames[row], cores[row] = self._load_patch(sample, rng)
        batch = ScenarioBatch(scenarios)
        state = batch.load_state(frames, dynamics.history)
        if cores:
            masks = [cores.get(row, np.ones(s.node_count, bool)) for row, s in enumerate(scenarios)]
            state = replace(state, core=torch.from_numpy(np.concatenate(masks)))
        targets = load_targets(batch, frames, state.position)
        if dynamics.device.type != "cpu":
            state, targets = state.to(dynamics.device), targets.to(dynamics.device)
        symmetry_indices = [sample.symmetry_index for sample in samples]
        if any(symmetry_indices):
            symmetry = BatchSymmetry(self.symmetries, symmetry_indices, scenarios, dynamics.device)
            state, targets = symmetry.transform_state(state), symmetry.transform_targets(targets)
        is_patch = [row in cores for row in range(len(samples))]
        return TrainingBatch(samples, state, targets, batch, frames, is_patch, symmetry)

    def _create_scenario(self, trajectory: Trajectory) -> Scenario:
        metadata, is_fixed = self.dynamics.metadata, None
        if metadata.partly_fixed_types:
            is_fixed = ~find_changing_nodes(trajectory.position)[0]
        return Scenario(metadata, trajectory, is_fixed=is_fixed)

    def _load_patch(
        self, sample: Sample, rng: np.random.Generator
    ) -> tuple[Scenario, int, np.ndarray]:
        """Return a patch's scenario, the sample's frame within it, and the patch's core."""
        dynamics, first = self.dynamics, max(0, sample.frame - self.dynamics.history)
        window = self.cache.entries[sample.trajectory_index].window(first, sample.frame + 2)
        window = replace(window.load_frames(), node_id=np.arange(window.nodes))
        patch, core = extract_patch(
            window, sample.frame - first, dynamics.metadata, dynamics.config, rng
        )
        is_fixed = self.scenarios[sample.trajectory_index].is_fixed
        is_fixed = None if is_fixed is None else is_fixed[patch.node_id]
        return Scenario(dynamics.metadata, patch, is_fixed=is_fixed), sample.frame - first, core

    def _measure_size(self, trajectory_index: int) -> int:
        dynamics, scenario = self.dynamics, self.scenarios[trajectory_index]
        if self.needs_patch(trajectory_index):
            return int(self.settings.patch * max(1.0, dynamics.metadata.mean_neighbor_count))
        if (mesh := scenario.mesh) is not None and len(dynamics.graph_spec.edge_inputs) == 1:
            return max(len(mesh.edges), scenario.node_count)
        frames = np.linspace(1, scenario.frame_count - 1, 3).astype(int).tolist()
        state = ScenarioBatch([scenario] * len(frames)).load_state(frames, 1).to(dynamics.device)
        context = dynamics.features.connect_nodes(state, dynamics.dtype)
        degrees = torch.stack([s.edges.row_offsets.diff() for s in context.edge_sets.values()])
        in_graph = torch.ones_like(state.free) if context.in_graph is None else context.in_graph
        return max(
            int(state.domain.sum_by_graph(rows).max()) for rows in (degrees.sum(0), in_graph)
        )

    def _weigh_frames(self) -> tuple[np.ndarray, np.ndarray]:
        """Weight each frame by its target's size, with a fixed fraction for the initial frames."""
        settings, candidates, magnitudes = self.settings, [], []
        for index, trajectory in enumerate(self.cache):
            if trajectory.frames < MIN_FRAME_COUNT:
                continue
            (first, magnitude), *later = map(self._measure_targets, trajectory.iterate_chunks())
            magnitude = np.concatenate([magnitude, *(values[1:] for _, values in later)])
            first = first if settings.starts else 1
            candidates += [(index, frame) for frame in range(first, len(magnitude))]
            magnitudes.append(magnitude[first:])
        frames, magnitude = np.array(candidates), np.concatenate(magnitudes)
        is_initial = frames[:, 1] < self.dynamics.feature_config.history
        typical = (magnitude if is_initial.all() else magnitude[~is_initial]).mean() or 1.0
        weights = 1 - settings.focus + settings.focus * magnitude / typical
        if is_initial.any() and not is_initial.all():
            weights[~is_initial] *= (1 - settings.starts) / (weights[~is_initial].sum() or 1.0)
            weights[is_initial] *= settings.starts / (weights[is_initial].sum() or 1.0)
        return frames, np.cumsum(weights)

    def _measure_targets(self, trajectory: Trajectory) -> tuple[int, np.ndarray]:  # [frames - 1]
        """Return the first frame that can start a sample, and each target's mean square."""
        metadata, frames = self.dynamics.metadata, range(trajectory.frames)
        magnitude = np.zeros(trajectory.frames - 1)
        if not metadata.predicts_motion:
            for name in metadata.get_fields("state"):
                change = np.diff(read_frames_clamped(trajectory.fields[name], frames), axis=0)
                std = to_numpy(self.dynamics.feature_config.field_changes[name].std)
                magnitude += np.square(change / std).mean((1, 2))
            return 0, magnitude
        position, alive = read_frames_clamped(trajectory.position, frames), trajectory.alive
        velocity = metadata.domain.get_box(trajectory).compute_displacements(position)
        acceleration = np.diff(velocity, axis=0)
        if metadata.gravity is None and self.dynamics.constants.centers_focus:
            # Otherwise the few runs with a weaker force than the rest would hardly be drawn.
            is_moving = velocity[1:].any(2, keepdims=True)
            acceleration -= is_moving * to_numpy(self.dynamics.feature_config.acceleration.mean)
        squares = np.square(acceleration)
        if alive is not None:
            squares *= (alive[:-2] & alive[1:-1] & alive[2:])[..., None]
        magnitude[1:] = squares.mean((1, 2))
        magnitude[0] = magnitude[1]
        # Frame 0 alone determines the motion only with a velocity field, or if it is at rest.
        is_at_rest = np.square(velocity[0]).sum() <= np.square(velocity[1] - velocity[0]).sum()
        finds_free_nodes = not metadata.partly_fixed_types or metadata.fixed_nodes is not None
        can_start = finds_free_nodes and bool(metadata.velocity_field or is_at_rest)
        return int(not can_start), magnitude
