"""Perturbing a batch of states as a rollout's errors would, and measuring such errors."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from simgnn.features.config import FeatureConfig
from simgnn.features.state import State
from simgnn.training.targets import Targets

_MIN_DENSITY_FACTOR = 0.03
_NORMAL_TYPE = 0  # MeshGraphNets' NodeType.NORMAL


def add_noise(state: State, config: FeatureConfig, rng: np.random.Generator) -> State:
    """Perturb the predicted values of `state`.

    The free nodes' velocities get a random walk, and their positions get its sum.
    """
    settings, domain = config.settings.noise, state.domain
    position, velocity, fields = state.position, state.velocity, dict(state.fields)
    if config.metadata.predicts_motion:
        mask = _select_noisy_nodes(state, config, state.free, config.metadata.prescribed_types)
        scale = mask.double() * (config.velocity_noise / len(velocity) ** 0.5)
        if settings.varied:
            scale = scale * domain.expand_to_nodes(
                config.to_tensor(rng.random((domain.graph_count, 1)))
            )
        walk = _draw_normal(velocity, rng).cumsum(0) * scale
        position, velocity = position + walk.sum(0), velocity + walk
        is_displaced = rng.random(domain.graph_count) < settings.displaced
        if is_displaced.any():
            displacement = _draw_displacement(state, config, is_displaced, rng)
            position = torch.addcmul(position, displacement, mask)
    for name, field in config.metadata.get_fields("state").items():
        std = settings.fields * config.field_changes[name].std
        mask = _select_noisy_nodes(state, config, state.free_fields[name], field.prescribed_types)
        noise = _draw_normal(fields[name], rng).double() * mask
        fields[name] = fields[name] + noise * (
            std if settings.field_std is None else settings.field_std
        )
    return replace(state, position=position, velocity=velocity, fields=fields)


def shift_grids(state: State, config: FeatureConfig, rng: np.random.Generator) -> State:
    """Move the grids at random, so that the model cannot learn to rely on where they lie."""
    model = config.settings.model
    extent = model.grid_cell * config.metadata.radius * 2**model.grid_levels
    shift = config.to_tensor(extent * rng.random(state.grid_origin.shape))
    return replace(state, grid_origin=state.grid_origin + shift)


def compute_error_length(config: FeatureConfig) -> float:
    """Return the unit of position errors: the spacing, or less where the data is finer than that.

    Where frames are close together, correcting a fraction of a whole spacing in each would swamp
    the real accelerations. Where the density is nearly uniform, its small variation is the
    pressure, and larger errors would teach the model to ignore it.
    """
    metadata, constants = config.metadata, config.constants
    length = min(metadata.spacing, constants.max_error_accelerations * config.acceleration_scale)
    if config.is_mesh:
        return length * constants.mesh_error_scale
    if metadata.sph_moments is None:
        return length
    factor = metadata.sph_moments.density_variation / constants.free_surface_density_variation
    return length * min(max(factor, _MIN_DENSITY_FACTOR), 1.0)


def measure_drift(state: State, targets: Targets, config: FeatureConfig) -> Tensor:  # [graphs]
    """Return the RMS error of `state`, a predicted next frame, in units of the noise model.

    It is that of the positions or, where no node is free, of the worst state field.
    """
    domain = state.domain
    if config.metadata.predicts_motion:
        squares = domain.compute_offset(state.position, targets.next_position).square().sum(1)
        means = domain.mean_by_graph(squares, state.free & targets.get_mask(state))
        return means.sqrt() / compute_error_length(config)
    drifts, all_nodes = [], torch.ones_like(state.free)
    for name in config.metadata.get_fields("state"):
        errors = (state.fields[name] - targets.fields[name]) / config.field_changes[name].std
        drifts.append(domain.mean_by_graph(errors.square().mean(1), all_nodes).sqrt())
    if not drifts:
        return state.position.new_full((domain.graph_count,), torch.inf)
    return torch.stack(drifts).amax(0) / config.constants.field_error_changes


def _select_noisy_nodes(
    state: State,
    config: FeatureConfig,
    is_predicted: Tensor,  # [nodes] bool
    prescribed_types: list[int],
) -> Tensor:  # [nodes, 1] bool
    # Data that numbers its types otherwise would get no noise at all from `normal_only`.
    predicted_types = set(config.metadata.node_types) - set(prescribed_types)
    if config.settings.noise.normal_only and _NORMAL_TYPE in predicted_types:
        is_predicted = is_predicted & (state.node_type == _NORMAL_TYPE)
    return is_predicted[:, None]


def _draw_normal(like: Tensor, rng: np.random.Generator) -> Tensor:
    """Draw on the host, so that every device trains on the same noise."""
    return torch.from_numpy(rng.standard_normal(like.shape, np.float32)).to(like.device)


def _draw_displacement(
    state: State,
    config: FeatureConfig,
    is_displaced: np.ndarray,  # [graphs] bool
    rng: np.random.Generator,
) -> Tensor:  # [nodes, dim]
    """Draw jitter and a compression wave, which leave the velocities as they are.

    Only the particles' arrangement shows them, so correcting them teaches a model to keep its
    spacing and its volume.
    """
    settings, spacing, domain = config.settings.noise, config.metadata.spacing, state.domain
    shape, position = (domain.graph_count, 1), state.position
    length = compute_error_length(config) * is_displaced[:, None]
    jitter_std = config.to_tensor(length * settings.jitter * rng.random(shape))
    jitter = domain.expand_to_nodes(jitter_std) * _draw_normal(position, rng)
    if config.is_mesh:  # its edges preserve its volume
        return jitter
    direction = rng.standard_normal((domain.graph_count, config.dim))
    wavelength = spacing * rng.uniform(*config.constants.noise_wavelengths, shape)
    frequency = config.to_tensor(
        direction / np.linalg.norm(direction, axis=1)[:, None] / wavelength
    )
    if domain.is_periodic:  # a whole number of waves must fit
        periodic_frequency = (frequency * domain.period).round() / domain.period
        frequency = torch.where(domain.periodic, periodic_frequency, frequency)
    strain = config.to_tensor(length / spacing * settings.wave * rng.random(shape))
    squared_frequency = frequency.square().sum(1, keepdim=True).clamp(min=1e-300)
    amplitude = strain * frequency / (2 * torch.pi * squared_frequency)
    origin = position.index_select(0, domain.node_offsets[:-1])
    frequency, amplitude, origin, phase = map(
        domain.expand_to_nodes, (frequency, amplitude, origin, config.to_tensor(rng.random(shape)))
    )
    phase = phase + ((position - origin) * frequency).sum(1, keepdim=True)
    return torch.addcmul(jitter, amplitude, (2 * torch.pi * phase).sin())
