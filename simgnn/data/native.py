"""The native HDF5 format for datasets and rollouts. docs/data.md specifies its layout."""

import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote, unquote

import h5py
import numpy as np
import pydantic

from simgnn.config import DataSettings
from simgnn.data import hdf5, lazy_array
from simgnn.data.dataset import SPLITS, Dataset, Entry
from simgnn.data.pairs import Pairs
from simgnn.data.trajectory import STATIC_ARRAYS, Declared, Trajectory
from simgnn.data.validation import validate_array
from simgnn.errors import InputError, make_unknown_name_error

VERSION = 1
INPUTS_ATTRIBUTE = "inputs"  # the sources of an import, relative to its directory
_MAX_INPUT_COUNT = 1000  # an attribute holds 64 KiB
_CHUNK_BYTES = 2**16
# Stored on the root group. A trajectory's group stores only the attributes that differ.
_SHARED_ATTRIBUTES = ("dt", "bounds", "periodic", "walls", "declared")

ArrayReader = Callable[[h5py.Group, str], np.ndarray]  # reads a named array from a group


def is_native(root: h5py.Group) -> bool:
    return "format" in root.attrs or any(split in root for split in SPLITS)


def is_native_file(path: Path) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with hdf5.open_group(path) as root:
        return is_native(root)


def open_native(path: Path, settings: DataSettings | None = None) -> Dataset:
    with hdf5.open_group(path) as root:
        if np.asarray(root.attrs.get("format", "")).astype(str).ravel().tolist() != ["simgnn"]:
            raise InputError("The root attribute 'format' must be \"simgnn\".")
        version = np.asarray(root.attrs.get("version", "missing")).ravel().tolist()
        if version != [VERSION]:
            raise InputError(
                f"The format version is {', '.join(map(str, version))}, and this simgnn reads "
                f"version {VERSION}. Upgrade to read a file from a newer simgnn."
            )
        for name in root:
            if name not in SPLITS and f"{name}/00000/position" in root:
                raise make_unknown_name_error("split", name, SPLITS)
        return Dataset(
            _make_entry(path.resolve(), split, name, root)
            for split in SPLITS
            if split in root
            for name in hdf5.sort_names(hdf5.get_member(root, split, h5py.Group))
        )


def _make_entry(path: Path, split: str, name: str, root: h5py.Group) -> Entry:
    origin = getattr(root[split].get(name), "attrs", {}).get("origin")
    read_trajectory = partial(_read_trajectory, path, f"/{split}/{name}")
    return Entry(
        split,
        name,
        partial(read_trajectory, hdf5.read_array),
        load_lazy=partial(read_trajectory, _read_lazy_array),
        origin=origin if isinstance(origin, str) else "",
    )


def _read_lazy_array(group: h5py.Group, name: str) -> Any:
    dataset = hdf5.get_dataset(group, name)
    if (
        dataset.ndim != 3
        or dataset.dtype.kind != "f"
        or len(dataset) == 1
        or dataset.size <= lazy_array.CHUNK_VALUE_COUNT
    ):
        return hdf5.read_array(group, name)
    # A separate handle stays valid for the series' lifetime, even if the file is replaced.
    filename = group.file.filename
    dataset_handle = h5py.File(filename, rdcc_nbytes=0)[dataset.name]
    # Align reads to HDF5 chunks: reading any frame of a compressed chunk decompresses all of it.
    chunk_frame_count = (dataset.chunks or (1,))[0]
    block_frame_count = chunk_frame_count * max(
        1, lazy_array.CHUNK_VALUE_COUNT // 8 // (dataset.size // len(dataset)) // chunk_frame_count
    )

    @lru_cache(2)
    def read_block(start: int) -> np.ndarray:
        label = f"{filename}: {dataset_handle.name}"
        return validate_array(
            label, dataset_handle[start : start + block_frame_count], ("frame", "node"), start=start
        )

    def read_frames(start: int, stop: int) -> np.ndarray:
        block_starts = range(
            start - start % block_frame_count, max(stop, start + 1), block_frame_count
        )
        return np.concatenate(
            [read_block(offset)[max(start - offset, 0) : stop - offset] for offset in block_starts]
        )

    return lazy_array.LazyArray(read_frames, dataset.shape, dataset.dtype.newbyteorder("="))


