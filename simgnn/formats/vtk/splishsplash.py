"""Merge SPlisHSPlasH output, which has one file sequence per fluid and per rigid body."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from simgnn.data.trajectory import Declared
from simgnn.formats.assembly.file_sequences import FileSequence
from simgnn.formats.assembly.parts import label_part
from simgnn.formats.assembly.raw_frame import RawFrame, merge_frames
from simgnn.geometry.box import Box, estimate_spacing
from simgnn.geometry.cell_types import group_by_cell_type

_FLUID_PATTERN = re.compile(r"particledata_(.+)_(?:\*|\d+)\.vtk", re.IGNORECASE)
_BODY_PATTERN = re.compile(r"rb_data_(\d+)_(\d+)\.vtk", re.IGNORECASE)
_BODY_TYPE = 3
_MAX_POINTS_PER_BODY = 5_000_000


def is_body(path: Path) -> bool:
    return bool(_BODY_PATTERN.fullmatch(path.name))


def merge_sequences(
    sequences: Sequence[FileSequence],
    bodies: Sequence[Path],
    read_file: Callable[[Path], Iterator[RawFrame]],
) -> Callable[[], Iterator[RawFrame]] | None:
    """Return a reader that merges `sequences` and `bodies`, or None unless all are fluids."""
    if not all(_FLUID_PATTERN.fullmatch(sequence.pattern.name) for sequence in sequences):
        return None
    return partial(_read_frames, sequences, bodies, read_file)


def _read_frames(
    fluids: Sequence[FileSequence],
    bodies: Sequence[Path],
    read_file: Callable[[Path], Iterator[RawFrame]],
) -> Iterator[RawFrame]:
    """Yield frames of `fluids`, with prescribed particles on the surfaces of `bodies`.

    A static body has a single file.
    """
    files: dict[int, dict[float, Path]] = defaultdict(dict)  # by body and frame
    for path in bodies:
        body, number = map(int, re.findall(r"\d+", path.name))
        files[body][number] = path
    surface_samples: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    body_frames: dict[int, RawFrame] = {}
    frame_numbers = {key for sequence in fluids for key in sequence.files}
    last_number = max(frame_numbers)
    notes = [
        f"Rigid body {body} has files for frames without fluid, which are left out."
        for body, body_files in sorted(files.items())
        if len(body_files) > 1 and body_files.keys() - frame_numbers
    ]
    for frame_number in sorted(frame_numbers):
        fluid_frames = [
            _label_fluid(s, next(read_file(s.files[frame_number])))
            for s in fluids
            if frame_number in s.files
        ]
        fluid_frame = merge_frames(fluid_frames)
        for body, body_files in sorted(files.items()) if len(fluid_frame.position) > 8 else ():
            if frame_number in body_files or body not in body_frames:
                surface = next(
                    read_file(body_files.get(frame_number) or body_files[min(body_files)])
                )
                if body not in surface_samples:
                    surface_samples[body] = _sample_surface(surface, fluid_frame.position)
                body_frames[body] = _build_body_frame(
                    surface, body, *surface_samples[body], fluid_frame
                )
        frame = merge_frames([fluid_frame, *body_frames.values()])
        if frame_number == last_number:
            notes += [
                f"The rigid body rb_data_{body}_*.vtk is left out: no triangle of it could be "
                "covered with particles at the fluid's spacing and in the fluid's plane."
                for body in sorted(files)
                if body not in body_frames or not len(body_frames[body].position)
            ]
        yield replace(frame, step=frame_number).with_notes(*notes)


def _label_fluid(sequence: FileSequence, frame: RawFrame) -> RawFrame:
    """Set the fluid's node type and offset its identifiers, which restart in each fluid."""
    name = _FLUID_PATTERN.sub(r"\1", sequence.pattern.name)
    frame = label_part(replace(frame, node_type=None), name, needs_ids=False)
    return replace(frame, source_ids=None)


def _sample_surface(
    surface: RawFrame, fluid_position: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:  # each [points, 3]
    """Sample `surface` at the particle spacing; return corner indices and barycentric weights.

    In 2D, only the samples in the plane of `fluid_position` are returned.
    """
    spacing = estimate_spacing(Box.open(fluid_position.shape[1]).build_tree(fluid_position))
    corners, weights = [np.zeros((0, 3), int)], [np.zeros((0, 3))]
    if surface.cells is not None and surface.cell_types is not None and spacing:
        triangles = np.concatenate([
            cells[:, cell_type.simplices].reshape(-1, 3) if cell_type.dim == 2 else corners[0]
            for cell_type, cells in group_by_cell_type(surface.cells, surface.cell_types)
        ])  # fmt: skip
        points = surface.position[triangles]
        max_edge_length = np.linalg.norm(points - np.roll(points, 1, 1), axis=2).max(1)
        subdivision_counts = np.ceil(2 * max_edge_length / spacing).clip(1, None)
        subdivision_counts = np.ceil(
            subdivision_counts
            * min(1, (_MAX_POINTS_PER_BODY / np.square(subdivision_counts).sum(initial=1)) ** 0.5)
        ).astype(int)
        for count in np.unique(subdivision_counts).tolist():
            high, low = np.tril_indices(count + 1)
            lattice = np.column_stack([count - high, high - low, low]) / count
            corners.append(triangles[subdivision_counts == count].repeat(len(lattice), 0))
            weights.append(np.tile(lattice, ((subdivision_counts == count).sum(), 1)))
    all_corners, all_weights = np.concatenate(corners), np.concatenate(weights)
    position = np.einsum("pk,pka->pa", all_weights, surface.position[all_corners])
    flat_axes = np.ptp(fluid_position, axis=0) == 0
    in_plane_indices = np.flatnonzero(
        (np.abs(position - fluid_position[0])[:, flat_axes] < spacing / 2).all(1)
    )
    voxels = np.round(position[in_plane_indices][:, ~flat_axes] / (spacing or 1.0))
    indices = in_plane_indices[np.unique(voxels, axis=0, return_index=True)[1]]
    return all_corners[indices], all_weights[indices]


def _build_body_frame(
    surface: RawFrame, body: int, corners: np.ndarray, weights: np.ndarray, fluid_frame: RawFrame
) -> RawFrame:
    position = np.einsum("pk,pka->pa", weights, surface.position[corners])
    position = np.where(
        np.ptp(fluid_frame.position, axis=0) == 0, fluid_frame.position[0], position
    )
    declared = Declared(prescribed_types=(_BODY_TYPE,), type_names={_BODY_TYPE: "rigid body"})
    return RawFrame(
        surface.label,
        position.astype(fluid_frame.position.dtype),
        ids=np.arange(len(position)) - (body + 1 << 32),
        node_type=np.full(len(position), _BODY_TYPE),
        declared=declared.with_notes(
            "Rigid bodies are covered with particles that follow their data.",
            *(f"The rigid bodies' array '{name}' is left out." for name in surface.fields),
        ),
    )
