"""Write a trajectory for ParaView, as VTKHDF or as a `.pvd` with a directory of `.vtu` files.

The file embeds a JSON manifest, from which `paraview_reader` reconstructs the trajectory exactly.
"""

import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import numpy as np
import pydantic

from simgnn.atomic_write import write_atomically
from simgnn.console import log
from simgnn.data import hdf5
from simgnn.data.lazy_array import read_frames_clamped
from simgnn.data.trajectory import NODE_ARRAYS, Declared, Trajectory
from simgnn.errors import InputError
from simgnn.printable import escape_unprintable

MANIFEST_ATTRIBUTE = "simgnn"  # on the root of either format
_VTK_VERTEX = 1
_FORBIDDEN_PATTERN = re.compile(r"[/.\t\n]")  # in the array names of VTKHDF or of XML


class SeriesSpec(pydantic.BaseModel):
    """A series' VTK array name, and its shape and dtype before padding for ParaView."""

    array: str
    frames: int
    channels: int
    dtype: str


class Manifest(pydantic.BaseModel, ser_json_inf_nan="constants"):
    dt: float
    declared: Declared
    first_predicted: int | None
    small: dict[str, list]  # `Trajectory.bounds`, `periodic` and `walls`
    parameters: dict[str, float | list]
    totals: dict[str, list] = {}
    series: dict[str, SeriesSpec]  # by dataset path in the native file
    cells: tuple[int, bool] | None  # the array's width, and whether `cell_types` was set


@dataclass(frozen=True, eq=False)
class GridStep:
    points: np.ndarray  # [points, 3]
    arrays: dict[str, np.ndarray]  # each [points, channels]
    corners: np.ndarray  # the concatenated node indices of all cells
    offsets: np.ndarray  # [cells + 1]
    types: np.ndarray  # [cells]


def export_trajectory(trajectory: Trajectory, path: Path, on_frame: Callable[[int], None]) -> None:
    writers = {".vtkhdf": _write_hdf, ".pvd": _write_pvd}
    if path.suffix.lower() not in writers:
        raise InputError(f"{path} must end in .vtkhdf or .pvd.")
    series = _collect_series(trajectory)
    for name in trajectory.pairs:
        log.warning("The pair output '%s' is not exported.", name)

    def iterate_steps() -> Iterator[GridStep]:
        yield from (
            _build_step(trajectory, series, frame, on_frame) for frame in range(trajectory.frames)
        )

    try:
        manifest = _build_manifest(trajectory, series).model_dump_json(ensure_ascii=True)
    except ValueError as error:
        raise InputError(f"A name or a note is not valid Unicode text: {error}") from None
    writers[path.suffix.lower()](path, iterate_steps(), trajectory.dt, manifest)


def _collect_series(trajectory: Trajectory) -> dict[str, tuple[str, np.ndarray]]:
    """Map each native dataset path to a VTK array name and values, [frames, nodes, channels]."""
    series = {f"fields/{name}": (name, values) for name, values in trajectory.fields.items()}
    series["position"] = "position", trajectory.position
    for name in NODE_ARRAYS:
        if (values := getattr(trajectory, name)) is not None:
            series[name] = name, values.reshape(1, trajectory.nodes, -1)
    reference = trajectory.reference
    for prefix, name_prefix, source in (("", "", trajectory), ("reference/", "true_", reference)):
        if source is not None and source.alive is not None:
            series[f"{prefix}alive"] = f"{name_prefix}alive", source.alive[..., None]
    if reference is not None:
        series["reference/position"] = "true_position", reference.position
        series |= {f"reference/fields/{k}": (f"true_{k}", v) for k, v in reference.fields.items()}
    used_names = {"vtkGhostType"}  # VTK would hide points by its values
    for key, (name, values) in series.items():
        name = _FORBIDDEN_PATTERN.sub("_", escape_unprintable(name)) or "_"
        while name in used_names:
            name += "_"
        used_names.add(name)
        series[key] = name, values
    return series


def _build_manifest(trajectory: Trajectory, series: dict[str, tuple[str, np.ndarray]]) -> Manifest:
    box = {name: getattr(trajectory, name) for name in ("bounds", "periodic", "walls")}
    cells = trajectory.cells
    return Manifest(
        dt=trajectory.dt,
        declared=trajectory.declared,
        first_predicted=trajectory.first_predicted,
        small={name: values.tolist() for name, values in box.items() if values is not None},
        parameters={name: values.tolist() for name, values in trajectory.parameters.items()},
        totals={
            f"{prefix}{name}": values.tolist()
            for prefix, source in (("/", trajectory), ("reference/", trajectory.reference))
            for name, values in (source.totals if source else {}).items()
        },
        series={
            key: SeriesSpec(array=name, frames=len(v), channels=v.shape[2], dtype=v.dtype.name)
            for key, (name, v) in series.items()
        },
        cells=None if cells is None else (cells.shape[1], trajectory.cell_types is not None),
    )


