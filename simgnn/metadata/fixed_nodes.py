"""Fixed nodes that share their node type with free ones, such as untyped wall particles.

In training, a node is fixed if it never moves. A rollout may not read later frames, so it uses the
motion before its start and, where that cannot decide, the geometry of the training data's walls.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from simgnn.data.lazy_array import iterate_chunks
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.geometry.box import Box
from simgnn.geometry.neighbors import build_radius_graph, label_components
from simgnn.metadata.schema import DatasetMetadata, FixedNodeMetadata

NEVER = np.iinfo(np.int64).max
_MATCH_TOLERANCE = 0.1  # this and the next two are in spacings
_NEIGHBOR_CUTOFF = 2.2
_CONNECTION_CUTOFF = 1.5
_THICKNESS_MARGIN = 1.2  # on the neighbor count of the training data's fixed nodes


def find_first_motion(position: np.ndarray) -> np.ndarray:  # [nodes]
    """Return the first frame at which each node has moved, or NEVER."""
    first_motion, frame = np.full(position.shape[1], NEVER), 1
    for chunk in iterate_chunks(position, overlap=1) if len(position) > 1 else ():
        differs = chunk[1:] != chunk[:-1]
        moves = np.logical_or.reduce([differs[..., axis] for axis in range(chunk.shape[2])])
        is_first = moves.any(0) & (first_motion == NEVER)
        first_motion[is_first] = frame + moves.argmax(0)[is_first]
        frame += len(moves)
    return first_motion


def find_shared_positions(
    trajectories: Iterable[Trajectory], node_types: list[int]
) -> tuple[np.ndarray, bool]:  # [points, dim]
    """Return where all `trajectories` have a fixed node, and whether they have no other."""
    shared, max_count = None, 0
    for trajectory in trajectories:
        points = set(map(tuple, _get_fixed_positions(trajectory, node_types).tolist()))
        shared, max_count = (
            points if shared is None else shared & points,
            max(max_count, len(points)),
        )
    return np.array(sorted(shared or ())), len(shared or ()) == max_count


def describe_fixed_nodes(
    trajectories: Sequence[Trajectory],
    node_types: list[int],
    spacing: float,
    max_delay: int,
) -> FixedNodeMetadata:
    positions, is_invariant = find_shared_positions(trajectories, node_types)
    neighbor_counts = [
        _count_neighbors(points, spacing, trajectory.box).max()
        for trajectory in ([trajectories[0]] if is_invariant else trajectories)
        if len(points := _get_fixed_positions(trajectory, node_types))
    ]
    return FixedNodeMetadata(
        encoded_positions=FixedNodeMetadata.encode_positions(positions),
        is_invariant=is_invariant,
        max_neighbor_count=max(neighbor_counts, default=0),
        max_delay=max_delay,
    )


def find_fixed_nodes(
    metadata: DatasetMetadata,
    box: Box,
    position: np.ndarray,  # [nodes, dim] at the last known frame
    is_stationary: np.ndarray,  # [nodes] bool: of a partly fixed type, and has not moved so far
    moving_step_count: int,  # since the first node of such a type started to move
) -> np.ndarray:  # [nodes] bool
    """Separate the fixed nodes from the free ones that are merely at rest."""
    training, indices = metadata.fixed_nodes, np.flatnonzero(is_stationary)
    if training is None:  # a run that does not store the geometry
        if not moving_step_count:
            raise _make_ambiguity_error()
        return is_stationary
    # One step of motion may be an initial condition in which only some bodies have a velocity.
    if not len(indices) or moving_step_count > max(1, training.max_delay):
        return is_stationary
    shared, points = training.decode_positions(metadata.dim), position[indices].astype(np.float64)
    is_fixed, is_shared = is_stationary.copy(), np.zeros(len(points), bool)
    if len(shared):
        distance, match = box.build_tree(points).query(box.to_tree_coordinates(shared))
        if (distance < _MATCH_TOLERANCE * metadata.spacing).all():
            distance = box.build_tree(points[match]).query(box.to_tree_coordinates(points))[0]
            is_shared = distance == 0
    has_training_geometry = training.is_invariant and is_shared.any()
    if has_training_geometry and (training.max_delay or metadata.mesh or is_shared.all()):
        is_fixed[indices] = is_shared
        return is_fixed
    if metadata.mesh is None:
        indices, points = indices[~is_shared], points[~is_shared]
        is_bulk, is_mixed = _find_bulk_material(points, metadata.spacing, box, training)
        if has_training_geometry and not (moving_step_count or is_bulk.any()):
            is_bulk[:] = True  # nothing else is left to move
        elif has_training_geometry:
            is_bulk |= is_mixed
        is_fixed[indices[is_bulk]] = False
        is_resolved = not (is_mixed & ~is_bulk).any() and is_fixed.any()
        if is_resolved and (moving_step_count or is_bulk.any()):
            return is_fixed
    if moving_step_count > training.max_delay:
        return is_stationary
    raise _make_ambiguity_error()


def _find_bulk_material(
    points: np.ndarray, spacing: float, box: Box, training: FixedNodeMetadata
) -> tuple[np.ndarray, np.ndarray]:  # each [points] bool
    """Mark the connected components that are thicker than any training wall: wholly, and partly."""
    is_core = _count_neighbors(points, spacing, box) > (
        _THICKNESS_MARGIN * training.max_neighbor_count
    )
    if not is_core.any():
        return is_core, is_core.copy()
    distance = box.build_tree(points[is_core]).query(box.to_tree_coordinates(points))[0]
    is_thin = distance > _NEIGHBOR_CUTOFF * spacing * points.shape[1] ** 0.5
    edges = build_radius_graph(points, _CONNECTION_CUTOFF * spacing, box)
    component = label_components(edges.senders, edges.receivers, edges.node_count)
    has_core, has_thin_part = (np.isin(component, component[mask]) for mask in (is_core, is_thin))
    return has_core & ~has_thin_part, has_core & has_thin_part


def _get_fixed_positions(trajectory: Trajectory, node_types: list[int]) -> np.ndarray:
    is_fixed = find_first_motion(trajectory.position) == NEVER
    is_fixed &= np.isin(trajectory.node_type, node_types)
    return trajectory.position[0][is_fixed].astype(np.float64)


def _count_neighbors(points: np.ndarray, spacing: float, box: Box) -> np.ndarray:  # [points]
    tree = box.build_tree(points)
    return tree.query_ball_point(tree.data, _NEIGHBOR_CUTOFF * spacing, return_length=True)


def _make_ambiguity_error() -> InputError:
    return InputError(
        "This run's fixed and free nodes share a node type, and the frames before the start do "
        "not show which are fixed. Start after two frames in which the free nodes move, or train "
        "with a separate node type for the fixed ones."
    )
