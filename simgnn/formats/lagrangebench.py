"""Read LagrangeBench's `{split}.h5` and `metadata.json`. `force.py` is never executed."""

from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pydantic

from simgnn.config import DataSettings
from simgnn.data import hdf5
from simgnn.data.dataset import Dataset, Entry
from simgnn.data.trajectory import Declared, Trajectory
from simgnn.errors import InputError
from simgnn.formats.array_roles import sort_arrays
from simgnn.formats.metadata import find_sidecar_file, infer_split, read_json
from simgnn.formats.probes import probe_hdf5

_PADDING_TYPE = -1
_TYPE_NAMES = {0: "fluid", 1: "wall", 2: "moving wall"}


class _Metadata(pydantic.BaseModel):
    dt: pydantic.PositiveFloat = 1.0
    write_every: pydantic.PositiveFloat = 1.0
    bounds: list[tuple[float, float]] | None = None
    periodic_boundary_conditions: list[bool] = []
    default_connectivity_radius: pydantic.PositiveFloat | None = None
    dx: pydantic.PositiveFloat | None = None


def is_split_file(path: Path) -> bool:
    return probe_hdf5(path, _has_trajectory_groups)


def _has_trajectory_groups(root: h5py.Group) -> bool:
    groups = (child for child in root.values() if isinstance(child, h5py.Group))
    return any("position" in group and "particle_type" in group for group in groups)


def open_file(path: Path, settings: DataSettings) -> Dataset:
    file = find_sidecar_file(path, "metadata.json")
    if file is None:
        raise InputError(
            f"{path} has the layout of a LagrangeBench file, which requires a metadata.json in the "
            "same directory."
        )
    metadata = read_json(file, _Metadata)
    with hdf5.open_group(path) as root:
        names = hdf5.sort_names(root)
    return Dataset(
        Entry(infer_split(path), n, partial(_load_trajectory, path, n, metadata, settings))
        for n in names
    )


def _load_trajectory(
    path: Path, name: str, metadata: _Metadata, settings: DataSettings
) -> Trajectory:
    with hdf5.open_group(path, name) as group:
        position, node_type = (
            hdf5.read_array(group, "position"),
            hdf5.read_array(group, "particle_type"),
        )
        padded_trajectory = Trajectory(position, node_type=node_type)
        keys = sorted(set(group) - {"position", "particle_type"})
        arrays = {
            k: hdf5.read_array(group, k) for k in keys if isinstance(group.get(k), h5py.Dataset)
        }
        extras = sort_arrays(arrays, padded_trajectory.position, len(position), settings)
        notes = [
            f"'{key}' is left out, since it is not an array." for key in keys if key not in arrays
        ]
        node_mask = padded_trajectory.node_type != _PADDING_TYPE
        # Data converted from DeepMind's keeps its types: 3 is kinematic, and materials start at 5.
        has_deepmind_types = padded_trajectory.node_type.max() >= 5
        return Trajectory(
            position.compress(node_mask, axis=1),
            dt=metadata.dt * metadata.write_every,
            node_type=padded_trajectory.node_type[node_mask],
            fields={key: v.compress(node_mask, axis=1) for key, v in extras.fields.items()},
            parameters=extras.parameters,
            totals=extras.totals,
            bounds=None if metadata.bounds is None else np.array(metadata.bounds),
            # In LagrangeBench, all axes are periodic if any is.
            periodic=np.full(
                padded_trajectory.dim,
                any(metadata.periodic_boundary_conditions[: padded_trajectory.dim]),
            ),
            declared=Declared(
                radius=metadata.default_connectivity_radius,
                spacing=metadata.dx,
                prescribed_types=(3,) if has_deepmind_types else (1, 2),
                outside_force=find_sidecar_file(path, "force.py") is not None,
                type_names={} if has_deepmind_types else _TYPE_NAMES,
                notes=(*notes, *extras.notes),
            ),
        )
