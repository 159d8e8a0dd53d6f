"""Read files with VTK's readers: single frames, `.pvd`, `.series` and VTKHDF."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyvista
from vtkmodules.vtkCommonCore import vtkLogger
from vtkmodules.vtkIOXML import vtkXMLPolyDataReader

from simgnn.config import DataSettings
from simgnn.data import hdf5
from simgnn.errors import InputError
from simgnn.formats.assembly.raw_frame import RawFrame, check_header_count
from simgnn.formats.isolation import limit_memory
from simgnn.formats.vtk import index as vtk_index
from simgnn.formats.vtk.blocks import Block, read_blocks, read_field_data, select_part
from simgnn.formats.vtk.cells import convert_blocks, split_timed_arrays
from simgnn.formats.vtk.index import IndexEntry

_LEGACY_COUNT = re.compile(rb"^(?:POINTS|DIMENSIONS)((?: +\d{1,30}){1,3})\s", re.M | re.I)
_XML_COUNT = re.compile(rb'NumberOf(?:Points|Cells|Verts|Polys)="\s*(\d{1,30})')
_XML_COMPONENT_COUNT = re.compile(rb'NumberOf(?:Components|Tuples)="\s*(\d{1,30})')
_XML_EXTENT = re.compile(rb'Extent="((?:\s*-?\d{1,30}\b){6})')
_MAX_EXPANSION = 10_000  # of a file in memory; LZMA compresses a constant array 7,000 times
_FATAL_WARNING = re.compile("error|unexpected|premature|fail|unable|not read", re.I)


@contextmanager
def catch_vtk_errors(path: Path) -> Iterator[None]:
    """Raise VTK's errors as `InputError`. VTK only logs them and continues with partial data."""
    verbosity = vtkLogger.GetCurrentVerbosityCutoff()
    vtkLogger.SetStderrVerbosity(vtkLogger.VERBOSITY_OFF)
    try:
        with pyvista.VtkErrorCatcher(send_to_logging=False, emit_warnings=False) as catcher:
            try:
                yield
            except InputError:
                raise
            except (ValueError, RuntimeError, TypeError, AttributeError, IndexError) as error:
                raise InputError(f"{path} cannot be read by VTK: {error}") from None
    finally:
        vtkLogger.SetStderrVerbosity(vtkLogger.ConvertToVerbosity(int(verbosity)))
    for event in catcher.events:
        if event.kind == "ERROR" or _FATAL_WARNING.search(event.alert):
            raise InputError(f"{path} cannot be read by VTK: {event.alert.strip()[:300]}")


def read_data_object(path: Path) -> pyvista.DataObject:
    return _run_reader(path)[0]


def _run_reader(path: Path) -> tuple[pyvista.DataObject, Any]:
    """Return the data in `path`, and the VTK reader that read it."""
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    if not re.fullmatch(r"\.(vt[kupirs]|vtkhdf|hdf)", path.suffix.lower()):
        raise InputError(f"{path} is listed as a frame, but is not a VTK file.")
    _check_declared_sizes(path)
    # VTK allocates what a damaged block header declares. HDF5 may keep its data in other files.
    max_bytes = (
        2**62 if "hdf" in path.suffix.lower() else 2**30 + _MAX_EXPANSION * path.stat().st_size
    )
    with catch_vtk_errors(path), limit_memory(max_bytes):
        reader = pyvista.get_reader(path, force_ext=path.suffix.lower())
        return reader.read(), reader.reader


def _check_declared_sizes(path: Path) -> None:
    """Raise on absurd sizes, which VTK allocates before it reads the values."""
    with path.open("rb") as file:
        header = file.read(8192)
    for sizes in (*_LEGACY_COUNT.findall(header), *_XML_COUNT.findall(header)):
        check_header_count(str(path), math.prod(map(int, sizes.split())))
    for extent in _XML_EXTENT.findall(header):
        bounds = itertools.batched(map(int, extent.split()), 2, strict=False)
        check_header_count(str(path), math.prod(abs(pair[-1] - pair[0]) + 1 for pair in bounds))
    for count in _XML_COMPONENT_COUNT.findall(header):
        check_header_count(str(path), int(count), "components")


