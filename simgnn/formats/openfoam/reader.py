"""Read a region or a particle cloud of an OpenFOAM case, with one VTK reader per processor."""

from bisect import bisect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkIOGeometry import vtkOpenFOAMReader

from simgnn.config import DataSettings
from simgnn.errors import InputError
from simgnn.formats.assembly.columns import build_frame
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.openfoam.case import Part, TimeStep, list_meshes, list_times, select_frames
from simgnn.formats.openfoam.files import check_cell_labels, link_initial_case
from simgnn.formats.openfoam.mesh import NodeMesh, Piece, build_node_mesh, read_arrays
from simgnn.formats.vtk.files import catch_vtk_errors
from simgnn.formats.vtk.topology import unpack_cell_array

_PARTICLE_FILES = {"positions", "coordinates", "origId", "origProcId"}  # used, but not as fields
_BARYCENTRIC_HINT = (
    "VTK does not read barycentric particle coordinates. Run foamToVTK in the case, and import its "
    "VTK/lagrangian directory."
)


def read_frames(case: Path, settings: DataSettings) -> Iterator[RawFrame]:
    """Yield each complete time step of the part that `settings.part` selects."""
    part, steps, notes = select_frames(case, settings.part, frozenset(settings.ignore or ()))
    # The first time is not counted, so that its fields are kept if it turns out to be unreadable.
    names = frozenset.intersection(*(step.names for step in steps[1:] or steps))
    if rare_names := sorted({name for step in steps for name in step.names} - names):
        notes.append(f"Left out, since only some times have them: {', '.join(rare_names)}.")
    reader = _PartReader(case, part, names)
    previous = None  # yielded one step late, so that it can carry a note on the last time
    for step in steps:
        try:
            frame = reader.read_frame(step)
            lost_names = previous.fields.keys() - frame.fields.keys() if previous else ()
            if lost_names and len(frame.position):
                raise InputError(f"In {frame.label}, '{min(lost_names)}' is empty or damaged.")
        except InputError as error:
            # Time 0 is handwritten, and may have directives that only OpenFOAM can expand. The
            # last time is truncated if the solver was stopped while it wrote.
            is_initial = step.time == 0 and step is steps[0] and len(steps) > 1
            if not is_initial and not (step is steps[-1] and previous):
                raise
            notes.append(f"Time {step.time:g} is left out. {error}".replace(str(case), case.name))
            continue
        if previous:
            yield replace(previous, declared=previous.declared.with_notes(*notes))
        previous = frame
    assert previous
    yield replace(previous, declared=previous.declared.with_notes(*notes))


