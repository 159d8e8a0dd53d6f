"""Edge features of particles, and of a mesh's contacts."""

from torch import Tensor

from simgnn.features.base import EdgeGeometry, FeatureContext, define_feature
from simgnn.kernels.edge_features import compute_edge_features


@define_feature(
    "pair_differences",
    lambda config: config.dim + 1 + config.difference_width,
    targets=("radius", "contact"),
)
def compute_pair_differences(context: FeatureContext, edge_set: EdgeGeometry) -> Tensor:
    """Return the offset, its length, and the differences of `context.differenced_values`."""
    return compute_edge_features(
        edge_set.position, context.differenced_values, edge_set.edges, context.state.domain,
        edge_set.length_scale, context.dtype, context.config.fused,
    )  # fmt: skip
