"""Read MeshGraphNets arrays, [frames or 1, nodes, channels], from TFRecord, `.npz` and CB-Geo."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from simgnn.config import DataSettings
from simgnn.data.dataset import Dataset
from simgnn.data.trajectory import Declared, Trajectory
from simgnn.data.validation import validate_array
from simgnn.errors import InputError, add_error_context
from simgnn.formats import npz, tfrecord
from simgnn.formats.array_roles import SortedArrays, pop_times, sort_arrays
from simgnn.formats.assembly.times import round_within_tolerance
from simgnn.formats.metadata import find_sidecar_file, infer_split, read_json

_TYPE_NAMES = ("normal", "obstacle", "airfoil", "handle", "inflow", "outflow", "wall")
_OBSTACLE, _HANDLE = 1, 3
_LENGTH_PREFIX = "length_"  # of the per-frame row counts of a concatenated array
_MESH_ARRAYS = ("mesh_pos", "world_pos", "cells", "node_type")
_CBGEO_DT = 0.01


class _FeatureSpec(pydantic.BaseModel):
    type: str
    shape: list[int] = pydantic.Field(min_length=1)
    dtype: str


class _Metadata(pydantic.BaseModel, allow_inf_nan=False):
    dt: pydantic.NonNegativeFloat | None = None  # 0 for a quasi-static data set
    collision_radius: pydantic.NonNegativeFloat | None = None
    features: dict[str, _FeatureSpec] = {}

    @classmethod
    def load_sidecar(cls, path: Path) -> _Metadata:
        file = find_sidecar_file(path, "meta.json")
        return cls() if file is None else read_json(file, cls)


def is_mesh_npz(path: Path) -> bool:
    return not {"mesh_pos", "cells"}.isdisjoint(npz.list_members(path))


def open_npz(path: Path, settings: DataSettings) -> Dataset:
    return Dataset.from_loaders(
        infer_split(path, match_prefix=True), [partial(_load_npz, path, settings)]
    )


def open_records(path: Path, records: list[tfrecord.Record], settings: DataSettings) -> Dataset:
    metadata = _Metadata.load_sidecar(path)
    if not metadata.features:
        raise InputError(f"{path} requires its meta.json, which specifies the array shapes.")
    return Dataset.from_loaders(
        infer_split(path), [partial(_load_record, record, metadata, settings) for record in records]
    )


def open_cbgeo(path: Path, settings: DataSettings) -> Dataset:
    return Dataset.from_loaders(
        infer_split(path),
        [partial(_load_cbgeo_member, path, name, settings) for name in npz.list_members(path)],
    )


def convert_rollout(content: dict[str, Any]) -> Trajectory:
    """Convert the `content` of a CB-Geo rollout pickle, which has nodes but no cells."""
    history, position, types = (
        validate_array(name, content.get(name))
        for name in ("initial_velocities", "node_coords", "node_types")
    )
    if (
        history.ndim != 3
        or not len(history)
        or position.size % history[0].size
        or not position.size
    ):
        raise InputError("'initial_velocities' and 'node_coords' have incompatible shapes.")
    static_trajectory = Trajectory(
        position.reshape(-1, *history.shape[1:])[:1], _CBGEO_DT, types.ravel()[: history.shape[1]]
    )

    def prepend_history(name: str) -> Trajectory:
        velocity = validate_array(name, content.get(name))
        if velocity.shape[1:] != history.shape[1:]:
            raise InputError(f"'{name}' and 'initial_velocities' have incompatible shapes.")
        return replace(static_trajectory, fields={"velocity": np.concatenate([history, velocity])})

    reference = prepend_history("ground_truth_rollout")
    return replace(
        prepend_history("predicted_rollout"), first_predicted=len(history), reference=reference
    )


def _load_npz(path: Path, settings: DataSettings) -> Trajectory:
    with add_error_context(path):
        arrays = {name: npz.read_member(path, name) for name in npz.list_members(path)}
        return _build_trajectory(arrays, _Metadata.load_sidecar(path), settings)


def _load_cbgeo_member(path: Path, name: str, settings: DataSettings) -> Trajectory:
    with add_error_context(path):
        content = npz.read_member(path, name)
        if not isinstance(content, dict):
            raise InputError(f"'{name}' must be a dictionary of arrays, as the first entry is.")
        arrays = {"mesh_pos" if key == "pos" else key: values for key, values in content.items()}
        metadata = _Metadata(dt=_Metadata.load_sidecar(path).dt or _CBGEO_DT)
        return _build_trajectory(arrays, metadata, settings)


def _load_record(
    record: tfrecord.Record, metadata: _Metadata, settings: DataSettings
) -> Trajectory:
    features, arrays = record.read_features(), {}
    with add_error_context(record):
        for name, spec in metadata.features.items():
            dtype_match = re.search(r"(u?int|float)(16|32|64)|u?int8|bool", spec.dtype)
            if name not in features or not dtype_match:
                raise InputError(
                    f"meta.json lists '{name}' of dtype {spec.dtype}, but the feature "
                    "is missing or the dtype is unsupported."
                )
            values = tfrecord.decode_array(features[name], np.dtype(dtype_match[0]))
            shape = spec.shape
            if _LENGTH_PREFIX + name in features:
                arrays[_LENGTH_PREFIX + name] = tfrecord.decode_array(
                    features[_LENGTH_PREFIX + name], np.int32
                )
                row_count = int(arrays[_LENGTH_PREFIX + name].sum())
                shape = [row_count, -1]  # the published sizing field declares the wrong width
            elif spec.type == "static" and len(shape) == 3 and not _is_tiled(values, shape[0]):
                shape = [1, *shape[1:]]  # some data sets declare the shape after tiling
            arrays[name] = _reshape_array(name, values, shape)
        trajectory = _build_trajectory(arrays, metadata, settings)
        unlisted_names = [name for name in features if name not in arrays]
        return trajectory.with_notes(
            *(f"'{name}' is left out, since meta.json does not list it." for name in unlisted_names)
        )


def _is_tiled(values: np.ndarray, frame_count: int) -> bool:
    if frame_count < 1 or values.size % frame_count or not values.size:
        return False
    return bool((values.reshape(frame_count, -1) == values[: values.size // frame_count]).all())


def _reshape_array(name: str, values: np.ndarray, shape: list[int]) -> np.ndarray:
    try:
        return values.reshape(shape)
    except ValueError:
        raise InputError(
            f"'{name}' has {values.size} values and cannot be reshaped to {shape}."
        ) from None


def _build_trajectory(
    content: dict[str, Any], metadata: _Metadata, settings: DataSettings
) -> Trajectory:
    arrays, notes = dict[str, np.ndarray](), []
    for name, values in content.items():
        try:
            arrays[str(name)] = validate_array(f"'{name}'", values, finite=False)
        except InputError:
            if name in _MESH_ARRAYS:
                raise
            notes.append(f"'{name}' is left out, since it is not an array of numbers.")
    for name in ("mesh_pos", "cells"):
        if name not in arrays or arrays[name].ndim < 2 or not arrays[name].size:
            raise InputError(f"A mesh requires an array '{name}'. Found: {', '.join(arrays)}.")
    for name in arrays.keys() & _MESH_ARRAYS:
        if not arrays[name].ndim or not arrays[name].size:
            raise InputError(f"'{name}' has shape {arrays[name].shape}, with no row for each node.")
    dt, extras = _sort_extra_arrays(arrays, settings)
    dt = dt or metadata.dt or 1.0
    series = {
        name: _split_frames(
            name, values, arrays.get(_LENGTH_PREFIX + name), len(arrays["mesh_pos"])
        )
        for name, values in arrays.items()
        if not name.startswith(_LENGTH_PREFIX) and values.ndim
    } | extras.fields

    def build_on_mesh(fields: dict[str, np.ndarray]) -> Trajectory:
        rest_position, cells = fields.pop("mesh_pos")[0], fields.pop("cells")[0]
        has_types = "node_type" in fields
        types = fields.pop("node_type")[0] if has_types else np.zeros(len(rest_position), int)
        world_position = fields.pop("world_pos", None)
        return Trajectory(
            rest_position[None] if world_position is None else world_position,
            dt=float(dt),
            node_type=types,
            fields=fields,
            rest_position=None if world_position is None else rest_position,
            cells=cells,
            declared=Declared(
                radius=metadata.collision_radius or None,
                prescribed_types=() if world_position is None else (_OBSTACLE, _HANDLE),
                type_names=dict(enumerate(_TYPE_NAMES)) if has_types else {},
            ),
        )

    def is_constant(name: str) -> bool:
        return all(np.array_equal(frame, series[name][0]) for frame in series.get(name, ()))

    def add_extras(trajectory: Trajectory) -> Trajectory:
        trajectory = replace(trajectory, parameters=extras.parameters, totals=extras.totals)
        return trajectory.with_notes(*notes, *extras.notes)

    if is_constant("mesh_pos") and is_constant("cells"):
        if not is_constant("node_type"):
            raise InputError("'node_type' changes between frames. It must be constant.")
        return add_extras(
            build_on_mesh(
                {name: validate_array(name, v, finite=False) for name, v in series.items()}
            )
        )
    from simgnn.data.remeshing import on_one_mesh  # deferred: imports SciPy and numba

    frame_count = max(map(len, series.values()))
    if any(len(frames) not in (1, frame_count) for frames in series.values()):
        raise InputError("The arrays have different numbers of frames.")
    frames = (
        {k: v[index % len(v)][None] for k, v in series.items()} for index in range(frame_count)
    )
    return add_extras(on_one_mesh([build_on_mesh(frame) for frame in frames]))


def _sort_extra_arrays(
    arrays: dict[str, np.ndarray], settings: DataSettings
) -> tuple[float | None, SortedArrays]:
    """Remove all but the mesh and the concatenated arrays. Return the frame time and the rest."""
    extras = {
        name: arrays.pop(name)
        for name in list(arrays)
        if name not in _MESH_ARRAYS and not name.startswith(_LENGTH_PREFIX)
        if _LENGTH_PREFIX + name not in arrays
    }
    position = arrays.get("world_pos", arrays["mesh_pos"])
    if position.ndim != 3:
        mesh_count = np.size(arrays.get(f"{_LENGTH_PREFIX}mesh_pos", 1)) or 1
        position = np.zeros((1, len(arrays["mesh_pos"]) // mesh_count, 2))
    frame_counts = [
        len(position),
        *(v.size for k, v in arrays.items() if k.startswith(_LENGTH_PREFIX)),
    ]
    frame_counts += [len(v) for v in extras.values() if v.shape[1:2] == position.shape[1:2]]
    dt = extras.pop("dt").item() if np.size(extras.get("dt", ())) == 1 else None
    times = pop_times(extras, max(frame_counts), settings)
    if not dt and times is not None and len(times) > 1:
        steps = np.diff(times)
        if not np.ptp(steps) < 0.1 * steps.mean():
            raise InputError(
                "The frame times must ascend in equal steps. Set data.time=none to ignore them."
            )
        dt = round_within_tolerance(steps.mean(), np.ptp(steps) / len(steps) + 1e-7 * steps.mean())
    return dt, sort_arrays(extras, position, max(frame_counts), settings)


def _split_frames(
    name: str, values: np.ndarray, lengths: np.ndarray | None, node_count: int
) -> np.ndarray | list[np.ndarray]:
    """Split `values` into frames of [rows, channels]. `node_count` is the length of `mesh_pos`."""
    if lengths is None:
        lacks_frame_axis = values.ndim == 1 or (values.ndim == 2 and name in ("mesh_pos", "cells"))
        return values[None] if lacks_frame_axis or values.shape == (node_count, 1) else values
    if lengths.dtype.kind not in "iu" or lengths.sum() != len(values) or (lengths < 0).any():
        raise InputError(f"'{_LENGTH_PREFIX}{name}' does not sum to the row count of '{name}'.")
    return np.split(values, lengths.ravel().cumsum()[:-1])
