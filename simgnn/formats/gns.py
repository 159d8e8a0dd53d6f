"""Read the particle data sets and rollouts of DeepMind's learning_to_simulate and CB-Geo's gns."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import h5py
import numpy as np
import pydantic

from simgnn.config import DataSettings
from simgnn.data import hdf5
from simgnn.data.dataset import Dataset
from simgnn.data.trajectory import Declared, Trajectory
from simgnn.data.validation import validate_array
from simgnn.errors import InputError, add_error_context
from simgnn.formats import npz, tfrecord
from simgnn.formats.metadata import find_sidecar_file, infer_split, read_json
from simgnn.formats.probes import probe_hdf5

MATERIAL_FIELD = "material_property"
KINEMATIC_TYPE = 3
_TYPE_NAMES = {0: "rigid", KINEMATIC_TYPE: "kinematic", 5: "water", 6: "sand", 7: "goop"}


class Metadata(pydantic.BaseModel, allow_inf_nan=False):
    """`metadata.json`. Its statistics may be stale or per second; only checkpoints use them."""

    dt: pydantic.NonNegativeFloat | None = None
    dim: Annotated[int, pydantic.Field(ge=2, le=3)] | None = None
    bounds: list[tuple[float, float]] | None = None
    default_connectivity_radius: pydantic.PositiveFloat | None = None
    vel_mean: list[float] = []
    vel_std: list[float] = []
    acc_mean: list[float] = []
    acc_std: list[float] = []
    boundary_augment: float = 1.0

    @pydantic.model_validator(mode="before")
    @classmethod
    def _unwrap_train_section(cls, values: Any) -> Any:
        is_nested = isinstance(values, dict) and isinstance(values.get("train"), dict)
        return values["train"] if is_nested else values

    @classmethod
    def load_sidecar(cls, path: Path) -> Metadata:
        """Load the `metadata.json` in the directory of `path`, or return the defaults."""
        file = find_sidecar_file(path, "metadata.json")
        return cls() if file is None else read_json(file, cls)


def open_records(path: Path, records: list[tfrecord.Record]) -> Dataset:
    metadata = Metadata.load_sidecar(path)
    return Dataset.from_loaders(
        infer_split(path), [partial(_load_record, record, metadata) for record in records]
    )


def open_npz(path: Path) -> Dataset:
    """Open an archive with one member per trajectory, or with all of them in `gns_data`."""
    metadata, names = Metadata.load_sidecar(path), npz.list_members(path)
    if "gns_data" not in names:
        return Dataset.from_loaders(
            infer_split(path), [partial(_load_member, path, name, metadata) for name in names]
        )
    with add_error_context(path):
        entries = _to_list(npz.read_member(path, "gns_data"))
        notes = _describe_unused(names, ["gns_data"])
        trajectories = [_convert_entry(entry, metadata).with_notes(*notes) for entry in entries]
    datasets = [Dataset.from_trajectory(trajectory) for trajectory in trajectories]
    return Dataset.from_datasets(datasets).with_split(infer_split(path))


def is_cbgeo_hdf5(path: Path) -> bool:
    return probe_hdf5(path, _has_trajectory_groups)


def _has_trajectory_groups(root: h5py.Group) -> bool:
    return any(isinstance(child, h5py.Group) and "positions" in child for child in root.values())


def open_hdf5(path: Path, settings: DataSettings) -> Dataset:
    with hdf5.open_group(path) as root:
        names = hdf5.sort_names(root)
    metadata = Metadata.load_sidecar(path)
    return Dataset.from_loaders(
        infer_split(path), [partial(_load_group, path, name, metadata) for name in names]
    )


def convert_rollout(path: Path, content: dict[str, Any]) -> Trajectory:
    """Return the prediction in a rollout pickle's `content`, with the ground truth as reference."""
    with add_error_context(path):
        metadata = Metadata.model_validate(content.get("metadata") or {})
        history, context = Trajectory(content["initial_positions"]), content.get("global_context")

        def prepend_history(name: str) -> Trajectory:
            rollout = Trajectory(content.get(name, [])).position
            if rollout.shape[1:] != history.position.shape[1:]:
                raise InputError(
                    f"'{name}' and 'initial_positions' differ in particle count or dimension."
                )
            position = np.concatenate([history.position, rollout])
            return _build_trajectory(
                metadata,
                position,
                content.get("particle_types", 0),
                content.get(MATERIAL_FIELD),
                context[: len(position)] if isinstance(context, np.ndarray) else None,
            )

        reference = prepend_history("ground_truth_rollout")
        prediction = prepend_history("predicted_rollout")
        return replace(prediction, first_predicted=history.frames, reference=reference)


