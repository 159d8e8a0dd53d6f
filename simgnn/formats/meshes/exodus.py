"""Read Exodus II with VTK's IOSS reader. Element blocks and sets become node types.

VTK's older Exodus reader rounds coordinates to float32, and makes vectors of tensor components.
"""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyvista
from scipy.io import netcdf_file
from vtkmodules.vtkIOIOSS import vtkIOSSReader

from simgnn.config import DataSettings
from simgnn.data import hdf5
from simgnn.errors import InputError
from simgnn.formats.assembly.raw_frame import RawFrame, check_header_count
from simgnn.formats.meshes.exodus_files import find_segments
from simgnn.formats.meshes.mesh_parts import (
    Part,
    build_mesh_frame,
    check_connectivity,
    describe_omitted,
    get_node_sets,
    select_part_names,
)
from simgnn.formats.vtk.files import catch_vtk_errors

_SETS = {"node set": vtkIOSSReader.NODESET, "side set": vtkIOSSReader.SIDESET}
_UNREAD_ENTITIES = {
    "edge block": vtkIOSSReader.EDGEBLOCK,
    "face block": vtkIOSSReader.FACEBLOCK,
    "edge set": vtkIOSSReader.EDGESET,
    "face set": vtkIOSSReader.FACESET,
    "element set": vtkIOSSReader.ELEMENTSET,
}
_INTERNAL_ARRAYS = ("ids", "object_id")


def read_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    """Yield the undeformed mesh at each time. The assembly applies any displacement."""
    for pieces in find_segments(path):
        yield from _read_segment(pieces, settings)


def _read_segment(pieces: Sequence[Path], settings: DataSettings) -> Iterator[RawFrame]:
    path, piece_times = pieces[0], [_read_times(piece) for piece in pieces]
    with catch_vtk_errors(path):
        reader = _open_reader(pieces)
        block_names, notes = _select_entities(reader, settings)
    times = _select_times(path, reader, piece_times, notes)
    set_ids = None
    for step, time in enumerate(times):
        label = str(path) if len(times) == 1 else f"{path}, step {step + 1}"
        with catch_vtk_errors(path):
            reader.UpdateTimeStep(time or 0.0)
            blocks = list(_iterate_grids(reader, reader.ELEMENTBLOCK))
            if not blocks:
                raise InputError(f"{label} has no elements in: {', '.join(block_names)}.")
            if set_ids is None:
                set_ids = [
                    (name, _get_node_ids(label, grid))
                    for entity_type in _SETS.values()
                    for name, grid in _iterate_grids(reader, entity_type)
                ]
                for entity_type in _SETS.values():
                    reader.GetEntitySelection(entity_type).DisableAllArrays()
            # Identifiers join the blocks and pieces, since touching bodies have coincident nodes.
            block_ids = [_get_node_ids(label, grid) for _, grid in blocks]
            ids, parts = np.unique(np.concatenate(block_ids)), []
            for (name, grid), grid_ids in zip(blocks, block_ids, strict=True):
                check_connectivity(label, grid)
                for arrays in (grid.GetPointData(), grid.GetCellData()):
                    for array_name in _INTERNAL_ARRAYS:
                        arrays.RemoveArray(array_name)
                parts.append(Part(name, grid, np.searchsorted(ids, grid_ids)))
            node_sets = get_node_sets(parts)
            for name, members in set_ids:
                nodes = np.searchsorted(ids, members).clip(max=len(ids) - 1)
                node_sets.append((name, nodes[ids[nodes] == members]))
            frame = build_mesh_frame(label, parts, node_sets, notes, ids=ids, time=time)
        yield frame


def _read_times(path: Path) -> np.ndarray | None:
    """Return the times in the order of the file, or None for CDF-5, which SciPy cannot read.

    This also rejects a truncated file, whose missing values the netCDF library would read as 0.
    """
    if h5py.is_hdf5(path):
        with hdf5.open_group(path) as root:
            for name in {"num_nodes", "num_elem"} & set(root):
                check_header_count(str(path), hdf5.get_dataset(root, name).size)
            return hdf5.read_array(root, "time_whole") if "time_whole" in root else np.zeros(0)
    with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
        if stream.read(4) == b"CDF\x05":
            return None
        stream.seek(0)
        try:
            variables = netcdf_file(stream, mmap=True).variables
        except ValueError, TypeError, LookupError, OverflowError, MemoryError:
            raise InputError(f"{path} is truncated, or its netCDF header is invalid.") from None
        return np.array(variables["time_whole"].data if "time_whole" in variables else [], float)