def _read_trajectory(path: Path, name: str, read_array: ArrayReader) -> Trajectory:
    with hdf5.open_group(path, name) as group:
        attributes = {
            key: owner.attrs[key]
            for owner in (group.file, group)
            for key in _SHARED_ATTRIBUTES
            if key in owner.attrs
        }
        arguments = {
            key: value for key, value in attributes.items() if not isinstance(value, h5py.Empty)
        }
        if "dt" not in arguments:
            raise InputError("The root attribute 'dt', the time between frames, is missing.")
        try:
            arguments["declared"] = Declared.model_validate_json(arguments.get("declared", "{}"))
            first_predicted = (
                int(group.attrs["first_predicted"]) if "first_predicted" in group.attrs else None
            )
        except (pydantic.ValidationError, TypeError, ValueError) as error:
            raise InputError(f"'declared' or 'first_predicted' is malformed: {error}") from None
        arguments |= {key: hdf5.read_array(group, key) for key in STATIC_ARRAYS if key in group}
        trajectory = Trajectory(
            **arguments, **_read_series(group, read_array), first_predicted=first_predicted
        )
        if "reference" not in group:
            return trajectory
        reference = Trajectory(
            **arguments, **_read_series(hdf5.get_member(group, "reference", h5py.Group), read_array)
        )
        return replace(trajectory, reference=reference)


def _read_series(group: h5py.Group, read_array: ArrayReader) -> dict[str, Any]:
    series: dict[str, Any] = {"position": read_array(group, "position")}
    if "alive" in group:
        series["alive"] = hdf5.read_array(group, "alive")
    for kind in ("fields", "parameters", "totals"):
        if kind in group:
            subgroup = hdf5.get_member(group, kind, h5py.Group)
            names: list[str] = []
            subgroup.visit(names.append)  # a name that contains a slash is stored in a subgroup
            array_names = [name for name in names if isinstance(subgroup[name], h5py.Dataset)]
            series[kind] = {
                _get_name(subgroup, key): read_array(subgroup, key) for key in array_names
            }
    if "pairs" in group:
        subgroup = hdf5.get_member(group, "pairs", h5py.Group)
        pair_groups = {name: hdf5.get_member(subgroup, name, h5py.Group) for name in subgroup}
        series["pairs"] = {
            _get_name(subgroup, name): Pairs(
                hdf5.read_array(pair_group, "index"), hdf5.read_array(pair_group, "values")
            )
            for name, pair_group in pair_groups.items()
        }
    return series


def _get_name(group: h5py.Group, key: str) -> str:
    name = group[key].attrs.get("name") if key.startswith("%") else None
    return unquote(name) if isinstance(name, str) else key


def _resolve_path(group: h5py.Group, path: str) -> tuple[str, str | None]:
    """Return where `path`, such as `fields/E/m`, is stored, and its escaped name if it needs one.

    A name is escaped if HDF5 cannot hold it, or if it is also the subgroup of another name.
    """
    kind, _, name = path.partition("/")
    name, _, member = name.rpartition("/") if kind == "pairs" else (name, "", "")
    components, escaped = name.split("/"), quote(name, safe="", errors="replace")
    escaped_path = "/".join(filter(None, (kind, f"%{escaped}", member)))
    if "/" not in path:
        return path, None
    is_legal = name.isprintable() and name[:1] != "%" and all(c.strip(".") for c in components)
    if is_legal and escaped_path not in group and not (member and len(components) > 1):
        parents = ("/".join([kind, *components[:k]]) for k in range(1, len(components)))
        has_conflict = any(isinstance(group.get(parent), h5py.Dataset) for parent in parents)
        if not has_conflict and not isinstance(group.get(path), h5py.Group):
            return path, None
    return escaped_path, escaped


def _create_dataset(group: h5py.Group, path: str, **options: Any) -> h5py.Dataset | None:
    """Create the dataset for `path`, or return None if it exists."""
    stored_path, escaped_name = _resolve_path(group, path)
    if stored_path in group:
        return None
    dataset = group.create_dataset(stored_path, **options)
    if escaped_name is not None:
        (dataset.parent if path.startswith("pairs/") else dataset).attrs["name"] = escaped_name
    return dataset


class StreamingTrajectory(Protocol):
    """A trajectory that is produced in chunks, as rows to append to each HDF5 dataset path."""

    initial_series: dict[str, np.ndarray]
    step_count: int  # maximum number of frames to append

    def iterate_rows(self) -> Iterator[dict[str, np.ndarray]]: ...
    def build_trajectory(self) -> Trajectory: ...


