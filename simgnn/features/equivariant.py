"""Scalar and vector features for the equivariant processor.

None depends on an axis. Gravity and the walls' normals are inputs like any other vector, and so is
each field or parameter with as many channels as there are axes.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from simgnn.features.base import (
    EDGE_SETS,
    NODES,
    EdgeGeometry,
    Feature,
    FeatureContext,
    Transformation,
    define_feature,
)
from simgnn.features.config import FeatureConfig
from simgnn.features.node_features import compute_wall_proximity
from simgnn.geometry.mesh import Mesh


def _define_equivariant_feature(
    name: str,
    transformation: Transformation,
    get_width: Callable[[FeatureConfig], int],
    targets: tuple[str, ...] = (NODES,),
) -> Callable[[Callable[..., Tensor]], Feature]:
    return define_feature(
        name, lambda config: get_width(config) * config.is_equivariant, targets, transformation
    )


def _count_channels(config: FeatureConfig, is_vector: bool, with_parameters: bool) -> int:
    widths = [field.channels for field in config.input_fields.values()]
    widths += [normalizer.width for normalizer in config.parameters.values() if with_parameters]
    return sum(width for width in widths if (width == config.dim) == is_vector)


@_define_equivariant_feature(
    "node_scalars",
    "scalar",
    lambda config: _count_channels(config, False, True) + config.has_walls + config.is_mesh,
)
def compute_node_scalars(context: FeatureContext) -> Tensor:
    """Return scalar fields and parameters, the total wall proximity and the boundary flag."""
    values = [*context.normalized_fields, *context.normalized_parameters]
    columns = [value for value in values if value.shape[1] != context.config.dim]
    if context.config.has_walls:
        low, high = context.compute_once(_compute_side_proximity)
        columns.append((low + high).sum(1, keepdim=True))
    if context.config.is_mesh:
        columns.append(context.mesh.gather_rows(_get_boundary_flag))
    return torch.cat(columns, 1)


def _get_node_vector_width(config: FeatureConfig) -> int:
    vector_count = 1 + 2 * config.has_walls + config.history
    return _count_channels(config, True, True) + vector_count * config.dim


@_define_equivariant_feature("node_vectors", "vector", _get_node_vector_width)
def compute_node_vectors(context: FeatureContext) -> Tensor:
    """Return vector fields and parameters, gravity, sums of wall normals, and the motion."""
    config, values = context.config, [*context.normalized_fields, *context.normalized_parameters]
    columns = [value for value in values if value.shape[1] == config.dim]
    columns.append(context.compute_once(_compute_gravity))
    if config.has_walls:
        low, high = context.compute_once(_compute_side_proximity)
        columns += [2 * (low - high), 2 * (low**4 - high**4)]
    if config.history:
        columns += _compress_norm(context.scaled_velocity.diff(dim=0)).unbind()
        columns.append(config.velocity.normalize(context.state.velocity[-1]))
    return torch.cat(columns, 1)


@_define_equivariant_feature(
    "edge_scalars", "scalar", lambda config: 1 + _count_channels(config, False, False), EDGE_SETS
)
def compute_edge_scalars(context: FeatureContext, edge_set: EdgeGeometry) -> Tensor:
    """Return the edge's length and the differences of scalar fields."""
    length = context.compute_once(_compute_offsets, edge_set).norm(dim=1, keepdim=True)
    return torch.cat([length, *_compute_field_differences(context, edge_set, False)], 1)


@_define_equivariant_feature("edge_stretch", "scalar", lambda config: 2, ("mesh",))
def compute_edge_stretch(context: FeatureContext, edge_set: EdgeGeometry) -> Tensor:
    """Return the log of the rest length, and the strain."""
    length = context.compute_once(_compute_offsets, edge_set).norm(dim=1, keepdim=True)
    rest_length = context.mesh.rest_lengths[:, None] / edge_set.length_scale
    return torch.cat([rest_length.log(), length / rest_length - 1], 1)


@_define_equivariant_feature(
    "edge_vectors",
    "vector",
    lambda config: (2 + config.edge_history) * config.dim + _count_channels(config, True, False),
    EDGE_SETS,
)
def compute_edge_vectors(context: FeatureContext, edge_set: EdgeGeometry) -> Tensor:
    """Return the offset, gravity, and the differences of vector fields and of velocities."""
    columns = [
        context.compute_once(_compute_offsets, edge_set),
        context.compute_once(_compute_gravity).index_select(0, edge_set.edges.receivers),
        *_compute_field_differences(context, edge_set, True),
        *(_compute_difference(velocity, edge_set) for velocity in context.edge_velocities),
    ]
    return torch.cat(columns, 1)


def _compress_norm(vectors: Tensor) -> Tensor:  # [..., dim]
    """Do to a vector's length about what `compress_range` does to a number."""
    return vectors * (1 + vectors.square().sum(-1, keepdim=True) / 2) ** -0.25


def _compute_difference(values: Tensor, edge_set: EdgeGeometry) -> Tensor:
    return _compress_norm(values[edge_set.edges.senders] - values[edge_set.edges.receivers])


def _compute_field_differences(
    context: FeatureContext, edge_set: EdgeGeometry, is_vector: bool
) -> list[Tensor]:
    scale = context.config.constants.field_difference_scale
    return [
        _compute_difference(scale * values, edge_set)
        for values in context.normalized_fields
        if (values.shape[1] == context.config.dim) == is_vector
    ]


def _compute_offsets(context: FeatureContext, edge_set: EdgeGeometry) -> Tensor:  # [edges, dim]
    position, senders, receivers = (
        edge_set.position,
        edge_set.edges.senders,
        edge_set.edges.receivers,
    )
    offset = context.state.domain.compute_offset(position[senders], position[receivers], receivers)
    return offset / edge_set.length_scale


def _compute_gravity(context: FeatureContext) -> Tensor:  # [nodes, dim] over the training data's
    if context.state.gravity is None:
        return torch.zeros_like(context.position)
    magnitude = math.hypot(*context.config.metadata.gravity or ()) or 1
    return context.expand_to_nodes(context.state.gravity / magnitude)


def _compute_side_proximity(context: FeatureContext) -> tuple[Tensor, ...]:  # low, high
    return (compute_wall_proximity.compute(context) / 2).chunk(2, 1)


def _get_boundary_flag(mesh: Mesh) -> np.ndarray:  # [nodes, 1]
    return mesh.boundary[0][:, None].astype(np.float64)