def _load_record(record: tfrecord.Record, metadata: Metadata) -> Trajectory:
    features = record.read_features()
    with add_error_context(record):
        for name in ("position", "particle_type"):
            if name not in features:
                raise InputError(f"The feature '{name}' is missing. Found: {', '.join(features)}.")
        types = tfrecord.decode_array(features["particle_type"], np.int64)
        position = tfrecord.decode_array(features["position"], np.float32)
        frame_count = len(features["position"])
        dim = metadata.dim or len(position) // max(1, frame_count * len(types)) or 1
        if not len(types) or len(position) % (len(types) * dim):
            raise InputError(
                f"'position' has {len(position)} values, which does not match {len(types)} "
                "particles."
            )
        position, context = position.reshape(-1, len(types), dim), None
        if "step_context" in features:
            context = tfrecord.decode_array(features["step_context"], np.float32)
            if not len(position) or len(context) % len(position):
                raise InputError(
                    f"The size of 'step_context' does not match {len(position)} frames."
                )
            context = context.reshape(len(position), -1)
            # No step follows the last frame, so its context may be NaN.
            context[-1] = np.where(np.isnan(context[-1]), context[-2:][0], context[-1])
        # `key` is the record's index.
        notes = _describe_unused(features, ["position", "particle_type", "step_context", "key"])
        return _build_trajectory(metadata, position, types, None, context).with_notes(*notes)


def _describe_unused(names: Iterable[str], used_names: list[str]) -> list[str]:
    unused_names = ", ".join(name for name in names if name not in used_names)
    return [f"Left out, since the format does not define them: {unused_names}."] * bool(
        unused_names
    )


def _load_member(path: Path, name: str, metadata: Metadata) -> Trajectory:
    with add_error_context(path):
        return _convert_entry(npz.read_member(path, name), metadata)


def _to_list(value: Any) -> list[Any]:
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim):
        return list(value)
    raise InputError("An entry must be a list of positions, types and an optional material.")


def _convert_entry(entry: Any, metadata: Metadata) -> Trajectory:
    if isinstance(entry, np.ndarray) and entry.ndim == 3:
        return _build_trajectory(metadata, entry, 0)
    items = _to_list(entry)
    if len(items) not in (2, 3):
        raise InputError(f"An entry has {len(items)} items; expected 2 or 3.")
    return _build_trajectory(metadata, *items)


def _load_group(path: Path, name: str, metadata: Metadata) -> Trajectory:
    with hdf5.open_group(path, name) as group:
        position, types = (hdf5.read_array(group, key) for key in ("positions", "particle_type"))
        material = hdf5.read_array(group, MATERIAL_FIELD) if MATERIAL_FIELD in group else None
        notes = _describe_unused(group, ["positions", "particle_type", MATERIAL_FIELD])
        return _build_trajectory(metadata, position, types, material).with_notes(*notes)


def _build_trajectory(
    metadata: Metadata, position: Any, types: Any, material: Any = None, context: Any = None
) -> Trajectory:
    """Build a trajectory. `types` and `material` may each be a scalar for all particles."""
    trajectory = Trajectory(position)

    def broadcast_to_nodes(name: str, values: Any) -> np.ndarray:  # [1, nodes, channels]
        array = validate_array(name, values)
        return (np.full(trajectory.nodes, array.item()) if array.size == 1 else array)[None]

    node_type = broadcast_to_nodes("particle_type", types)[0]
    has_standard_types = bool(np.isin(node_type, list(_TYPE_NAMES)).all())
    return replace(
        trajectory,
        dt=metadata.dt or 1.0,
        node_type=node_type,
        fields={}
        if material is None
        else {MATERIAL_FIELD: broadcast_to_nodes(MATERIAL_FIELD, material)},
        parameters={} if context is None else {"context": context},
        bounds=None if metadata.bounds is None else np.array(metadata.bounds),
        declared=Declared(
            radius=metadata.default_connectivity_radius,
            prescribed_types=(KINEMATIC_TYPE,),
            type_names=_TYPE_NAMES if has_standard_types else {},
        ),
    )
