"""The diameter of small graphs, which decides whether a model needs a long-range path."""

from collections.abc import Sequence

import numpy as np

from simgnn.data.mesh_cache import get_mesh
from simgnn.metadata.length_scales import FrameSample

_MAX_NODE_COUNT = 100  # a larger graph is not measured


def measure_diameter(
    samples: Sequence[FrameSample], radius: float, max_node_count: int
) -> int | None:
    """Return the most edges on a shortest path in any sample's graph.

    It is None if a graph is disconnected, or if the data has a graph that is too large to measure.
    """
    if max_node_count > _MAX_NODE_COUNT:
        return None
    diameter = 0
    for sample in samples:
        mesh = get_mesh(sample.window)
        edges = sample.build_graph(radius) if mesh is None else mesh.edges
        adjacency = np.eye(edges.node_count)
        adjacency[edges.receivers, edges.senders] = 1
        is_reachable, hop_count = np.eye(edges.node_count, dtype=bool), 0
        while not is_reachable.all():
            is_reachable, previous = is_reachable @ adjacency > 0, is_reachable
            if (is_reachable == previous).all():
                return None
            hop_count += 1
        diameter = max(diameter, hop_count)
    return diameter
