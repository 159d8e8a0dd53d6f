"""Open container formats that may contain either particles (`gns`) or meshes (`meshgraphnets`)."""

import re
from pathlib import Path

from simgnn.config import DataSettings
from simgnn.data.dataset import Dataset
from simgnn.errors import InputError, add_error_context
from simgnn.formats import gns, meshgraphnets, npz
from simgnn.formats.metadata import find_sidecar_file, infer_split
from simgnn.formats.pickles import load_pickle
from simgnn.formats.tfrecord import index_records


def open_tfrecord(path: Path, settings: DataSettings) -> Dataset:
    records = index_records(path)
    is_mesh = (
        not find_sidecar_file(path, "metadata.json") and "mesh_pos" in records[0].read_features()
    )
    if is_mesh or find_sidecar_file(path, "meta.json"):
        return meshgraphnets.open_records(path, records, settings)
    return gns.open_records(path, records)


def is_rollout_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return "rollout" in path.name.lower() or bool(
            re.search(b"initial_|_rollout", file.read(2**16))
        )


def is_cbgeo_npz(path: Path) -> bool:
    """Return whether `path` holds trajectories, unlike the results of an analysis."""
    names = npz.list_members(path)
    return any(npz.is_pickled(path, n) or len(npz.read_shape(path, n)) > 2 for n in names[:8])


def open_rollout_pickle(path: Path, settings: DataSettings) -> Dataset:
    with add_error_context(path), path.open("rb") as file:
        content = load_pickle(file)
        keys = list(content) if isinstance(content, dict) else []
        if "initial_positions" in keys:
            rollout = gns.convert_rollout(path, content)
        elif "initial_velocities" in keys:
            rollout = meshgraphnets.convert_rollout(content)
        else:
            raise InputError("The pickle is not a rollout of DeepMind's or CB-Geo's GNS.")
        return Dataset.from_trajectory(rollout).with_split(infer_split(path))


def open_cbgeo_npz(path: Path, settings: DataSettings) -> Dataset:
    names = npz.list_members(path)
    if not names:
        raise InputError(f"{path} contains no arrays.")
    if "gns_data" in names:
        return gns.open_npz(path)
    if npz.is_pickled(path, names[0]):
        is_mesh = isinstance(npz.read_member(path, names[0]), dict)
        return meshgraphnets.open_cbgeo(path, settings) if is_mesh else gns.open_npz(path)
    if len({re.sub(r"\d+", "", name) for name in names}) > 1:  # quantities, not trajectories
        raise InputError(f"{path} has no array named 'position'. Found: {', '.join(names[:20])}.")
    return gns.open_npz(path)