def _build_step(
    trajectory: Trajectory,
    series: dict[str, tuple[str, np.ndarray]],
    frame: int,
    on_frame: Callable[[int], None],
) -> GridStep:
    """Build the grid of `frame`, with vectors padded to 3D in the source's axes.

    After the reference's last frame, the reference and error arrays are NaN.
    """
    axis, plane_offset = trajectory.declared.flat or (2, 0.0)
    reference = trajectory.reference
    has_reference = reference is not None and frame < reference.frames
    frame_values = {key: read_frames_clamped(values, frame) for key, (_, values) in series.items()}
    arrays: dict[str, np.ndarray] = {}
    for key, (name, _) in series.items():
        values = frame_values[key]
        values = values.astype(np.uint8) if values.dtype == bool else values
        if key.startswith("reference/") and values.dtype.kind == "f":
            values = values if has_reference else np.full_like(values, np.nan)
            predicted = frame_values.get(key.removeprefix("reference/"))
            if predicted is not None and predicted.shape == values.shape:
                residual = (
                    trajectory.box.compute_offset(predicted, values)
                    if key == "reference/position"
                    else predicted - values
                )
                arrays.setdefault(
                    f"error_{name.removeprefix('true_')}", _pad_vectors(residual, axis, 0)
                )
        is_position = key in ("position", "rest_position", "reference/position")
        arrays[name] = _pad_vectors(values, axis, plane_offset if is_position else 0)
    points = arrays.pop(series["position"][0])
    if trajectory.cells is None:  # an inactive particle has no vertex, so it is not drawn
        corners = (
            np.flatnonzero(frame_values["alive"])
            if "alive" in frame_values
            else np.arange(len(points))
        )
        corner_counts, types = np.ones(len(corners), int), np.full(len(corners), _VTK_VERTEX)
    else:
        cells, types = trajectory.cells, trajectory.shapes
        corners, corner_counts = cells[cells >= 0], (cells >= 0).sum(1)
    on_frame(frame + 1)
    offsets = np.append(0, corner_counts.cumsum())
    return GridStep(points, arrays, corners.astype(np.int64), offsets, types.astype(np.uint8))


def _pad_vectors(values: np.ndarray, axis: int, plane_offset: float) -> np.ndarray:
    """Insert `plane_offset` at `axis` if `values`, [nodes, channels], has two channels."""
    values = values.astype(np.float32) if values.dtype == np.float16 else values
    return np.insert(values, axis, plane_offset, axis=1) if values.shape[1] == 2 else values


def _write_hdf(path: Path, steps: Iterator[GridStep], dt: float, manifest: str) -> None:
    """Concatenate `steps` in VTKHDF. An array equal to the previous step's reuses its offset."""
    with hdf5.create_file(path) as (file, check_write_errors):
        file.attrs[MANIFEST_ATTRIBUTE] = manifest
        root = file.create_group("VTKHDF")
        root.attrs["Version"], root.attrs["Type"] = (2, 0), np.bytes_("UnstructuredGrid")
        previous: dict[str, tuple[np.ndarray, int]] = {}
        step_offsets: dict[str, list[float]] = {}

        def append_rows(name: str, values: np.ndarray, is_repeat: bool | None = None) -> int:
            """Append `values` to the dataset `name` unless they repeat; return their row offset."""
            if name not in previous:
                row_shape = values.shape[1:]
                chunks = (min(max(len(values), 1024), 2**16), *row_shape)
                root.create_dataset(
                    name, (0, *row_shape), values.dtype, maxshape=(None, *row_shape), chunks=chunks
                )
            elif np.array_equal(values, previous[name][0]) if is_repeat is None else is_repeat:
                return previous[name][1]
            dataset, start = root[name], len(root[name])
            dataset.resize(start + len(values), axis=0)
            dataset[start:] = values
            previous[name] = values, start
            return start

        for index, step in enumerate(steps):
            check_write_errors()
            has_same_cells = index > 0 and np.array_equal(step.corners, previous["Connectivity"][0])
            sizes = len(step.points), len(step.types), len(step.corners)
            for name, size in zip(("Points", "Cells", "ConnectivityIds"), sizes, strict=True):
                partition_offset = append_rows(f"NumberOf{name}", np.array([size]), has_same_cells)
            append_rows("Offsets", step.offsets, has_same_cells)
            offsets = {
                "Values": index * dt,
                "PartOffsets": partition_offset,
                "NumberOfParts": 1,
                "PointOffsets": append_rows("Points", step.points),
                "CellOffsets": append_rows("Types", step.types, has_same_cells),
                "ConnectivityIdOffsets": append_rows("Connectivity", step.corners, has_same_cells),
            }
            for name, values in step.arrays.items():
                array = values[:, 0] if values.shape[1] == 1 else values
                offsets[f"PointDataOffsets/{name}"] = append_rows(f"PointData/{name}", array)
            for name, offset in offsets.items():
                step_offsets.setdefault(name, []).append(offset)
        for name, column in step_offsets.items():
            root[f"Steps/{name}"] = column
        root["Steps"].attrs["NSteps"] = len(step_offsets["Values"])


