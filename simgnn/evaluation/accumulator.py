"""Metrics accumulated over a rollout chunk by chunk, without keeping its frames in memory."""

from collections.abc import Iterator

import numpy as np

from simgnn.data.statistics import RunningMoments
from simgnn.evaluation import metrics
from simgnn.evaluation.cases import ScoredCase
from simgnn.evaluation.predictors import RolloutChunk

_DENSITY_FRAME_COUNT = 12
_MAX_SAMPLED_VALUES = 200_000  # per field, stored to estimate its frequency


class RelativeErrors:
    """The error norm of each field, total and pair output, over two scales of its ground truth."""

    def __init__(self, case: ScoredCase) -> None:
        self.case = case
        # By kind and name: the summed squared error, and the moments of the ground truth.
        self.sums: dict[tuple[str, str], tuple[float, RunningMoments]] = {}

    def add_chunk(self, predicted: RolloutChunk, reference: RolloutChunk) -> None:
        is_active = metrics.intersect_active_masks(predicted, reference)
        for name, node_mask in self.case.field_masks.items():
            mask = is_active & node_mask
            values = reference.fields[name][mask]
            residual = predicted.fields[name][: len(mask)][mask] - values
            self._add_values("fields", name, np.square(residual).sum(), values)
        for name, steps in reference.auxiliary.items():
            kind = "totals" if name in self.case.scenario.metadata.totals else "pairs"
            error = metrics.sum_pair_errors(predicted.auxiliary.get(name, []), steps)
            self._add_values(kind, name, error, np.concatenate([pairs.values for pairs in steps]))

    def iterate_metrics(self) -> Iterator[tuple[str, str, str, float]]:
        """Yield the kind, the name, the metric and its value, unless its scale is 0."""
        for (kind, name), (error, moments) in self.sums.items():
            # A constant channel's deviations are only the rounding error of its mean.
            variation = moments.squared_deviations[moments.low < moments.high].sum()
            magnitude = variation + moments.count * np.square(moments.mean).sum()
            for metric, scale in (("variation_error", variation), ("relative_error", magnitude)):
                if 0 < scale < np.inf:
                    yield kind, name, metric, float(error / scale) ** 0.5

    def _add_values(self, kind: str, name: str, error: float, values: np.ndarray) -> None:
        total, moments = self.sums.get((kind, name), (0.0, RunningMoments(values.shape[1])))
        moments.add_values(values)
        self.sums[kind, name] = total + error, moments


class RolloutAccumulator:
    def __init__(self, case: ScoredCase, step_count: int, scored_count: int) -> None:
        """Accumulate `step_count` frames; the first `scored_count` have a ground truth."""
        self.scenario, self.free_mask = scenario, free_mask = case.scenario, case.free_mask
        self.field_masks = case.field_masks
        self.scored_count, self.added_count = scored_count, 0
        self.density_steps = np.linspace(0, step_count - 1, _DENSITY_FRAME_COUNT).astype(int)
        self.energy = np.empty(0)  # [steps]
        self.momentum = np.empty((0, scenario.metadata.dim))  # [steps, dim]
        self.max_strain, self.max_neighbor_count = -np.inf, 1.0
        self.penetrated = np.zeros(free_mask.sum(), bool)
        # One [steps, sampled nodes, channels] array per chunk.
        self.field_samples: dict[str, list[np.ndarray]] = {}
        # Positions of the free particles at the last scored step.
        self.final_position = np.empty((0, scenario.metadata.dim))
        self.previous_position: np.ndarray | None = None

    def add_chunk(self, chunk: RolloutChunk) -> None:
        scenario, start = self.scenario, self.added_count
        self.added_count += len(chunk.position)
        sampled_masks = self.field_masks if scenario.mesh and start < self.scored_count else {}
        for name, node_mask in sampled_masks.items():
            values, node_indices = chunk.fields[name], np.flatnonzero(node_mask)
            value_count = len(node_indices) * self.scored_count * values.shape[2]
            sampled_nodes = node_indices[:: 1 + value_count // _MAX_SAMPLED_VALUES]
            self.field_samples.setdefault(name, []).append(
                values[: self.scored_count - start, sampled_nodes]
            )
        if not self.free_mask.any():
            return
        position = chunk.position
        if self.previous_position is not None:
            position = np.concatenate([self.previous_position, position])
        self.previous_position = position[-1:].copy()
        self.energy = np.append(self.energy, metrics.compute_kinetic_energy(scenario, position))
        self.momentum = np.concatenate(
            [self.momentum, metrics.compute_momentum(scenario, position)]
        )
        self.penetrated |= metrics.find_penetrations(scenario, position, self.free_mask)
        if scenario.mesh is not None:
            self.max_strain = max(
                self.max_strain, metrics.compute_max_strain(scenario, scenario.mesh, chunk.position)
            )
            return
        for step in set(self.density_steps.tolist()) & set(range(start, self.added_count)):
            points = chunk.get_active_positions(step - start, self.free_mask)
            self.max_neighbor_count = max(
                self.max_neighbor_count, metrics.compute_mean_neighbor_count(scenario, points)
            )
        if start < self.scored_count <= self.added_count:
            self.final_position = chunk.get_active_positions(
                self.scored_count - 1 - start, self.free_mask
            )
