"""Stack ordered frames into the arrays of one trajectory."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from simgnn.config import DataSettings
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError, make_unknown_name_error
from simgnn.formats.assembly.changing_cells import carry_absent_nodes, have_same_cells, track_nodes
from simgnn.formats.assembly.columns import find_name, unify_type_columns
from simgnn.formats.assembly.displacement import apply_displacement, find_displacement
from simgnn.formats.assembly.node_matching import NodeTable, sort_by_id
from simgnn.formats.assembly.parts import resolve_part_ids
from simgnn.formats.assembly.raw_frame import RawFrame, merge_declared


def stack_frames(frames: Sequence[RawFrame], settings: DataSettings) -> Trajectory:
    """Align the nodes of `frames`, and keep the fields that are valid in all of them."""
    frames = unify_type_columns(frames)
    frames = [sort_by_id(_validate_frame(frame)) for frame in resolve_part_ids(frames)]
    frames, notes = _drop_ignored_fields(frames, settings.ignore or ())
    displacement = find_displacement(frames, settings)
    frames = _select_fields(frames, _find_valid_fields(frames, notes))
    if all(have_same_cells(frame, frames[0]) for frame in frames):
        return apply_displacement(_stack_frames(frames, notes), displacement, settings)
    mesh = track_nodes(frames)
    if mesh is None:
        trajectory = _interpolate_frames(frames, notes, displacement)
        return apply_displacement(trajectory, displacement, settings)
    nodes = _stack_frames([sort_by_id(frame) for frame in mesh.frames], notes + mesh.notes)
    alive, ids = nodes.alive, None if frames[0].ids is None else nodes.node_id
    trajectory = replace(
        nodes, cells=mesh.cells, cell_types=mesh.cell_types, alive=None, node_id=ids
    )
    trajectory = apply_displacement(trajectory, displacement, settings)
    if alive is None:
        return trajectory
    return replace(trajectory, position=carry_absent_nodes(trajectory.position, alive)).with_notes(
        f"{(~alive.all(0)).sum()} nodes are absent from some frames. There they keep their field "
        "values and move with the nearest node."
    )


def _validate_frame(frame: RawFrame) -> RawFrame:
    arrays = {"a coordinate": frame.position} | {f"'{k}'": v for k, v in frame.fields.items()}
    for name, values in arrays.items():
        if values.dtype.kind not in "biuf":
            raise InputError(f"In {frame.label}, {name} is not a number.")
    if not np.isfinite(frame.position).all():
        row = int(np.isfinite(frame.position).all(1).argmin())
        raise InputError(f"In {frame.label}, a coordinate of row {row + 1} is NaN or infinite.")
    return frame


def _select_fields(frames: Sequence[RawFrame], names: Sequence[str]) -> list[RawFrame]:
    return [replace(f, fields={k: f.fields[k] for k in names if k in f.fields}) for f in frames]


def _drop_ignored_fields(
    frames: Sequence[RawFrame], ignored: Sequence[str]
) -> tuple[Sequence[RawFrame], list[str]]:
    """Return `frames` without the fields in `ignored`, the setting `data.ignore`, and notes."""
    if not ignored:
        return frames, []
    names = dict.fromkeys(name for frame in frames for name in frame.fields)
    for name in ignored:
        if name not in names:
            raise make_unknown_name_error("field in data.ignore", name, names)
    note = f"Left out by data.ignore: {', '.join(ignored)}."
    return _select_fields(frames, [name for name in names if name not in ignored]), [note]


def _find_valid_fields(frames: Sequence[RawFrame], notes: list[str]) -> list[str]:
    """Return the fields that are finite in all `frames`, and append a note for each other field.

    A solver's first frame often lacks the quantities that it computes in later steps.
    """
    widths = {name: v.shape[1] for frame in frames for name, v in frame.fields.items()}
    for frame in frames:
        if frame.position.shape[1] != frames[0].position.shape[1]:
            raise InputError(
                f"{frames[0].label} and {frame.label} have different numbers of coordinates."
            )
        for name, width in list(widths.items()):
            if name not in frame.fields or frame.fields[name].shape[1] != width:
                notes.append(f"'{name}' is left out, since {frame.label} lacks it.")
                del widths[name]
            elif not np.isfinite(frame.fields[name]).all():
                notes.append(f"'{name}' is left out, since it is NaN or infinite in {frame.label}.")
                del widths[name]
    return list(widths)


def _interpolate_frames(
    frames: Sequence[RawFrame], notes: list[str], displacement: str | None
) -> Trajectory:
    """Interpolate remeshed `frames` to one mesh, by rest shape if their points are displaced."""
    from simgnn.data.remeshing import on_one_mesh  # deferred: imports SciPy and numba

    meshes = [_stack_frames([frame], []) for frame in frames]
    if displacement in frames[0].fields:
        dim = frames[0].position.shape[1]
        points = [frame.position.astype(np.float64) for frame in frames]
        offsets = [np.pad(f.fields[displacement], ((0, 0), (0, 1)))[:, :dim] for f in frames]
        rest = [x - offset for x, offset in zip(points, offsets, strict=True)]
        rest_drift, drift = (
            np.ptp([[x.min(0), x.max(0)] for x in series], axis=0).max()
            for series in (rest, points)
        )
        if rest_drift < 0.5 * drift and all(mesh.cells is not None for mesh in meshes):
            meshes = [replace(m, rest_position=x) for m, x in zip(meshes, rest, strict=True)]
    trajectory = on_one_mesh(meshes)
    declared = merge_declared([trajectory.declared, *(frame.declared for frame in frames)])
    return replace(trajectory, declared=declared.with_notes(*notes))


def _stack_frames(frames: Sequence[RawFrame], notes: list[str]) -> Trajectory:
    first_frame, table = frames[0], NodeTable(frames)
    fields = {
        name: table.stack_values([frame.fields[name] for frame in frames])
        for name in first_frame.fields
    }
    types = table.stack_values([
        np.zeros(len(frame.position), int) if frame.node_type is None else frame.node_type
        for frame in frames
    ])  # fmt: skip
    if len(types) > 1:
        fields["type"] = types[..., None]
        notes.append("Some nodes change type. Each has its first, and the field 'type' follows.")
    position = table.stack_values([frame.position for frame in frames])
    if len(position) == 1 and (
        table.alive is not None or all(len(v) == 1 for v in fields.values())
    ):
        position = position.repeat(len(frames), 0)
    mass = fields.get(find_name(fields, ("mass", "masses", "m")) or "", np.zeros(1))
    return Trajectory(
        position,
        node_type=types[0],
        fields=fields,
        mass=mass[0] if mass.shape[2:] == (1,) and (mass[0] > 0).all() else None,
        cells=first_frame.cells,
        cell_types=first_frame.cell_types,
        bounds=first_frame.bounds,
        periodic=first_frame.periodic,
        alive=table.alive,
        node_id=table.ids,
        declared=merge_declared([frame.declared for frame in frames]).with_notes(*notes),
    )