def _write_pvd(path: Path, steps: Iterator[GridStep], dt: float, manifest: str) -> None:
    """Write `steps` to a new directory, so that an existing `.pvd` is valid until replaced."""
    import pyvista
    from vtkmodules.vtkIOXML import vtkXMLUnstructuredGridWriter

    writer = vtkXMLUnstructuredGridWriter()
    writer.SetDataModeToBinary()
    writer.SetCompressorTypeToNone()  # floats compress poorly, and zlib would dominate the time
    writer.WriteToOutputStringOn()  # VTK's file output aborts the process on a full disk
    if escape_unprintable(path.name) != path.name:
        raise InputError(f"A .pvd is XML, which cannot refer to files named like {path.name!r}.")
    previous_files = _find_exported_frames(path)
    names = (f"{path.stem}_frames{f'_{index}' if index else ''}" for index in range(10**6))
    directory = next(path.with_name(name) for name in names if not path.with_name(name).exists())
    root = ElementTree.Element(
        "VTKFile", {"type": "Collection", "version": "0.1", MANIFEST_ATTRIBUTE: manifest}
    )
    collection = ElementTree.SubElement(root, "Collection")
    try:
        with write_atomically(path) as temporary_path:
            directory.mkdir()
            for index, step in enumerate(steps):
                cells = pyvista.CellArray.from_arrays(step.offsets, step.corners)
                grid = pyvista.UnstructuredGrid()
                grid.points = step.points
                grid.SetCells(pyvista.convert_array(step.types), cells)
                for array_index, values in enumerate(step.arrays.values()):
                    if not np.isnan(values).any():  # VTK cannot parse the NaN range that it writes
                        grid.point_data.set_array(values, str(array_index))
                file = f"{directory.name}/{index:06d}.vtu"
                writer.SetInputData(grid)
                writer.Write()
                text = _insert_array_names(writer.GetOutputString(), list(step.arrays))
                (path.parent / file).write_text(text, encoding="utf-8")
                ElementTree.SubElement(collection, "DataSet", timestep=repr(index * dt), file=file)
            ElementTree.indent(root)
            ElementTree.ElementTree(root).write(temporary_path, "utf-8", xml_declaration=True)
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        raise
    for stale_file in previous_files:
        stale_file.unlink(missing_ok=True)
    if (
        previous_files
        and previous_files[0].parent.is_dir()
        and not any(previous_files[0].parent.iterdir())
    ):
        previous_files[0].parent.rmdir()


def _insert_array_names(text: str, names: list[str]) -> str:
    """Replace each array's index by its name. VTK's writer does not escape XML attributes."""
    escaped_names = [escape(name, {'"': "&quot;"}) for name in names]
    return re.sub(r' Name="(\d+)"', lambda match: f' Name="{escaped_names[int(match[1])]}"', text)


def _find_exported_frames(path: Path) -> list[Path]:
    """Return the frame files of a previous export to `path`, and never a solver's files."""
    try:
        root = ElementTree.parse(path).getroot()
    except OSError, ElementTree.ParseError:
        return []
    files = [Path(entry.get("file", "")) for entry in root.iter("DataSet")]
    return [
        path.parent / file
        for file in files
        if MANIFEST_ATTRIBUTE in root.attrib and len(file.parts) == 2 and file.suffix == ".vtu"
        if file.parts[0].startswith(f"{path.stem}_frames")
    ]
