"""Read the files that `paraview_writer` exports, using their embedded manifest."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from simgnn.config import DataSettings
from simgnn.data import hdf5
from simgnn.data.dataset import Dataset
from simgnn.data.trajectory import NODE_ARRAYS, Trajectory
from simgnn.errors import InputError, add_error_context
from simgnn.formats.isolation import iterate_isolated
from simgnn.formats.vtk import index as vtk_index
from simgnn.formats.vtk.paraview_writer import MANIFEST_ATTRIBUTE, Manifest


def open_export(path: Path, settings: DataSettings) -> Dataset | None:
    """Open `path`, or return None if it has no manifest because another program wrote it."""
    if h5py.is_hdf5(path):
        with hdf5.open_group(path) as root:
            text = root.attrs.get(MANIFEST_ATTRIBUTE)
    else:
        is_pvd = path.suffix.lower() == ".pvd"
        text = vtk_index.parse_xml(path).get(MANIFEST_ATTRIBUTE) if is_pvd else None
    if text is None:
        return None
    with add_error_context(path):
        return Dataset.from_loaders(
            "train", [partial(_load_trajectory, path, Manifest.model_validate_json(text))]
        )


def read_exported_arrays(path: Path, manifest: Manifest) -> Iterator[dict[str, Any]]:
    """Yield each frame's arrays by their keys in `manifest`, and with the first also the cells."""
    # Deferred: only the worker imports VTK.
    from simgnn.formats.vtk import files as vtk_files
    from simgnn.formats.vtk import topology as vtk_topology

    grids: Iterator[Any] = (
        (data for _, data in vtk_files.read_hdf_steps(path))
        if h5py.is_hdf5(path)
        else (vtk_files.read_data_object(entry.file) for entry in vtk_index.read_entries(path))
    )
    flat_axis = (manifest.declared.flat or (2,))[0]
    for frame, grid in enumerate(grids):
        arrays: dict[str, Any] = {}
        with vtk_files.catch_vtk_errors(path):
            for key, spec in manifest.series.items():
                if frame < spec.frames:
                    if key != "position" and spec.array not in grid.point_data:
                        raise InputError(f"The exported array '{spec.array}' is missing.")
                    values = grid.points if key == "position" else grid[spec.array]
                    values = np.array(values, spec.dtype).reshape(grid.n_points, -1)
                    arrays[key] = np.delete(values, flat_axis, 1) if spec.channels == 2 else values
            if manifest.cells and not frame:
                width, has_cell_types = manifest.cells
                cells, cell_types = vtk_topology.extract_cells(str(path), grid)
                arrays["cells"] = np.pad(
                    cells, ((0, 0), (0, width - cells.shape[1])), constant_values=-1
                )
                arrays["cell_types"] = cell_types if has_cell_types else None
        yield arrays


def _load_trajectory(path: Path, manifest: Manifest) -> Trajectory:
    frames_by_key: dict[str, list[np.ndarray]] = {key: [] for key in manifest.series}
    static_arrays: dict[str, Any] = dict(manifest.small)
    with add_error_context(path):
        for arrays in iterate_isolated(f"{__name__}:read_exported_arrays", path, manifest):
            for key, values in arrays.items():
                if key in frames_by_key:
                    frames_by_key[key].append(values)
                else:
                    static_arrays[key] = values
        for key, frames in frames_by_key.items():
            if len({values.shape for values in frames}) != 1:
                raise InputError(f"The frames of '{key}' are missing or differ in shape.")
        if "position" not in frames_by_key:
            raise InputError("The manifest lists no positions.")
        series = {key: np.stack(frames) for key, frames in frames_by_key.items()}
        for name in series.keys() & NODE_ARRAYS:
            static_arrays[name] = series[name][0]

        def build_trajectory(prefix: str) -> Trajectory:
            group, alive = f"{prefix}fields/", series.get(f"{prefix}alive")
            position = series[f"{prefix}position"]
            fields = {k.removeprefix(group): v for k, v in series.items() if k.startswith(group)}
            frame_count = max(map(len, (position, *fields.values())))
            parameters = {name: np.array(values) for name, values in manifest.parameters.items()}
            return Trajectory(
                position,
                manifest.dt,
                fields=fields,
                parameters={
                    k: v[:frame_count] if v.ndim == 2 else v for k, v in parameters.items()
                },
                alive=None if alive is None else alive[..., 0],
                totals={
                    key.partition("/")[2]: np.array(values)
                    for key, values in manifest.totals.items()
                    if key.startswith(prefix or "/")
                },
                declared=manifest.declared,
                **static_arrays,
            )

        reference = build_trajectory("reference/") if "reference/position" in series else None
        return replace(
            build_trajectory(""), first_predicted=manifest.first_predicted, reference=reference
        )
