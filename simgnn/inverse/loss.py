"""Losses against observations. Lengths are in node spacings, and fields in standard deviations."""

import numpy as np
import torch
from torch import Tensor

from simgnn.features.config import FeatureConfig
from simgnn.features.state import State
from simgnn.simulator.scenario import ScenarioBatch

_BASIS_COUNT = 32  # random orthonormal bases, each of which gives `dim` projection directions


def compute_node_loss(
    config: FeatureConfig, state: State, observations: ScenarioBatch, frame: int
) -> Tensor:
    """Sum the free nodes' mean squared errors in position and in each predicted field."""
    observed, device = observations.load_frame([frame]), state.position.device
    active_mask = observations.load_alive([frame]).to(device)
    active_mask = active_mask if state.alive is None else active_mask & state.alive
    offset = state.domain.compute_offset(state.position, observed.position.to(device))
    terms = [(offset / config.metadata.spacing, state.free)]
    for name in [name for name in config.predicted_fields if name in observed.fields]:
        residual = state.fields[name] - observed.fields[name].to(device)
        terms.append((residual / config.fields[name].std, state.free_fields[name]))
    residuals = (residual[free_mask & active_mask] for residual, free_mask in terms)
    return torch.stack([values.square().sum() / max(1, len(values)) for values in residuals]).sum()


def compute_shape_loss(
    config: FeatureConfig,
    state: State,
    target_points: Tensor,  # [points, dim]
) -> Tensor:
    """Return the squared sliced Wasserstein distance from the free nodes to `target_points`.

    It compares distributions, so it does not depend on the order or the number of particles.
    """
    points = state.position[state.moving]
    if not len(points):
        return points.sum() + torch.inf
    dim, quantile_count = points.shape[1], max(len(points), len(target_points))
    bases = np.linalg.qr(np.random.default_rng(0).normal(size=(_BASIS_COUNT, dim, dim)))[0]
    directions = config.to_tensor(bases.reshape(-1, dim))
    quantile_indices = torch.arange(quantile_count, device=points.device)
    quantiles, target_quantiles = (
        (directions @ cloud.T).sort(1)[0][:, quantile_indices * len(cloud) // quantile_count]
        for cloud in (points, target_points.to(points.device))
    )
    return (quantiles - target_quantiles).square().mean() * dim / config.metadata.spacing**2
