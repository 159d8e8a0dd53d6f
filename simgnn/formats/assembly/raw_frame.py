"""A single frame of solver output, before it is assembled into a trajectory."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from simgnn.data.trajectory import Declared
from simgnn.errors import InputError

MAX_NODE_COUNT = 10**9  # the largest count that a file header may declare
MAX_COORDINATE = np.float64(1e100)  # squared distances overflow not far above it


@dataclass(frozen=True, eq=False)
class RawFrame:
    label: str  # the file and frame, for error messages
    position: np.ndarray  # [nodes, 2 or 3]
    fields: dict[str, np.ndarray] = field(default_factory=dict)  # each [nodes, channels]
    ids: np.ndarray | None = None  # [nodes]
    node_type: np.ndarray | None = None  # [nodes]
    cells: np.ndarray | None = None  # [cells, max corners] padded with -1
    cell_types: np.ndarray | None = None  # [cells]
    time: float | None = None  # in the user's units
    step: float | None = None  # the step number, used if there is no time
    bounds: np.ndarray | None = None  # [dim, 2]
    periodic: np.ndarray | None = None  # [dim] bool
    declared: Declared = field(default_factory=Declared)
    # Set by `merge_parts`: the identifiers before their offsets, if every part has them, and the
    # node count of each part whose `ids` are only row numbers.
    source_ids: np.ndarray | None = None  # [nodes]
    row_counts: dict[str, int] = field(default_factory=dict)

    def with_notes(self, *notes: str) -> RawFrame:
        return replace(self, declared=self.declared.with_notes(*notes)) if notes else self

    def select_nodes(self, indices: np.ndarray) -> RawFrame:
        """Return the nodes at `indices`, in order. For a mesh, `indices` must be a permutation."""
        cells = self.cells
        return replace(
            self,
            position=self.position.take(indices, 0),
            fields={name: values.take(indices, 0) for name, values in self.fields.items()},
            ids=None if self.ids is None else self.ids[indices],
            source_ids=None if self.source_ids is None else self.source_ids[indices],
            node_type=None if self.node_type is None else self.node_type[indices],
            cells=None if cells is None else np.append(np.argsort(indices), -1)[cells],
        )


def check_header_count(label: str, count: int, unit: str = "nodes") -> None:
    if not 0 <= count <= MAX_NODE_COUNT:
        raise InputError(f"{label} declares {count:,} {unit}. The limit is {MAX_NODE_COUNT:,}.")


def merge_frames(frames: Sequence[RawFrame]) -> RawFrame:
    """Concatenate the nodes of `frames`, the partitions of one time step.

    A field that is missing from a partition is filled with zeros.
    """
    frames = [frame for frame in frames if len(frame.position)] or frames[:1]
    if len(frames) == 1:
        return frames[0]
    if len({frame.position.shape[1] for frame in frames}) > 1:
        raise InputError(f"{frames[0].label} has partitions with different numbers of coordinates.")
    fields, notes = {}, []
    for name, template in {k: v for frame in frames for k, v in frame.fields.items()}.items():
        defaults = (np.zeros((len(f.position), template.shape[1]), template.dtype) for f in frames)
        arrays = [f.fields.get(name, zeros) for f, zeros in zip(frames, defaults, strict=True)]
        if len({array.shape[1] for array in arrays}) > 1:
            raise InputError(
                f"The partitions of {frames[0].label} have different channel counts for '{name}'."
            )
        fields[name] = np.concatenate(arrays)
        if any(name not in frame.fields for frame in frames):
            notes.append(f"'{name}' is 0 on the parts that lack it.")
    ids = [frame.ids for frame in frames if frame.ids is not None]
    source_ids = [frame.source_ids for frame in frames if frame.source_ids is not None]
    types = [np.zeros(len(f.position), int) if f.node_type is None else f.node_type for f in frames]
    width = max((frame.cells.shape[1] for frame in frames if frame.cells is not None), default=0)
    cells, cell_types, node_offset = [], [], 0
    for frame in frames:
        if frame.cells is not None and frame.cell_types is not None:
            corners = np.where(frame.cells < 0, -1, frame.cells + node_offset)
            cells.append(
                np.pad(corners, ((0, 0), (0, width - corners.shape[1])), constant_values=-1)
            )
            cell_types.append(frame.cell_types)
        node_offset += len(frame.position)
    return replace(
        frames[0],
        position=np.concatenate([frame.position for frame in frames]),
        fields=fields,
        ids=np.concatenate(ids) if len(ids) == len(frames) else None,
        node_type=np.concatenate(types),
        cells=np.concatenate(cells) if cells else None,
        cell_types=np.concatenate(cell_types) if cells else None,
        declared=merge_declared([frame.declared for frame in frames]).with_notes(*notes),
        source_ids=np.concatenate(source_ids) if len(source_ids) == len(frames) else None,
        row_counts={name: n for frame in frames for name, n in frame.row_counts.items()},
    )


def merge_parts(frames: Sequence[RawFrame], names: Sequence[str]) -> RawFrame:
    """Merge the simultaneous `frames` of separately written parts, such as a fluid and a wall.

    Parts on the same points contribute fields to one mesh. Other parts are concatenated, and each
    without node types gets a type named after it. Pass an absent part as a frame without nodes.
    """
    from simgnn.formats.assembly.parts import label_part, overlay_parts  # imports this module

    parts = overlay_parts(frames, names)
    if len(parts) == 1:
        return next(iter(parts.values()))
    has_ids = any(part.ids is not None for part in parts.values())
    frame = merge_frames([label_part(part, name, has_ids) for name, part in parts.items()])
    if len({part.cells is None for part in parts.values() if len(part.position)}) > 1:
        return frame.with_notes(
            f"The parts ({', '.join(parts)}) mix cells and particles, so the particles are mesh "
            "nodes in no cell. Set data.part to read one of them."
        )
    return frame


def merge_declared(declarations: Sequence[Declared]) -> Declared:
    """Return the first of `declarations`, with the union of all their types and notes."""
    return declarations[0].model_copy(
        update={
            "type_names": {k: v for d in declarations for k, v in d.type_names.items()},
            "prescribed_types": tuple(
                sorted({k for d in declarations for k in d.prescribed_types})
            ),
            "notes": tuple(dict.fromkeys(note for d in declarations for note in d.notes)),
        }
    )
