"""The ordered list of all features. Each run stores the names of those that it uses."""

from pkgutil import resolve_name

from simgnn.features.base import Feature

# Each is "module:name" within this package.
_PATHS = (
    "node_features:compute_velocity_history",
    "node_features:compute_wall_proximity",
    "node_features:compute_absolute_position",
    "node_features:compute_fields",
    "node_features:compute_parameters",
    "node_features:compute_sph_moments",
    "mesh_features:compute_rest_nodes",
    "mesh_features:compute_deformation",
    "mesh_features:compute_elasticity",
    "mesh_features:compute_derivatives",
    "mesh_features:compute_advection",
    "node_features:compute_structure",
    "node_features:compute_attention_position",
    "edge_features:compute_pair_differences",
    "mesh_features:compute_rest_edges",
    "mesh_features:compute_mesh_differences",
    "mesh_features:compute_edge_strain",
    "equivariant:compute_node_scalars",
    "equivariant:compute_node_vectors",
    "equivariant:compute_edge_scalars",
    "equivariant:compute_edge_stretch",
    "equivariant:compute_edge_vectors",
)
FEATURES: list[Feature] = [resolve_name(f"simgnn.features.{path}") for path in _PATHS]
