"""The first pass over the data: consistency checks and the classification of node types."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from simgnn.data.dataset import Dataset
from simgnn.data.lazy_array import find_changing_nodes
from simgnn.data.trajectory import Declared, Trajectory
from simgnn.errors import InputError
from simgnn.metadata.fixed_nodes import NEVER, find_first_motion, find_shared_positions

_MAX_ROUNDING_DELAY = 2  # frames for which rounded coordinates may hide a node's first motion
_MISMATCH_HINTS = {
    "frame time": " If it should be equal, set data.dt.",
    "periodic axes": " If they should be equal, set data.periodic and data.bounds.",
}


@dataclass(frozen=True)
class NodeTypeSummary:
    max_frame_count: int
    node_types: list[int]
    prescribed_types: list[int]  # declared as prescribed, or stationary
    kinematic_types: list[int]  # declared as prescribed
    partly_fixed_types: list[int]
    has_motion: bool  # whether any node moves
    constant_types: dict[str, list[int]]  # by field: the node types on which it never changes
    max_delay: int  # as in `FixedNodeMetadata`
    declarations: list[Declared]  # of each trajectory

    @property
    def has_free_types(self) -> bool:
        return not set(self.node_types) <= set(self.prescribed_types)

    def get_free_mask(self, trajectory: Trajectory) -> np.ndarray:  # [nodes] bool
        free = ~np.isin(trajectory.node_type, self.prescribed_types)
        if not self.partly_fixed_types:
            return free
        may_be_fixed = np.isin(trajectory.node_type, self.partly_fixed_types)
        return free & (find_changing_nodes(trajectory.position)[0] | ~may_be_fixed)


def classify_node_types(trajectories: Sequence[Trajectory]) -> NodeTypeSummary:
    first_trajectory, declarations = trajectories[0], []
    max_frame_count = 0
    # A type is in `fixed` if at least one of its nodes never moves.
    all_types, declared, fixed = (set[int]() for _ in range(3))
    delays: dict[int, int] = {}  # of each type that moves: its nodes' latest start after the first
    varying_types = {name: set[int]() for name in first_trajectory.fields}
    for index, trajectory in enumerate(trajectories):
        if trajectory.declared.sketched:
            raise InputError(
                "A TOML case contains no motion to learn from. Use it as the initial condition "
                "of a rollout."
            )
        _check_consistency(first_trajectory, trajectory, index)
        max_frame_count = max(max_frame_count, trajectory.frames)
        all_types |= set(np.unique(trajectory.node_type).tolist())
        declared |= set(trajectory.declared.prescribed_types)
        declarations.append(trajectory.declared)
        if len(trajectory.position) > 1:
            first_motion = find_first_motion(trajectory.position)
            moves = first_motion != NEVER
            fixed |= _get_node_types(trajectory, ~moves)
            for node_type in _get_node_types(trajectory, moves):
                delay = int(np.ptp(first_motion[moves & (trajectory.node_type == node_type)]))
                delays[node_type] = max(delays.get(node_type, 0), delay)
        for name in varying_types:
            ever_changes = find_changing_nodes(trajectory.fields[name])[0]
            varying_types[name] |= _get_node_types(trajectory, ever_changes)
    # Where nodes start late, one that never moves may only have been undisturbed. It is fixed if
    # exactly the same nodes are stationary in every trajectory.
    partly_fixed_types = [
        node_type
        for node_type in sorted(fixed & delays.keys() - declared)
        if delays[node_type] <= _MAX_ROUNDING_DELAY
        or (len(trajectories) > 1 and find_shared_positions(trajectories, [node_type])[1])
    ]
    return NodeTypeSummary(
        max_frame_count=max_frame_count,
        node_types=sorted(all_types),
        prescribed_types=sorted(all_types & declared | all_types - delays.keys()),
        kinematic_types=sorted(all_types & declared),
        partly_fixed_types=partly_fixed_types,
        has_motion=bool(delays),
        constant_types={name: sorted(all_types - types) for name, types in varying_types.items()},
        max_delay=max((delays[node_type] for node_type in partly_fixed_types), default=0),
        declarations=declarations,
    )


def check_prescribed_types(data: Dataset, known_types: Collection[int] = ()) -> None:
    """Raise InputError if `data.prescribed_types` is set to a type that no trajectory has.

    A type that the source declares or names, or that is in `known_types`, need not occur.
    """
    overrides = (settings.data for entry in data.entries for settings in entry.overrides)
    requested = {k for settings in overrides for k in settings.prescribed_types or ()}
    node_types, declared_types = set(known_types), set[int]()
    for entry in data.entries:
        if requested <= node_types | declared_types:
            return
        trajectory = entry.load()
        node_types |= set(np.unique(trajectory.node_type).tolist())
        declared_types |= {*trajectory.declared.prescribed_types, *trajectory.declared.type_names}
    for node_type in sorted(requested - node_types - declared_types):
        raise InputError(
            f"data.prescribed_types has the node type {node_type}, but the data has only the node "
            f"types {sorted(node_types)}."
        )


def _get_node_types(trajectory: Trajectory, mask: np.ndarray) -> set[int]:  # [nodes] bool
    return set(np.unique(trajectory.node_type[mask]).tolist())


def _check_consistency(first_trajectory: Trajectory, trajectory: Trajectory, index: int) -> None:
    expected, actual = _get_signature(first_trajectory), _get_signature(trajectory)
    for name in expected:
        if actual[name] != expected[name]:
            raise InputError(
                f"Training trajectories 0 and {index} differ in {name}: {expected[name]} and "
                f"{actual[name]}.{_MISMATCH_HINTS.get(name, '')}"
            )


def _get_signature(trajectory: Trajectory) -> dict[str, object]:
    """Return the properties that must be equal in all training trajectories."""
    return {
        "dimensions": trajectory.dim,
        "frame time": float(f"{trajectory.dt:.5g}"),
        "periodic axes": trajectory.box.periodic.tolist(),
        "fields": {name: values.shape[2] for name, values in trajectory.fields.items()},
        "parameters": {k: np.atleast_1d(v).shape[-1] for k, v in trajectory.parameters.items()},
        "totals": {name: values.shape[1] for name, values in trajectory.totals.items()},
        "pairs": {name: pairs.values.shape[1] for name, pairs in trajectory.pairs.items()},
        "presence of cells": trajectory.cells is not None,
        "rest positions": trajectory.cells is None and trajectory.rest_position is not None,
        "rest dimensions": trajectory.rest.shape[1],
    }
