"""The score that selects the best weights: short rollouts on the validation split."""

from collections.abc import Sequence

import numpy as np

from simgnn.data.splits import SplitItem
from simgnn.evaluation import metrics
from simgnn.evaluation.predictors import HORIZON, load_ground_truth, predict_with_model
from simgnn.kernels.dispatch import to_numpy
from simgnn.metadata.schema import DatasetMetadata
from simgnn.simulator.compatibility import check_compatible
from simgnn.simulator.dynamics import Dynamics
from simgnn.simulator.scenario import DEFAULT_START_FRAME, Scenario

_MAX_CHUNK_COUNT = 32


class Validation:
    def __init__(self, metadata: DatasetMetadata, items: Sequence[SplitItem]) -> None:
        """Read `items` once, so that invalid data raises before training starts."""
        self.metadata, self.items = metadata, items
        # Each is (item index, first predicted frame, step count).
        self.chunks: list[tuple[int, int, int]] = []
        for index, item in enumerate(items):
            trajectory = item.read(history=DEFAULT_START_FRAME)
            check_compatible(metadata, trajectory)
            if trajectory.frames > 1:
                self.chunks += [(index, *chunk) for chunk in metrics.list_chunks(trajectory.frames)]

    def choose_chunk_count(self, training_step_count: float) -> int:
        """Return the number of chunks that cost about 1% of `training_step_count` steps."""
        chunk_count = int(0.03 * training_step_count / HORIZON)
        return max(1, min(chunk_count, _MAX_CHUNK_COUNT, len(self.chunks)))

    def compute_score(self, dynamics: Dynamics, chunk_count: int) -> float:
        """Return the MSE of `chunk_count` chunks: of positions, or normalized fields if none move.

        The score is infinite if a rollout diverges or there are no chunks.
        """
        order = np.random.default_rng(0).permutation(len(self.chunks))
        chunks = sorted(self.chunks[index] for index in order[:chunk_count])
        errors, scenarios = [], dict[int, Scenario]()
        for item_index, start, step_count in chunks:
            if item_index not in scenarios:  # only one trajectory is cached at a time
                trajectory = self.items[item_index].read(history=DEFAULT_START_FRAME)
                scenarios = {item_index: Scenario(self.metadata, trajectory)}
            scenario = scenarios[item_index]
            predicted = next(predict_with_model(dynamics, scenario, [(start, step_count)]))
            reference = load_ground_truth(scenario, start, step_count)
            error = metrics.compute_position_errors(scenario, predicted, reference).mean()
            if not self.metadata.predicts_motion:
                for name in self.metadata.get_fields("state") or reference.fields:
                    residual = predicted.fields[name] - reference.fields[name]
                    std = to_numpy(dynamics.feature_config.fields[name].std)
                    error += np.square(residual / std).mean()
            errors.append(np.inf if predicted.diverged else error)
        return float(np.mean(errors)) if errors else np.inf
