"""The training loss."""

import torch
from torch import Tensor

from simgnn.distributed import get_process_group
from simgnn.features.builder import GraphInput
from simgnn.features.config import FeatureConfig
from simgnn.features.state import Prediction, State
from simgnn.training.sampler import TrainingBatch
from simgnn.training.targets import Targets

_Term = tuple[str, str]  # the kind of quantity, and its name
_MOTION = ("motion", "")


def compute_target_acceleration(state: State, targets: Targets, correction: float) -> Tensor:
    """Return the acceleration, [nodes, dim], that restores the true velocity.

    It also removes the fraction `correction` of the position's error.
    """
    velocity = state.domain.compute_offset(targets.next_position, targets.position)
    if correction:
        error = state.domain.compute_offset(targets.position, state.position)
        velocity = torch.add(velocity, error, alpha=correction)
    return velocity - state.velocity[-1]


class BatchLoss:
    """Squared normalized errors, summed over channels and averaged over the predicted rows.

    The average is over all processes, so their losses and gradients add up to a single process's.
    Construct this before the forward pass, during which the processes then sum their row counts.
    """

    def __init__(
        self, config: FeatureConfig, batch: TrainingBatch, graph_input: GraphInput
    ) -> None:
        self.config, self.batch = config, batch
        self.masks = self._select_rows(graph_input)
        row_counts = torch.stack([mask.sum() for mask in self.masks.values()])
        self._get_row_counts = get_process_group().all_reduce_async(row_counts)

    def compute_loss(self, prediction: Prediction) -> Tensor:
        metadata, settings = self.config.metadata, self.config.settings.train
        # What drives the rollout has weight 1: the motion, or else the state fields.
        primary_terms = [("field", name) for name in metadata.get_fields("state")]
        primary_terms = [_MOTION] if metadata.predicts_motion else primary_terms
        residuals, losses = self._compute_residuals(prediction), []
        row_counts = self._get_row_counts().clamp(min=1).unbind()
        for (term, mask), row_count in zip(self.masks.items(), row_counts, strict=True):
            squares, weights = residuals[term].square().sum(1), mask.double() / row_count
            if term not in primary_terms:
                weights *= settings.total_weight if term[0] == "total" else settings.field_weight
            elif self.batch.predicted_count:
                weights *= self._compute_pushforward_weights(squares.detach(), mask)
            losses.append(squares @ weights)
        return sum(losses[1:], losses[0])

    def _select_rows(self, graph_input: GraphInput) -> dict[_Term, Tensor]:
        """Mark the rows of each quantity that are learned from."""
        metadata, state = self.config.metadata, self.batch.state
        has_target = self.batch.targets.get_mask(state)
        masks = {_MOTION: state.free & has_target} if metadata.predicts_motion else {}
        masks |= {("field", name): mask & has_target for name, mask in state.free_fields.items()}
        if metadata.totals:  # which a patch does not determine
            is_complete = ~torch.tensor(self.batch.is_patch).to(state.free.device)
            masks |= {("total", name): is_complete for name in metadata.totals}
        if metadata.pairs:
            edge_mask = has_target[graph_input.get_endpoints()].all(1)
            masks |= {("pairs", name): edge_mask for name in metadata.pairs}
        return masks

    def _compute_residuals(self, prediction: Prediction) -> dict[_Term, Tensor]:
        config, state, targets = self.config, self.batch.state, self.batch.targets
        residuals = {}
        if config.metadata.predicts_motion:
            target = compute_target_acceleration(state, targets, config.settings.noise.pull)
            residuals[_MOTION] = (prediction.acceleration - target) / config.acceleration.std
        for name, field in config.predicted_fields.items():
            std = (config.field_changes if field.role == "state" else config.fields)[name].std
            residuals["field", name] = (prediction.fields[name] - targets.fields[name]) / std
        if (outputs := prediction.auxiliary_outputs) is None:
            return residuals
        for name, normalizer in config.totals.items():
            residuals["total", name] = (
                outputs.totals[name] - targets.totals[name]
            ) / normalizer.std
        for name, normalizer in config.pairs.items():
            assert outputs.endpoints is not None
            target = targets.pairs[name].get_values(outputs.endpoints)
            residuals["pairs", name] = (outputs.pairs[name] - target) / normalizer.std
        return residuals

    def _compute_pushforward_weights(self, squares: Tensor, mask: Tensor) -> Tensor:  # each [nodes]
        """Down-weight predicted states with a large error, which is mostly chaotic divergence."""
        domain = self.batch.state.domain
        weights = domain.mean_by_graph(squares, mask).clamp(min=1).rsqrt()
        weights[self.batch.predicted_count :] = 1
        return domain.expand_to_nodes(weights)
