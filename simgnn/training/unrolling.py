"""LagrangeBench's pushforward: a few steps without gradients before the step that is trained."""

from dataclasses import replace

import numpy as np
import torch

from simgnn.features.builder import GraphInput
from simgnn.geometry.neighbors import TooManyEdgesError
from simgnn.training.noise import add_noise, shift_grids
from simgnn.training.sampler import Sampler, TrainingBatch

# For 0 to 3 unrolled steps: the training step after which each is drawn, and its weight.
_ENABLING_STEPS = np.array([-1, 20_000, 300_000, 400_000])
_WEIGHTS = np.array([18, 2, 1, 1])


def draw_unroll_count(training_step: int, rng: np.random.Generator) -> int:
    weights = _WEIGHTS[training_step > _ENABLING_STEPS]
    return int(rng.choice(len(weights), p=weights / weights.sum()))


@torch.no_grad()
def unroll_to_batch(
    sampler: Sampler, batch: TrainingBatch, step_count: int, rng: np.random.Generator
) -> tuple[TrainingBatch, GraphInput] | None:
    """Predict the frames of `batch` from up to `step_count` frames earlier.

    Return the batch without noise, whose target is therefore the true acceleration, and the graph
    of the predicted state. Return None if no step can be taken, or if the steps diverge.
    """
    dynamics, config = sampler.dynamics, sampler.dynamics.feature_config
    step_count = min(step_count, min(sample.frame for sample in batch.samples) - dynamics.history)
    if step_count < 1 or any(batch.is_patch):  # a patch's halo has no valid prediction
        return None
    samples = [sample._replace(frame=sample.frame - step_count) for sample in batch.samples]
    start = sampler.load_batch(samples, rng)
    state = shift_grids(start.state, config, rng)
    # As published, the noise enters the first prediction, which then advances the noise-free state.
    graph_input = dynamics.build_graph(add_noise(state, config, rng))
    for step in range(step_count):
        forcing = replace(start, frames=[frame + step for frame in start.frames]).load_forcing()
        state = dynamics.integrate_prediction(state, dynamics.predict_frame(graph_input), forcing)
        if not state.velocity.abs().max() <= dynamics.max_speed:
            return None
        try:
            graph_input = dynamics.build_graph(state, dynamics.max_degree)
        except TooManyEdgesError:
            return None
    return sampler.load_batch(batch.samples, rng), graph_input
