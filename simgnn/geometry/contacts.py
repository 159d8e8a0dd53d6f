"""Contact edges of a mesh: pairs of nodes that are close in space but not along the mesh."""

import numpy as np

from simgnn.geometry.box import BatchLayout
from simgnn.geometry.edges import EdgeArrays
from simgnn.geometry.periodic import wrap_offset
from simgnn.jit import compile_kernel


def filter_contacts(
    candidates: EdgeArrays,
    mesh_edges: EdgeArrays,
    component: np.ndarray,  # [nodes] the label of each node's connected component
    rest_position: np.ndarray,  # [nodes, rest dim]
    rest_layout: BatchLayout,
    min_rest_distance: float,
) -> EdgeArrays:
    """Drop mesh edges, and the pairs of one component within `min_rest_distance` at rest."""
    is_contact = _mark_contacts(
        candidates.senders, candidates.receivers, mesh_edges.senders, mesh_edges.row_offsets,
        component, rest_position, rest_layout.graph_index, rest_layout.period, min_rest_distance,
    )  # fmt: skip
    senders, receivers = candidates.senders[is_contact], candidates.receivers[is_contact]
    return EdgeArrays.from_pairs(senders, receivers, candidates.node_count)


@compile_kernel()
def _mark_contacts(
    senders: np.ndarray,
    receivers: np.ndarray,
    mesh_senders: np.ndarray,
    mesh_row_offsets: np.ndarray,
    component: np.ndarray,
    rest_position: np.ndarray,
    graph_index: np.ndarray,
    period: np.ndarray,
    min_rest_distance: float,
) -> np.ndarray:  # [edges] bool
    is_contact = np.ones(len(senders), np.bool_)
    for edge in range(len(senders)):
        sender, receiver, squared_distance = senders[edge], receivers[edge], 0.0
        if min_rest_distance and component[sender] == component[receiver]:
            for axis in range(rest_position.shape[1]):
                offset = rest_position[sender, axis] - rest_position[receiver, axis]
                squared_distance += wrap_offset(offset, period[graph_index[receiver], axis]) ** 2
            if squared_distance <= min_rest_distance**2:
                is_contact[edge] = False
                continue
        for mesh_edge in range(mesh_row_offsets[receiver], mesh_row_offsets[receiver + 1]):
            if mesh_senders[mesh_edge] == sender:
                is_contact[edge] = False
    return is_contact
