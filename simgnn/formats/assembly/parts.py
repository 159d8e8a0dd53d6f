"""The two steps of `merge_parts`: overlay the parts on one mesh, and label the others."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.formats.assembly.columns import hash_type_name
from simgnn.formats.assembly.node_matching import sort_by_id
from simgnn.formats.assembly.raw_frame import MAX_COORDINATE, RawFrame, merge_declared

_ID_BITS = 32  # a part's identifiers are offset by the hash of its name, shifted by this


def overlay_parts(frames: Sequence[RawFrame], names: Sequence[str]) -> dict[str, RawFrame]:
    """Return `frames` by unique name, with those that describe the same domain combined."""
    parts: dict[str, RawFrame] = {}
    for index, (frame, name) in enumerate(zip(frames, names, strict=True)):
        for other_name, other in parts.items():
            if combined := _overlay_frame(other, frame, name):
                parts[other_name] = combined
                break
        else:
            parts[f"{name} {index}" if name in parts else name] = frame
    return parts


def label_part(frame: RawFrame, name: str, needs_ids: bool) -> RawFrame:
    """Give `frame` a node type, and identifiers that no other part has."""
    type_id, node_count = hash_type_name(name), len(frame.position)
    if frame.node_type is None:
        type_names = frame.declared.type_names | {type_id: name}
        frame = replace(
            frame,
            node_type=np.full(node_count, type_id),
            declared=frame.declared.model_copy(update={"type_names": type_names}),
        )
    if frame.ids is not None:
        sort_by_id(frame)  # reports a repeated identifier as the source wrote it
        return replace(frame, ids=frame.ids + (type_id << _ID_BITS), source_ids=frame.ids)
    if needs_ids:
        ids = np.arange(node_count) + (type_id << _ID_BITS)
        return replace(frame, ids=ids, row_counts={name: node_count})
    return frame


def resolve_part_ids(frames: Sequence[RawFrame]) -> Sequence[RawFrame]:
    """Restore the source's identifiers in merged `frames`, if they are unique in every frame."""
    first_counts: dict[str, tuple[int, str]] = {}
    for frame in frames:
        for name, count in frame.row_counts.items():
            first_count, label = first_counts.setdefault(name, (count, frame.label))
            if count != first_count:
                raise InputError(
                    f"The part '{name}' has {first_count} nodes in {label} and {count} in "
                    f"{frame.label}, and the rows cannot be matched without identifiers."
                )
    if all(
        frame.source_ids is not None and len(np.unique(frame.source_ids)) == len(frame.position)
        for frame in frames
    ):
        return [replace(frame, ids=frame.source_ids) for frame in frames]
    return frames


def _overlay_frame(base: RawFrame, other: RawFrame, name: str) -> RawFrame | None:
    """Return `base` with the fields and cells of `other`, or None if their domains differ."""
    if not len(base.position):
        return None
    if not np.array_equal(base.position, other.position):
        return _interpolate_fields(*sorted((base, other), key=lambda frame: len(frame.position)))
    fields = dict(base.fields)
    for key, values in other.fields.items():
        is_distinct = key in fields and not np.array_equal(fields[key], values, equal_nan=True)
        fields[f"{name} {key}" if is_distinct else key] = values
    cells, cell_types = base.cells, base.cell_types
    if cells is None:
        cells, cell_types = other.cells, other.cell_types
    elif other.cells is not None and not np.array_equal(cells, other.cells):
        assert cell_types is not None and other.cell_types is not None
        width = max(cells.shape[1], other.cells.shape[1])
        cells = np.concatenate([
            np.pad(rows, ((0, 0), (0, width - rows.shape[1])), constant_values=-1)
            for rows in (cells, other.cells)
        ])  # fmt: skip
        indices = np.sort(np.unique(np.sort(cells), axis=0, return_index=True)[1])
        cells, cell_types = cells[indices], np.append(cell_types, other.cell_types)[indices]
    return replace(
        base,
        fields=fields,
        cells=cells,
        cell_types=cell_types,
        ids=other.ids if base.ids is None else base.ids,
        node_type=other.node_type if base.node_type is None else base.node_type,
        declared=merge_declared([base.declared, other.declared]),
    )


def _interpolate_fields(coarse: RawFrame, fine: RawFrame) -> RawFrame | None:
    """Add the fields of `coarse` to `fine`, if that is the same mesh with more or permuted nodes.

    Finite element codes write a linear pressure and a quadratic velocity this way.
    """
    if coarse.cells is None or fine.cells is None or coarse.fields.keys() & fine.fields.keys():
        return None
    if coarse.position.shape[1] != fine.position.shape[1]:
        return None
    if not all(np.abs(frame.position).max() < MAX_COORDINATE for frame in (coarse, fine)):
        return None
    from scipy.spatial import cKDTree  # deferred, like the numba behind the interpolation

    tolerance = 1e-6 * np.ptp(fine.position, axis=0).max()
    distances, nearest = cKDTree(fine.position).query(coarse.position)
    if distances.max() > tolerance:
        return None
    if len(np.unique(nearest)) == len(fine.position):
        if len(coarse.cells) != len(fine.cells) or len(nearest) != len(fine.position):
            return None
        order = np.argsort(nearest)
        fields = {name: values[order] for name, values in coarse.fields.items()}
        notes = []
    else:
        from simgnn.data.remeshing import interpolate_to_points

        mesh = Trajectory(coarse.position[None], cells=coarse.cells, cell_types=coarse.cell_types)
        weights = interpolate_to_points(mesh, fine.position)
        if weights is None:
            return None
        fields = {name: weights @ values for name, values in coarse.fields.items()}
        notes = [f"'{name}' is interpolated to the nodes of the finer mesh." for name in fields]
    declared = merge_declared([fine.declared, coarse.declared]).with_notes(*notes)
    return replace(fine, fields=fine.fields | fields, declared=declared)