class _PartReader:
    def __init__(self, case: Path, part: Part, names: frozenset[str]) -> None:
        self.case, self.part, self.names = case, part, names
        self.open_reader, self.list_meshes = cache(_open_reader), cache(list_meshes)
        self.check_cell_labels = cache(check_cell_labels)
        self.mesh: NodeMesh | None = None
        self.topology: list[np.ndarray] = []

    def read_frame(self, step: TimeStep) -> RawFrame:
        meshes = self._find_mesh_directories(step)
        for mesh in meshes:
            self.check_cell_labels(mesh)
        try:
            return self._convert_step(step, map(self.open_reader, step.pieces))
        except InputError as error:
            if self.part.cloud and "positions" in str(error):
                raise InputError(f"{error} {_BARYCENTRIC_HINT}") from None
            if step.time != 0 or self.part.cloud or not step.names:
                raise
            # VTK needs an entry for every patch, which handwritten fields leave to OpenFOAM.
            with TemporaryDirectory() as directory, suppress(InputError):
                mirrors = [Path(directory, str(index)) for index in range(len(step.pieces))]
                for piece, mirror, mesh in zip(step.pieces, mirrors, meshes, strict=True):
                    field_directory = list_times(piece)[0].name / self.part.subdirectory
                    fields = [field_directory / name for name in self.names & step.names]
                    link_initial_case(piece, mirror, fields, mesh)
                return self._convert_step(step, map(_open_reader, mirrors))
            raise error

    def _convert_step(self, step: TimeStep, readers: Iterable[Any]) -> RawFrame:
        label = f"{self.case}, time {step.time:g}"
        if self.part.cloud and "positions" not in step.names:
            raise InputError(f"In {label}, the cloud has no positions file.")
        with catch_vtk_errors(Path(label)):
            outputs = [self._read_blocks(reader, step) for reader in readers]
        if self.mesh is None or not self.part.cloud:
            pieces = self._update_mesh(label, step, outputs)
        assert self.mesh is not None
        if self.part.cloud:
            frame, used_names = _convert_cloud(label, outputs, self.part.cloud)
            frame = replace(frame, bounds=self.mesh.bounds, periodic=self.mesh.periodic)
            if "origId" in self.names - step.names:  # OpenFOAM numbers initial particles in order
                frame = replace(frame, ids=np.arange(len(frame.position)))
        else:
            frame = self.mesh.convert_frame(label, pieces)
            used_names = set(frame.fields)
        unread_names = sorted(self.names & step.names - used_names)
        if unread_names and len(frame.position):
            kind = "particle" if self.part.cloud else "cell or point"
            note = f"Left out, since they are not {kind} fields: {', '.join(unread_names)}."
            frame = replace(frame, declared=frame.declared.with_notes(note))
        return replace(frame, time=step.time)

    def _read_blocks(self, reader: Any, step: TimeStep) -> dict[str, Any]:
        """Return VTK's data sets by path, such as `internalMesh` or `boundary/inlet`."""
        # Patches and fields can appear at any time, and must be listed before they are selected.
        reader.SetTimeValue(step.time)
        reader.MakeMetaDataAtTimeStep(False)
        region, cloud = self.part.region, self.part.cloud
        prefix = f"/{region}/" if region else ""
        cloud_name, needs_mesh = f"{prefix}lagrangian/{cloud}", self.mesh is None or not cloud
        for name in map(reader.GetPatchArrayName, range(reader.GetNumberOfPatchArrays())):
            is_mesh = name == f"{prefix}internalMesh" or name.startswith(f"{prefix}patch/")
            reader.SetPatchArrayStatus(name, name == cloud_name or (is_mesh and needs_mesh))
        for selection, is_used in (
            (reader.GetCellDataArraySelection(), not cloud),
            (reader.GetPointDataArraySelection(), not cloud),
            (reader.GetLagrangianDataArraySelection(), bool(cloud)),
        ):
            for name in map(selection.GetArrayName, range(selection.GetNumberOfArrays())):
                selection.SetArraySetting(name, is_used and name in self.names)
        reader.UpdateTimeStep(step.time)
        root = f"{region or 'defaultRegion'}/"
        return {path.removeprefix(root): b for path, b in _iterate_blocks(reader.GetOutput())}

    def _update_mesh(
        self, label: str, step: TimeStep, outputs: list[dict[str, Any]]
    ) -> list[Piece]:
        """Rebuild `mesh` if the cells have changed."""
        pieces, topology = [], []
        for directory, blocks in zip(step.pieces, outputs, strict=True):
            grid = blocks.get("internalMesh")
            if grid is None or not grid.GetNumberOfCells():
                raise InputError(f"{directory} has no cells at time {step.time:g}.")
            patches = {
                path.removeprefix("boundary/"): block
                for path, block in blocks.items()
                if path.startswith("boundary/") and block.GetNumberOfCells()
            }
            pieces.append(Piece(grid, patches))
            topology += [unpack_cell_array(grid.GetCells())[1], np.array(grid.GetNumberOfPoints())]
            topology += [unpack_cell_array(patch.GetPolys())[1] for patch in patches.values()]
        if len(topology) != len(self.topology) or not all(
            map(np.array_equal, topology, self.topology, strict=True)
        ):
            directories = self._find_mesh_directories(step)
            self.mesh, self.topology = build_node_mesh(label, pieces, directories), topology
        return pieces

    def _find_mesh_directories(self, step: TimeStep) -> list[Path]:
        meshes = self.list_meshes(step.pieces[0], self.part.region)
        instance = meshes[bisect(meshes, step.time, key=lambda entry: entry[0]) - 1][1]
        return [directory / instance for directory in step.pieces]


def _open_reader(directory: Path) -> Any:
    reader = vtkOpenFOAMReader()
    reader.SetFileName(str(directory / "case.foam"))  # only its directory is used
    reader.CreateCellToPointOff()
    reader.UpdateInformation()
    return reader


def _iterate_blocks(data: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for index in range(data.GetNumberOfBlocks()):
        block, path = data.GetBlock(index), prefix + data.GetMetaData(index).Get(data.NAME())
        if block is not None and block.IsA("vtkMultiBlockDataSet"):
            yield from _iterate_blocks(block, f"{path}/")
        elif block is not None:
            yield path, block


def _convert_cloud(
    label: str, outputs: list[dict[str, Any]], name: str
) -> tuple[RawFrame, set[str]]:
    """Return the particles of all processors, and the names of the files that were used."""
    path = f"lagrangian/{name}"
    clouds = [b[path] for b in outputs if path in b and b[path].GetNumberOfPoints()]
    if not clouds:
        return RawFrame(label, np.zeros((0, 3))), set()
    tables = [read_arrays(cloud.GetPointData()) for cloud in clouds]
    arrays = {
        k: np.concatenate([t[k] for t in tables]) for k in tables[0] if all(k in t for t in tables)
    }
    used_names, attributes = _PARTICLE_FILES | arrays.keys(), {}
    if "origId" in arrays:  # which each processor counts from 0
        processors = arrays.pop("origProcId", np.zeros(1)).astype(np.int64)
        attributes["ids"] = ((processors << 32) + arrays.pop("origId").astype(np.int64)).ravel()
    position = np.concatenate([vtk_to_numpy(cloud.GetPoints().GetData()) for cloud in clouds])
    return build_frame(label, arrays, position, **attributes), used_names
