"""Node and edge features of a mesh. Lengths are in spacings.

These are only made dimensionless. The network standardizes them, from training samples.
"""

import numpy as np
import torch
from torch import Tensor

from simgnn.features.base import EdgeGeometry, FeatureContext, define_feature
from simgnn.features.config import FeatureConfig
from simgnn.features.edge_features import compute_pair_differences
from simgnn.geometry.mesh import Mesh
from simgnn.kernels.elasticity import compute_elastic_terms
from simgnn.kernels.stencil import apply_stencil

_MESH = ("mesh",)
_NUMPY_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}


def _has_mesh_geometry(config: FeatureConfig) -> bool:
    return config.is_mesh and config.is_relative


def _has_deformation(config: FeatureConfig) -> bool:
    return config.is_deforming and config.is_relative


@define_feature("rest_nodes", lambda config: (config.rest_dim + 2) * _has_mesh_geometry(config))
def compute_rest_nodes(context: FeatureContext) -> Tensor:
    """Return the boundary flag, the outward normal and the log of the local edge length."""
    spacing, dtype = context.config.metadata.spacing, _NUMPY_DTYPES[context.dtype]
    return context.mesh.gather_rows(_compute_rest_node_columns, spacing, dtype)


def _get_deformation_width(config: FeatureConfig) -> int:
    return config.dim * (config.rest_dim + config.dim + 3) * _has_deformation(config)


@define_feature("deformation", _get_deformation_width)
def compute_deformation(context: FeatureContext) -> Tensor:
    """Return the net edge strain, the deformation gradient, and the velocity along the mesh."""
    config, state, edges = context.config, context.state, context.mesh.edges
    strain_vector = context.compute_once(_compute_edge_strain)[2]
    net_strain = strain_vector.new_zeros(config.dim, edges.node_count)
    net_strain = net_strain.index_add(1, edges.receivers, strain_vector.T).T
    derivatives = apply_stencil(
        state.position, _get_stencil(context), edges, state.domain, True, config.fused
    )
    derivatives = (derivatives / config.metadata.spacing).to(context.dtype)
    # For a sheet this is the projection onto it, which determines its drag.
    stretch = derivatives[:, :-1].mT @ derivatives[:, :-1]
    velocity = (state.velocity[-1] / config.velocity.std).to(context.dtype)
    tangential_velocity = (stretch * velocity[:, None]).sum(2)
    columns = [net_strain, derivatives.flatten(1), stretch.flatten(1), tangential_velocity]
    return torch.cat(columns, 1)


def _get_elasticity_width(config: FeatureConfig) -> int:
    return (2 * config.dim + 2) * (_has_deformation(config) and config.settings.model.elasticity)


@define_feature("elasticity", _get_elasticity_width)
def compute_elasticity(context: FeatureContext) -> Tensor:
    config, state = context.config, context.state
    terms = compute_elastic_terms(state.position, context.mesh.elements, state.domain, config.fused)
    return torch.cat([terms[:, :-2] * config.metadata.spacing, terms[:, -2:]], 1)


@define_feature(
    "derivatives", lambda config: (config.rest_dim + 1) * config.difference_width * config.is_mesh
)
def compute_derivatives(context: FeatureContext) -> Tensor:
    """Return the gradient and the Laplacian of `context.differenced_values`."""
    return context.compute_once(_differentiate_values).flatten(1)


def _get_advection_field(config: FeatureConfig) -> str | None:
    mesh = config.metadata.mesh  # gradients are in rest coordinates, which must be the flow's
    return mesh.advection_field if mesh is not None and config.rest_dim == config.dim else None


@define_feature(
    "advection", lambda config: config.difference_width * (_get_advection_field(config) is not None)
)
def compute_advection(context: FeatureContext) -> Tensor:
    """Return the derivative of each field along the flow."""
    name = _get_advection_field(context.config)
    assert name is not None
    flow = context.state.fields[name] / context.config.fields[name].std.mean()
    return (flow[:, :, None] * context.compute_once(_differentiate_values)[:, :-1]).sum(1)