def _select_times(
    path: Path, reader: Any, piece_times: Sequence[np.ndarray | None], notes: list[str]
) -> Sequence[float | None]:
    """Return the times to request from `reader`, which sorts them and identifies a step by time."""
    known_times = reader.GetOutputInformation(0).Get(reader.GetExecutive().TIME_STEPS()) or ()
    series = [np.ravel(known_times if times is None else times) for times in piece_times]
    times = min(series, key=len)
    if not np.isfinite(times).all() or any(
        (other[: len(times)] != times).any() for other in series
    ):
        raise InputError(f"{path} has a time that is not finite, or differs between the pieces.")
    distinct_times = times[np.diff(times, prepend=np.nan) != 0].tolist()
    if len(set(distinct_times)) < len(distinct_times):
        raise InputError(f"{path} returns to an earlier time, so it holds more than one run.")
    complete_times = set(known_times)
    selected_times = [time for time in distinct_times if time in complete_times]
    if omitted_count := max(map(len, series)) - len(selected_times):
        notes.append(
            f"{omitted_count} steps of {path.name} are left out, since they repeat the preceding "
            "time or are incomplete."
        )
    return selected_times or [None]


def _open_reader(pieces: Sequence[Path]) -> Any:
    reader = vtkIOSSReader()
    for piece in pieces:
        reader.AddFileName(str(piece))
    reader.SetDatabaseTypeOverride("exodus")
    reader.ScanForRelatedFilesOff()
    reader.ApplyDisplacementsOff()
    reader.ReadQAAndInformationRecordsOff()
    for name in (
        "LOWER_CASE_VARIABLE_NAMES",
        "LOWER_CASE_DATABASE_NAMES",
        "ENABLE_FIELD_RECOGNITION",
    ):
        reader.AddProperty(name, "off")
    reader.UpdateInformation()
    return reader


def _list_names(selection: Any) -> list[str]:
    return [selection.GetArrayName(index) for index in range(selection.GetNumberOfArrays())]


def _select_entities(reader: Any, settings: DataSettings) -> tuple[list[str], list[str]]:
    """Enable what is read. Return the names of the selected blocks, and notes on the rest."""
    blocks = reader.GetElementBlockSelection()
    names = select_part_names(_list_names(blocks), settings)
    blocks.DisableAllArrays()
    for name in names:
        blocks.EnableArray(name)
    notes = describe_omitted(
        "since data.part selects other blocks", (n for n in _list_names(blocks) if n not in names)
    )
    notes += describe_omitted("as global variables", _list_names(reader.GetGlobalFieldSelection()))
    reader.GetGlobalFieldSelection().DisableAllArrays()
    for entity_type in (reader.NODEBLOCK, reader.ELEMENTBLOCK):
        reader.GetFieldSelection(entity_type).EnableAllArrays()
    reader.GetElementBlockFieldSelection().DisableArray("attribute")  # a copy of the named ones
    for description, entity_type in _SETS.items():
        fields = reader.GetFieldSelection(entity_type)
        notes += describe_omitted(f"as {description} variables", _list_names(fields))
        fields.DisableAllArrays()
        reader.GetEntitySelection(entity_type).EnableAllArrays()
    for description, entity_type in _UNREAD_ENTITIES.items():
        entities = reader.GetEntitySelection(entity_type)
        notes += describe_omitted(f"as {description}s", _list_names(entities))
        entities.DisableAllArrays()
    return names, notes


def _iterate_grids(reader: Any, entity_type: int) -> Iterator[tuple[str, Any]]:
    """Yield the name and a shallow copy of each piece of each entity of `entity_type`."""
    output = reader.GetOutputDataObject(0)
    assembly = output.GetDataAssembly()
    node = assembly.FindFirstNodeWithName(reader.GetDataAssemblyNodeNameForEntityType(entity_type))
    for index in assembly.GetDataSetIndices(node) if node >= 0 else ():
        for partition in range(output.GetNumberOfPartitions(index)):
            grid = output.GetPartitionAsDataObject(index, partition)
            if grid is not None and grid.GetNumberOfPoints():
                yield (
                    output.GetMetaData(index).Get(output.NAME()),
                    pyvista.wrap(grid).copy(deep=False),
                )


def _get_node_ids(label: str, grid: Any) -> np.ndarray:
    ids = np.array(grid.point_data["ids"])
    if len(np.unique(ids)) < len(ids):
        raise InputError(f"{label} gives several nodes one identifier in node_num_map.")
    return ids
