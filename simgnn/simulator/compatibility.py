"""Adapting a trajectory to a model, and checking that the two are compatible."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from simgnn.data.periodicity import infer_periodic_axes
from simgnn.data.trajectory import MATERIAL, OBSTACLE, Trajectory
from simgnn.errors import InputError, make_unknown_name_error
from simgnn.metadata.schema import GRAVITY, DatasetMetadata
from simgnn.simulator.coverage import check_coverage

# Relative, for a TOML case. The spacing measured from training data is a slight overestimate.
_SPACING_TOLERANCE = 0.15


def adapt_trajectory(trajectory: Trajectory, metadata: DatasetMetadata) -> Trajectory:
    """Fill in from `metadata` what the source of `trajectory` cannot know, and check the result.

    That is the time step of a single frame, a dropped third axis, and a TOML case's node types.
    Periodic axes are inferred as they are for a data set's trajectories.
    """
    if not trajectory.declared.timed:
        trajectory = replace(trajectory.with_declared(timed=True), dt=metadata.dt)
    if trajectory.declared.flat and trajectory.dim < metadata.dim:
        trajectory = _restore_dropped_axis(trajectory, metadata, *trajectory.declared.flat)
    if trajectory.declared.sketched and metadata.mesh is None and trajectory.dim == metadata.dim:
        trajectory = _resolve_node_types(trajectory, metadata)
    check_compatible(metadata, trajectory)
    trajectory = infer_periodic_axes(trajectory)
    check_coverage(metadata, trajectory)
    return trajectory


def check_compatible(metadata: DatasetMetadata, trajectory: Trajectory) -> None:
    """Raise InputError if a model with `metadata` would silently mispredict `trajectory`."""
    if (trajectory.cells is None) != (metadata.mesh is None):
        mesh, particles = "a mesh (it has cells)", "particles (it has no cells)"
        actual_kind, expected_kind = (particles, mesh) if metadata.mesh else (mesh, particles)
        raise InputError(f"The data is {actual_kind}, but the training data is {expected_kind}.")
    if trajectory.dim != metadata.dim:
        raise InputError(
            f"The data is {trajectory.dim}D, but the training data is {metadata.dim}D."
        )
    if abs(trajectory.dt / metadata.dt - 1) > 1e-5:
        raise InputError(
            f"The data's frame time (dt) is {trajectory.dt:g}, but the training data's is "
            f"{metadata.dt:g}. A model supports only the dt that it was trained with."
        )
    unknown_types = np.setdiff1d(trajectory.node_type, metadata.node_types)
    if len(unknown_types):
        raise InputError(
            f"The data has node type {unknown_types[0]}, but the training data has only the node "
            f"types {metadata.node_types}."
        )
    field_channels = {
        name: field.channels for name, field in metadata.get_fields("state", "input").items()
    }
    field_channels |= {
        name: field.channels
        for name, field in metadata.get_fields("output").items()
        if name in trajectory.fields
    }
    parameter_channels = {name: len(moments.mean) for name, moments in metadata.parameters.items()}
    for kind, channel_counts, arrays in (
        ("field", field_channels, trajectory.fields),
        ("parameter", parameter_channels, trajectory.parameters),
    ):
        for name, channel_count in channel_counts.items():
            if name not in arrays:
                names = ", ".join(arrays) or "none"
                raise InputError(f"The {kind} '{name}' is missing. The data's {kind}s: {names}.")
            if np.atleast_1d(arrays[name]).shape[-1] != channel_count:
                raise InputError(
                    f"The {kind} '{name}' has shape {arrays[name].shape}, but the training data's "
                    f"has {channel_count} channel(s)."
                )
    outputs = trajectory.totals | {name: pairs.values for name, pairs in trajectory.pairs.items()}
    for name, moments in (metadata.totals | metadata.pairs).items():
        if name in outputs and outputs[name].shape[1] != len(moments.mean):
            raise InputError(
                f"'{name}' has {outputs[name].shape[1]} channel(s), but the training data's has "
                f"{len(moments.mean)}."
            )
    if metadata.mesh and metadata.mesh.rest_dim != trajectory.rest.shape[1]:
        raise InputError(
            f"The mesh's rest positions are {trajectory.rest.shape[1]}D, but the training data's "
            f"are {metadata.mesh.rest_dim}D. Provide them as rest_position."
        )
    if metadata.rest_positions and trajectory.rest_position is None:
        raise InputError("rest_position is missing, but the training data has it.")


def check_parameter_names(metadata: DatasetMetadata, names: Iterable[str]) -> None:
    for name in names:
        if name not in metadata.parameters and not (name == GRAVITY and metadata.accepts_gravity):
            raise make_unknown_name_error("parameter", name, metadata.parameters)


def _restore_dropped_axis(
    trajectory: Trajectory, metadata: DatasetMetadata, axis: int, coordinate: float
) -> Trajectory:
    """Insert `axis` into the positions, with value `coordinate`, and into vector fields, as 0."""
    fields = trajectory.fields
    vector_fields = {
        name: np.insert(fields[name], axis, 0, axis=2)
        for name, field in metadata.fields.items()
        if field.channels == 3 and name in fields and fields[name].shape[2] == 2
    }
    return replace(
        trajectory.with_declared(flat=None),
        position=np.insert(trajectory.position, axis, coordinate, axis=2),
        fields=fields | vector_fields,
        bounds=None,
        periodic=None,
        walls=None,
    )


def _resolve_node_types(trajectory: Trajectory, metadata: DatasetMetadata) -> Trajectory:
    """Map the type names of a TOML case to the model's node types.

    The default names `MATERIAL` and `OBSTACLE` match the model's only free or prescribed type.
    """
    check_parameter_names(metadata, trajectory.parameters)
    declared, spacing = trajectory.declared, trajectory.declared.spacing or metadata.spacing
    if abs(spacing / metadata.spacing - 1) > _SPACING_TOLERANCE:
        raise InputError(
            f"The case's spacing is {spacing:g}, but the model was trained on particles that are "
            f"{metadata.spacing:.3g} apart."
        )
    type_map = np.zeros(max(declared.type_names, default=0) + 1, int)
    for case_type, name in declared.type_names.items():
        is_prescribed = case_type in declared.prescribed_types
        candidates = [
            node_type
            for node_type in metadata.node_types
            if (node_type in metadata.prescribed_types) == is_prescribed
        ]
        type_by_name = {str(k): k for k in candidates} | {
            metadata.type_names[k]: k for k in candidates if k in metadata.type_names
        }
        if name not in type_by_name and (len(candidates) != 1 or name not in (MATERIAL, OBSTACLE)):
            raise make_unknown_name_error(
                f"type of {'obstacle' if is_prescribed else 'block'}", name, type_by_name
            )
        type_map[case_type] = type_by_name.get(name, candidates[0])
    type_names = {k: metadata.type_names.get(k, str(k)) for k in type_map.tolist()}
    prescribed_types = tuple(type_map[list(declared.prescribed_types)].tolist())
    fields = zip([metadata.initial_velocity_field], trajectory.fields.values(), strict=False)
    return replace(
        trajectory.with_declared(type_names=type_names, prescribed_types=prescribed_types),
        node_type=type_map[trajectory.node_type],
        fields=dict(fields),
    )