@define_feature(
    "rest_edges", lambda config: config.rest_dim * (1 + config.is_relative) + 1, targets=_MESH
)
def compute_rest_edges(context: FeatureContext, edge_set: EdgeGeometry) -> Tensor:
    """Return the edge's direction, log length and gradient weights, or the published offset."""
    compute_columns = (
        _compute_rest_edge_columns if context.config.is_relative else _compute_rest_offset_columns
    )
    return context.mesh.gather_rows(
        compute_columns, edge_set.length_scale, _NUMPY_DTYPES[context.dtype]
    )


@define_feature(
    "mesh_differences",
    lambda config: (config.dim + 1) * config.is_deforming + config.difference_width,
    targets=_MESH,
)
def compute_mesh_differences(context: FeatureContext, edge_set: EdgeGeometry) -> Tensor:
    """Return the pair differences, without the offset if the mesh is static."""
    columns = context.compute_once(compute_pair_differences.compute, edge_set)
    return columns if context.config.is_deforming else columns[:, context.config.dim + 1 :]


@define_feature(
    "edge_strain", lambda config: (config.dim + 2) * _has_deformation(config), targets=_MESH
)
def compute_edge_strain(context: FeatureContext, edge_set: EdgeGeometry) -> Tensor:
    """Return the strain, which is a small difference of lengths, its rate, and it as a vector."""
    return torch.cat(context.compute_once(_compute_edge_strain), 1)


def _compute_edge_strain(context: FeatureContext) -> tuple[Tensor, Tensor, Tensor]:
    config, dim, edge_set = context.config, context.config.dim, context.edge_sets["mesh"]
    columns = context.compute_once(compute_pair_differences.compute, edge_set)
    offset, length = columns[:, :dim], columns[:, dim : dim + 1]
    rest_length = context.mesh.gather_rows(
        _scale_lengths, edge_set.length_scale, _NUMPY_DTYPES[context.dtype]
    )
    strain, direction = length / rest_length - 1, offset / (length + 1e-9)
    relative_velocity = columns.narrow(1, 1 + dim * config.edge_history, dim)  # the latest
    rate = torch.einsum("ea,ea->e", direction, relative_velocity)[:, None]
    return strain, rate, strain * direction


def _differentiate_values(context: FeatureContext) -> Tensor:  # [nodes, rest dim + 1, channels]
    return apply_stencil(
        context.differenced_values, _get_stencil(context), context.mesh.edges,
        context.state.domain, False, context.config.fused,
    )  # fmt: skip


def _get_stencil(context: FeatureContext) -> Tensor:  # [edges, rest dim + 1] float64
    return context.mesh.gather_rows(_scale_stencil, context.config.metadata.spacing)


def _scale_lengths(mesh: Mesh, spacing: float, dtype: type = np.float64) -> np.ndarray:
    return (mesh.lengths[:, None] / spacing).astype(dtype)  # [edges, 1]


def _compute_log_size(mesh: Mesh, spacing: float) -> np.ndarray:  # [nodes, 1]
    """Return the mean log length of each node's edges, which vary widely on a graded mesh."""
    sums = mesh.sum_by_receiver(np.log(_scale_lengths(mesh, spacing)))
    return sums / np.maximum(mesh.degrees, 1)[:, None]


def _scale_stencil(mesh: Mesh, spacing: float) -> np.ndarray:
    stencil = mesh.stencil * spacing
    stencil[:, -1] *= spacing * np.exp(_compute_log_size(mesh, spacing)[mesh.edges.receivers, 0])
    return stencil


def _compute_rest_node_columns(mesh: Mesh, spacing: float, dtype: type) -> np.ndarray:
    return np.column_stack([*mesh.boundary, _compute_log_size(mesh, spacing)]).astype(dtype)


def _compute_rest_edge_columns(mesh: Mesh, spacing: float, dtype: type) -> np.ndarray:
    lengths = _scale_lengths(mesh, spacing)
    columns = [mesh.offsets / spacing / lengths, np.log(lengths), mesh.stencil[:, :-1] * spacing]
    return np.hstack(columns).astype(dtype)


def _compute_rest_offset_columns(mesh: Mesh, spacing: float, dtype: type) -> np.ndarray:
    return np.hstack([mesh.offsets / spacing, _scale_lengths(mesh, spacing)]).astype(dtype)
