"""Node features of particles and meshes alike, and those of particles alone."""

import numpy as np
import torch
from torch import Tensor

from simgnn.features.base import FeatureContext, concatenate_columns, define_feature
from simgnn.features.config import FeatureConfig
from simgnn.geometry import structural_encodings
from simgnn.geometry.mesh import Mesh
from simgnn.geometry.sph_moments import POWERS
from simgnn.kernels import sph_moments
from simgnn.kernels.normalization import compress_range
from simgnn.kernels.structural_encodings import compute_structural_encodings


@define_feature("velocity_history", lambda config: config.history * config.dim)
def compute_velocity_history(context: FeatureContext) -> Tensor:
    config, velocity = context.config, context.state.velocity
    if not config.is_relative:
        return torch.cat(config.velocity.normalize(velocity).unbind(), 1)
    # Successive velocities are nearly equal, so their differences carry the information.
    accelerations = compress_range(context.scaled_velocity.diff(dim=0))
    return torch.cat([*accelerations.unbind(), config.velocity.normalize(velocity[-1])], 1)


@define_feature("wall_proximity", lambda config: 2 * config.dim * config.has_walls)
def compute_wall_proximity(context: FeatureContext) -> Tensor:
    """Return 0 beyond the cutoff up to 2 at a wall, or the published clipped distance.

    The low sides come first.
    """
    config, domain, position = context.config, context.state.domain, context.position
    planes = (
        domain.wall_planes if config.is_relative else domain.mask_bounds(~domain.periodic[:, None])
    )
    low, high = domain.expand_to_nodes(planes).unbind(2)
    distance = torch.cat([position - low, high - position], 1) / config.metadata.radius
    if not config.is_relative:
        return distance.clamp(-1, 1)
    return 2 - 2 * (distance / config.constants.wall_cutoff).clamp(-1, 1)


def _get_absolute_position_width(config: FeatureConfig) -> int:
    harmonic_count = len(config.constants.position_harmonics)
    return 2 * harmonic_count * config.dim * config.metadata.uses_absolute_position


@define_feature("absolute_position", _get_absolute_position_width)
def compute_absolute_position(context: FeatureContext) -> Tensor:
    """Return Fourier features of the position in the box, for a force that depends on it."""
    domain, harmonics = context.state.domain, context.config.constants.position_harmonics
    low, high = domain.expand_to_nodes(domain.bounds).unbind(2)
    half_periods = (context.position - low) / (high - low) * (1 + domain.periodic)
    angles = torch.cat([torch.pi * harmonic * half_periods for harmonic in harmonics], 1)
    return torch.cat([angles.sin(), angles.cos()], 1)


@define_feature("fields", lambda config: config.field_width)
def compute_fields(context: FeatureContext) -> Tensor:
    return concatenate_columns(context.normalized_fields)


@define_feature("parameters", lambda config: sum(n.width for n in config.parameters.values()))
def compute_parameters(context: FeatureContext) -> Tensor:
    return concatenate_columns(context.normalized_parameters)


def _get_sph_moment_width(config: FeatureConfig) -> int:
    is_enabled = config.settings.model.surroundings and config.metadata.sph_moments is not None
    return (2 + 2 * config.dim) * len(POWERS) * is_enabled


@define_feature("sph_moments", _get_sph_moment_width)
def compute_sph_moments(context: FeatureContext) -> Tensor:
    """Return the whitened moments of `geometry.sph_moments`."""
    config, state, statistics = context.config, context.state, context.config.metadata.sph_moments
    assert statistics is not None
    position, velocity, domain = state.position, state.velocity[-1], state.domain
    mask = torch.ones_like(state.free) if context.in_graph is None else context.in_graph
    if state.alive is not None:
        active = state.alive.nonzero()[:, 0]
        position, velocity, mask = position[active], velocity[active], mask[active]
        domain = domain.select_nodes(active)
    moments = sph_moments.compute_sph_moments(
        position, velocity, statistics.cutoff, domain, mask, config.fused
    ).flatten(1)
    whitened = torch.addmm(config.sph_whitened_mean, moments, config.sph_whitening, beta=-1)
    columns = config.constants.sph_moment_scale * compress_range(whitened.to(context.dtype))
    return columns if state.alive is None else _scatter_rows(columns, active, len(state.alive))


def _get_structure_width(config: FeatureConfig) -> int:
    widths = structural_encodings.ENCODING_WIDTHS
    return sum(widths[name] for name in config.settings.model.structure)


@define_feature("structure", _get_structure_width, transformation="scalar")
def compute_structure(context: FeatureContext) -> Tensor:
    """Return the encodings that `model.structure` names."""
    names, domain = context.config.settings.model.structure, context.state.domain
    if context.config.is_mesh:
        return context.mesh.gather_rows(_encode_mesh_structure, names)
    edges, position = context.edge_sets["radius"].edges, context.position
    if context.in_graph is None:
        return compute_structural_encodings(names, edges, position, domain)
    rows = context.in_graph.nonzero()[:, 0]
    encodings = compute_structural_encodings(
        names, edges.select_nodes(context.in_graph), position[rows], domain.select_nodes(rows)
    )
    return _scatter_rows(encodings, rows, len(position))


@define_feature(
    "attention_position",
    lambda config: 2 * config.dim * (config.settings.model.long_range == "attention"),
)
def compute_attention_position(context: FeatureContext) -> Tensor:
    """Return Fourier features of the position relative to the centroid, for global attention."""
    domain, position = context.state.domain, context.position
    weights = torch.ones_like(position[:, :1])
    if context.in_graph is not None:
        weights = weights * context.in_graph[:, None]

    def average_over_graph(values: Tensor) -> Tensor:
        means = domain.sum_by_graph(values * weights) / domain.sum_by_graph(weights).clamp(min=1)
        return domain.expand_to_nodes(means)

    centered = position - average_over_graph(position)
    variance = average_over_graph(centered.square().mean(1, keepdim=True))
    size = (variance + context.config.metadata.spacing**2).sqrt()
    wavenumber = 2 * torch.pi / torch.where(domain.periodic, domain.period, 1)
    phase = position * domain.expand_to_nodes(wavenumber)
    angles = torch.where(domain.periodic, phase, centered / size)
    return torch.cat([angles.sin(), angles.cos()], 1)


def _encode_mesh_structure(mesh: Mesh, names: tuple[str, ...]) -> np.ndarray:
    return structural_encodings.compute_structural_encodings(names, mesh.edges, mesh.rest)


def _scatter_rows(values: Tensor, rows: Tensor, row_count: int) -> Tensor:
    return values.new_zeros(row_count, values.shape[1]).index_copy(0, rows, values)