def write_native(
    path: Path,
    trajectories: Iterable[tuple[str, Trajectory | StreamingTrajectory]],
    origins: Mapping[str, str] | None = None,
    inputs: Sequence[str] = (),
) -> None:
    """Write trajectories one at a time, each under a name such as `train/00000`.

    `origins`, by name, and `inputs` record where an import was read from.
    """
    with hdf5.create_file(path) as (root, check_write_error):
        root.attrs.update(format="simgnn", version=VERSION)
        if inputs:
            root.attrs[INPUTS_ATTRIBUTE] = [
                _encode_text(name) for name in inputs[:_MAX_INPUT_COUNT]
            ]
        root_attributes: dict[str, Any] | None = None
        for name, source in trajectories:
            check_write_error()
            group = root.create_group(name)
            if origin := (origins or {}).get(name):
                group.attrs["origin"] = _encode_text(origin)
            trajectory = (
                source
                if isinstance(source, Trajectory)
                else _write_stream(group, source, path, check_write_error)
            )
            attributes = {key: getattr(trajectory, key) for key in _SHARED_ATTRIBUTES}
            attributes["declared"] = trajectory.declared.model_dump_json(exclude_defaults=True)
            if root_attributes is None:
                root_attributes = attributes
                root.attrs.update(
                    {key: value for key, value in attributes.items() if value is not None}
                )
            for key, value in attributes.items():
                if not np.array_equal(value, root_attributes[key]):
                    group.attrs[key] = h5py.Empty("f") if value is None else value
            for key in STATIC_ARRAYS:
                if getattr(trajectory, key) is not None:
                    group[key] = getattr(trajectory, key)
            _write_series(group, trajectory)
            if trajectory.first_predicted is not None:
                group.attrs["first_predicted"] = trajectory.first_predicted
            if trajectory.reference is not None:
                _write_series(group.create_group("reference"), trajectory.reference)


def _encode_text(text: str) -> str:
    """Replace the undecodable bytes of a file name."""
    return text.encode(errors="replace").decode()


def _write_stream(
    group: h5py.Group,
    stream: StreamingTrajectory,
    path: Path,
    check_write_error: Callable[[], None],
) -> Trajectory:
    """Append the frames of `stream` to `group` as they are produced.

    Returns a trajectory of the initial frames, which provides the static arrays and attributes.
    """
    datasets, free_bytes = dict[str, Any](), shutil.disk_usage(path.parent).free
    frame_bytes = sum(values[:1].nbytes for values in stream.initial_series.values())
    if stream.step_count * frame_bytes > free_bytes:
        raise InputError(
            f"{stream.step_count} steps do not fit in {free_bytes / 1e9:.1f} GB of free disk space."
        )
    for dataset_path, values in stream.initial_series.items():
        frame_shape = values.shape[1:]
        chunk_row_count = max(1, _CHUNK_BYTES // values.itemsize // math.prod(frame_shape))
        chunk_shape = (chunk_row_count, min(frame_shape[0], 2**20), *frame_shape[1:])
        datasets[dataset_path] = _create_dataset(
            group, dataset_path, data=values, maxshape=(None, *frame_shape), chunks=chunk_shape
        )
    for new_rows in stream.iterate_rows():
        check_write_error()
        for dataset_path, values in new_rows.items():
            end = len(datasets[dataset_path])
            datasets[dataset_path].resize(end + len(values), axis=0)
            datasets[dataset_path][end:] = values
    return stream.build_trajectory()


def _write_series(group: h5py.Group, trajectory: Trajectory) -> None:
    arrays = {"position": trajectory.position, "alive": trajectory.alive}
    for kind in ("fields", "parameters", "totals"):
        arrays |= {f"{kind}/{name}": values for name, values in getattr(trajectory, kind).items()}
    for name, pairs in trajectory.pairs.items():
        arrays |= {f"pairs/{name}/index": pairs.index, f"pairs/{name}/values": pairs.values}
    for path, values in arrays.items():
        if not isinstance(values, lazy_array.LazyArray):
            if values is not None:
                _create_dataset(group, path, data=values)
            continue
        dataset = _create_dataset(group, path, shape=values.shape, dtype=values.dtype)
        chunks = lazy_array.split_frame_range(len(values), values.size // len(values))
        for start, stop in () if dataset is None else chunks:
            dataset[start:stop] = values[start:stop]  # type: ignore[index]
