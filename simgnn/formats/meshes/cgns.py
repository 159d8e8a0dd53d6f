"""Read CGNS. Zones are joined, and boundary conditions and families become node types.

VTK builds the cells. It also supplies the solutions and boundaries of the older ADF layout.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyvista
from vtkmodules.vtkIOCGNSReader import vtkCGNSReader

from simgnn.config import DataSettings
from simgnn.data import hdf5
from simgnn.errors import InputError
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.meshes.cgns_solutions import ZoneSteps, read_arrays, read_location
from simgnn.formats.meshes.cgns_tree import (
    check_zone_counts,
    iterate_children,
    read_boundaries,
    read_data,
)
from simgnn.formats.meshes.mesh_parts import describe_omitted
from simgnn.formats.meshes.part_matching import Block, read_joined_frames
from simgnn.formats.vtk.files import catch_vtk_errors

_UNREAD_LABELS = (
    "DiscreteData_t", "ZoneSubRegion_t", "RigidGridMotion_t", "ArbitraryGridMotion_t",
    "ParticleZone_t", "IntegralData_t", "ConvergenceHistory_t", "UserDefinedData_t",
)  # fmt: skip
_COORDINATE_NAMES = ("CoordinateX", "CoordinateY", "CoordinateZ")
_ADF_NOTE = (
    "An ADF file is read as far as VTK supports it: some boundaries and solutions may be left out. "
    "Convert it to HDF5 with `cgnsconvert -h` to have all of them read or named."
)


def read_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    if not h5py.is_hdf5(path):
        yield from _read_adf_frames(path, settings)
        return
    with hdf5.open_group(path) as root:
        try:
            yield from _read_hdf5_frames(path, root, settings)
        except KeyError as error:  # how h5py reports a damaged node
            raise InputError(f"{path} cannot be read as HDF5: {error}") from None


def _read_adf_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    with catch_vtk_errors(path):
        reader = _open_reader(path)
        reader.EnableAllPointArrays()
        reader.EnableAllCellArrays()
        reader.SetLoadBndPatch(True)
        reader.UpdateInformation()
        times = reader.GetOutputInformation(0).Get(reader.GetExecutive().TIME_STEPS()) or [0.0]

    def read_blocks(step: int) -> tuple[list[Block], list[str]]:
        reader.UpdateTimeStep(times[step])
        return list(_iterate_blocks(reader)), [_ADF_NOTE]

    return read_joined_frames(path, times, read_blocks, settings)


def _read_hdf5_frames(path: Path, root: h5py.Group, settings: DataSettings) -> Iterator[RawFrame]:
    with catch_vtk_errors(path):
        bases = dict(iterate_children(root, "CGNSBase_t"))
        zones = {
            (base_name, name): zone
            for base_name, base in bases.items()
            for name, zone in iterate_children(base, "Zone_t")
        }
        for zone in zones.values():
            check_zone_counts(zone)
        steps = {key: ZoneSteps.from_zone(zone) for key, zone in zones.items()}
        boundaries = {key: list(read_boundaries(zone)) for key, zone in zones.items()}
        times = _read_times(bases, list(steps.values()))
        reader = _open_reader(path)
        reader.DisableAllPointArrays()
        reader.DisableAllCellArrays()
        reader.Update()
        meshes = list(_iterate_blocks(reader))
    nodes = (*bases.values(), *zones.values())
    notes = describe_omitted(
        "as CGNS nodes that are not read",
        [name for node in nodes for name, _ in iterate_children(node, *_UNREAD_LABELS)]
        + [name for zone_steps in steps.values() for name in zone_steps.unread_names],
    )

    def read_blocks(step: int) -> tuple[list[Block], list[str]]:
        blocks = []
        for mesh in meshes:
            base_name, zone_name = mesh.aliases
            grid = _apply_step(mesh.data, steps[base_name, zone_name], step)
            blocks.append(replace(mesh, data=grid))
            blocks += [
                Block(name, pyvista.PolyData(grid.points[nodes]), is_boundary=True)
                for name, nodes in boundaries[base_name, zone_name]
            ]
        return blocks, [*notes]

    return read_joined_frames(path, times, read_blocks, settings)


def _read_times(bases: dict[str, h5py.Group], zones: list[ZoneSteps]) -> list[float | None]:
    """Return the time of each step, or a None for each if the file has no times."""
    series = {
        tuple(read_data(array).ravel().tolist())
        for base in bases.values()
        for _, steps in iterate_children(base, "BaseIterativeData_t")
        for name, array in iterate_children(steps, "DataArray_t")
        if name == "TimeValues"
    }
    counts = {len(nodes) for zone in zones for nodes in (zone.solutions, zone.grids)} - {0, 1}
    if len(series) > 1 or len(counts | {len(times) for times in series if counts}) > 1:
        raise InputError("The zones and TimeValues do not have the same steps.")
    step_count = max(counts, default=1)
    # A file with one solution and many times holds the last state of a run.
    return list(series.pop()[-step_count:]) if series else [None] * step_count


def _apply_step(mesh: Any, zone: ZoneSteps, step: int) -> Any:
    """Return a copy of `mesh` with the coordinates and arrays of `step`."""
    grid = mesh.copy()
    if zone.grids:
        arrays = read_arrays(zone.grids[min(step, len(zone.grids) - 1)], grid.n_points)
        if not arrays.keys() <= set(_COORDINATE_NAMES):
            raise InputError(f"A moving grid requires Cartesian coordinates, not {list(arrays)}.")
        zeros = np.zeros(grid.n_points)
        grid.points = np.stack([arrays.get(name, zeros) for name in _COORDINATE_NAMES], 1)
    for solution in zone.solutions[min(step, len(zone.solutions) - 1)]:
        if read_location(solution) == "Vertex":
            grid.point_data.update(read_arrays(solution, grid.n_points))
        else:
            grid.cell_data.update(read_arrays(solution, grid.n_cells))
    return grid


def _open_reader(path: Path) -> Any:
    reader = vtkCGNSReader()
    reader.SetFileName(str(path))
    reader.UpdateInformation()
    reader.EnableAllBases()
    reader.EnableAllFamilies()
    return reader


def _iterate_blocks(reader: Any) -> Iterator[Block]:
    """Yield each zone, with its base name and zone name as aliases, and any patches."""
    output: Any = pyvista.wrap(reader.GetOutput())
    for base_name, base in zip(output.keys(), output, strict=True):
        for index, zone in enumerate(base or ()):
            patches: Any = None
            if isinstance(zone, pyvista.MultiBlock):
                patches, zone = zone.get("Patches"), zone["Internal"]
            if zone is None:
                continue
            # Zones are usually partitions, so only their families and bases are distinguished.
            aliases = base_name, base.get_block_name(index)
            yield Block(_get_family(base, index) or base_name, zone.copy(), aliases)
            for k, patch in enumerate(patches or ()):
                if patch is not None:
                    name = _get_family(patches, k) or patches.get_block_name(k)
                    yield Block(name, pyvista.PolyData(patch.points.copy()), is_boundary=True)


def _get_family(blocks: Any, index: int) -> str | None:
    return blocks.GetMetaData(index).Get(vtkCGNSReader.FAMILY())
