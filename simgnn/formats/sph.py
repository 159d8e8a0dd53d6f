"""Read JAX-SPH, PySPH and CB-Geo MPM output, which has one HDF5 or `.npz` file per frame."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pydantic
import yaml

from simgnn.config import DataSettings
from simgnn.data import hdf5
from simgnn.data.trajectory import Declared
from simgnn.data.validation import validate_array
from simgnn.errors import InputError, add_error_context
from simgnn.formats import npz
from simgnn.formats.assembly.columns import build_frame, hash_type_name
from simgnn.formats.assembly.raw_frame import RawFrame, merge_frames
from simgnn.formats.metadata import find_sidecar_file
from simgnn.formats.probes import probe_hdf5

_JAX_TYPE_NAMES = {0: "fluid", 1: "wall", 2: "moving wall", 3: "heated wall"}
_JAX_DERIVED_FIELDS = ("v", "rho", "p", "dudt", "dvdt", "drhodt", "dTdt", "nw")
_UNSET_GID = 2**32 - 1


class _CaseConfig(pydantic.BaseModel):
    dx: pydantic.PositiveFloat | None = None
    bounds: list[tuple[float, float]] | None = None
    pbc: list[bool] = []


class _SolverConfig(pydantic.BaseModel):
    dt: pydantic.PositiveFloat | None = None


class _JaxSphConfig(pydantic.BaseModel):
    case: _CaseConfig = _CaseConfig()
    solver: _SolverConfig = _SolverConfig()


def is_pysph_npz(path: Path) -> bool:
    return "solver_data" in npz.list_members(path)


def is_hdf5_frame(path: Path) -> bool:
    return probe_hdf5(path, _has_frame_layout)


def _has_frame_layout(root: h5py.Group) -> bool:
    return (
        _has_mpm_table(root)
        or _has_pysph_groups(root)
        or all(isinstance(root.get(name), h5py.Dataset) for name in ("r", "tag"))
    )


def _has_mpm_table(root: h5py.Group) -> bool:
    table = root.get("table")
    return isinstance(table, h5py.Dataset) and table.ndim == 1 and bool(table.dtype.names)


def _has_pysph_groups(root: h5py.Group) -> bool:
    groups = root.get("particles")
    return isinstance(groups, h5py.Group) and any(f"{name}/arrays" in groups for name in groups)


def read_hdf5_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    with hdf5.open_group(path) as root:
        if _has_mpm_table(root):
            table = hdf5.read_array(root, "table")
            yield build_frame(str(path), {name: table[name] for name in table.dtype.names or ()})
        elif _has_pysph_groups(root):
            groups = hdf5.get_member(root, "particles", h5py.Group)
            arrays = {
                k: _read_arrays(hdf5.get_member(groups, f"{k}/arrays", h5py.Group)) for k in groups
            }
            time = root["solver_data"].attrs.get("t") if "solver_data" in root else None
            yield _build_pysph_frame(path, arrays, time)
        else:
            yield _build_jax_sph_frame(path, _read_arrays(root))


def read_npz_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    with add_error_context(path):
        particles, solver = (npz.read_member(path, name) for name in ("particles", "solver_data"))
        try:
            arrays = {name: dict(group["arrays"]) for name, group in particles.items()}
            time = solver.get("t")
        except AttributeError, KeyError, TypeError, ValueError, IndexError:
            raise InputError("The file does not have PySPH's version 2 layout.") from None
        yield _build_pysph_frame(path, arrays, time)


def _read_arrays(group: h5py.Group) -> dict[str, np.ndarray]:
    names = [k for k, v in group.items() if isinstance(v, h5py.Dataset) and v.shape]
    return {name: hdf5.read_array(group, name) for name in names}


def _build_pysph_frame(path: Path, groups: Mapping[str, Mapping[str, Any]], time: Any) -> RawFrame:
    """Merge `groups`, one node type per particle array. Unsaved properties have size 0."""
    frames = []
    for name, properties in sorted(groups.items()):
        arrays = {
            key: np.atleast_1d(validate_array(key, v, finite=False))
            for key, v in properties.items()
        }
        particle_count = len(arrays.get("x", ()))
        if not particle_count:
            continue
        notes = tuple(
            f"'{key}' of '{name}' is left out: it has no value for each particle."
            for key, values in arrays.items()
            if values.size % particle_count
        )
        arrays = {
            k: v.reshape(particle_count, -1)
            for k, v in arrays.items()
            if v.size and not v.size % particle_count
        }
        # A nonzero `tag` marks ghost and remote particles, and `pid` is the process rank.
        tag, ids, _ = (
            arrays.pop(key, np.zeros((particle_count, 1), int))[:, 0]
            for key in ("tag", "gid", "pid")
        )
        local_indices, type_id = np.flatnonzero(tag == 0), hash_type_name(name)
        has_valid_ids = (
            len(np.unique(ids[local_indices])) == len(local_indices)
            and _UNSET_GID not in ids[local_indices]
        )
        frame = build_frame(
            str(path),
            arrays,
            ids=ids.astype(np.int64) + (type_id << 32) if has_valid_ids else None,
            node_type=np.full(particle_count, type_id),
            time=None if time is None else float(validate_array("t", time).ravel()[0]),
            declared=Declared(type_names={type_id: name}, notes=notes),
        )
        frames.append(frame.select_nodes(local_indices))
    return merge_frames(frames or [RawFrame(str(path), np.zeros((0, 3)))])


def _build_jax_sph_frame(path: Path, arrays: dict[str, np.ndarray]) -> RawFrame:
    file, config = find_sidecar_file(path, "config.yaml"), _JaxSphConfig()
    if file:
        with add_error_context(file):
            try:
                config = _JaxSphConfig.model_validate(yaml.safe_load(file.read_bytes()))
            except yaml.YAMLError as error:
                raise InputError(f"The file is not valid YAML: {error}") from None
    declared = Declared(
        spacing=config.case.dx,
        prescribed_types=(1, 2, 3),
        type_names=_JAX_TYPE_NAMES,
        derived=_JAX_DERIVED_FIELDS,
    )
    frame = build_frame(str(path), arrays, declared=declared)
    dim, step = frame.position.shape[1], path.stem.rpartition("_")[2]
    if config.solver.dt and step.isdigit():
        frame = replace(frame, time=int(step) * config.solver.dt)
    if config.case.bounds and any(config.case.pbc[:dim]):  # all axes are periodic if any is
        frame = replace(frame, bounds=np.array(config.case.bounds), periodic=np.ones(dim, bool))
    return (
        frame
        if frame.node_type is None
        else frame.select_nodes(np.flatnonzero(frame.node_type >= 0))
    )