def read_file_blocks(
    path: Path, names: tuple[str, ...] = (), parents: tuple[Path, ...] = ()
) -> list[Block]:
    """Return the blocks of `path`, under the block `names`. `parents` are the files that list it.

    Pieces are read one by one, since VTK's parallel readers lose the boundaries between them.
    """
    if path.suffix.lower() not in (".vtm", *vtk_index.PARALLEL_SUFFIXES):
        data, reader = _run_reader(path)
        has_seams = hasattr(reader, "GetNumberOfPieces") and reader.GetNumberOfPieces() > 1
        with catch_vtk_errors(path):
            return [replace(b, has_seams=has_seams) for b in read_blocks(str(path), data, names)]
    if path.resolve() in parents:
        raise InputError(f"{path} lists itself as a piece.")
    listing, blocks = vtk_index.read_pieces(path), []
    for file, piece_names in listing.pieces:
        if file is None:
            blocks.append(Block(np.zeros((0, 3)), path=names + piece_names))
        else:
            blocks += read_file_blocks(file, names + piece_names, (*parents, path.resolve()))
    if listing.field_data is None:
        return blocks
    with catch_vtk_errors(path):
        decoder = vtkXMLPolyDataReader(read_from_input_string=True)
        decoder.SetInputString(listing.field_data.decode())
        decoder.Update()
        time, notes = read_field_data(pyvista.wrap(decoder.GetOutput()))
    return [
        replace(block, time=block.time if time is None else time, notes=block.notes + notes)
        for block in blocks
    ]


def build_step_frame(
    path: Path, label: str, blocks: Sequence[Block], time: float | None, settings: DataSettings
) -> RawFrame:
    with catch_vtk_errors(path):
        return convert_blocks(label, select_part(blocks, settings.part), time=time)


def read_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    for time, blocks in split_timed_arrays(read_file_blocks(path)):
        label = str(path) if time is None else f"{path}, time {time:g}"
        yield build_step_frame(path, label, blocks, time, settings)


def read_indexed_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    """Yield the steps of a `.pvd` or `.series` index in the order in which they were written."""
    steps, static_entries = vtk_index.read_steps(path)
    overwritten, notes = vtk_index.find_overwritten_steps(steps), []
    if overwritten:
        notes.append(
            f"{len(overwritten)} steps are left out, since later ones overwrote their files."
        )
    steps = [step for index, step in enumerate(steps) if index not in overwritten]
    static_blocks = _read_entries(static_entries)
    # A part that a step lacks is empty there, so that the others keep their types.
    names_by_step = (dict.fromkeys(entry.name for entry in step) for step in steps)
    part_names = dict.fromkeys(name for names in names_by_step if len(names) > 1 for name in names)
    for entry, blocks in _read_steps(steps):
        names = {block.path[0] for block in blocks}
        absent = [Block(np.zeros((0, 3)), path=(name,)) for name in part_names if name not in names]
        blocks = blocks + static_blocks + absent
        frame = build_step_frame(entry.file, str(entry.file), blocks, entry.time, settings)
        yield frame.with_notes(*notes)


def _read_entries(entries: Sequence[IndexEntry]) -> list[Block]:
    return [block for entry in entries for block in read_file_blocks(entry.file, (entry.name,))]


def _read_steps(steps: Sequence[Sequence[IndexEntry]]) -> Iterator[tuple[IndexEntry, list[Block]]]:
    """Yield each step's first entry and blocks. Repeats of a time with other arrays are joined."""
    for _, repeats in itertools.groupby(steps, lambda step: step[0].time):
        first_entry, blocks, names = None, list[Block](), set[str]()
        for step in repeats:
            new_blocks = _read_entries(step)
            new_names = {name for block in new_blocks for name in block.array_names}
            if first_entry and (names & new_names or not names | new_names):
                yield first_entry, blocks
                first_entry, blocks, names = None, [], set()
            first_entry, blocks, names = (
                first_entry or step[0],
                blocks + new_blocks,
                names | new_names,
            )
        assert first_entry is not None
        yield first_entry, blocks


def read_hdf_steps(path: Path) -> Iterator[tuple[float | None, pyvista.DataObject]]:
    from vtkmodules.vtkIOHDF import vtkHDFReader

    with hdf5.open_group(path, "VTKHDF") as root:
        times = (
            hdf5.read_array(root, "Steps/Values").ravel().tolist() if "Steps/Values" in root else []
        )
        for name in {"NumberOfPoints", "NumberOfCells"} & set(root):
            check_header_count("The file", int(hdf5.read_array(root, name).max(initial=0)))
    reader = vtkHDFReader()
    reader.SetFileName(str(path))
    with catch_vtk_errors(path):
        reader.UpdateInformation()
    step_count = reader.GetNumberOfSteps()
    for step in range(max(step_count, 1)):
        with catch_vtk_errors(path):
            reader.SetStep(step)
            reader.Update()
            data = pyvista.wrap(reader.GetOutputDataObject(0))
        yield (
            times[step] if step < len(times) else reader.GetTimeValue() if step_count > 1 else None,
            data,
        )


def read_hdf_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    for step, (time, data) in enumerate(read_hdf_steps(path)):
        label = f"{path}, step {step}"
        with catch_vtk_errors(path):
            blocks = list(read_blocks(label, data))
        yield build_step_frame(path, label, blocks, time, settings)
