"""Refusal of data that is compatible with a model, but far outside what it was trained on."""

import numpy as np

from simgnn.data.lazy_array import read_frames_clamped
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.metadata.coverage import (
    compute_size_ratio,
    get_element_size_range,
    measure_element_size,
)
from simgnn.metadata.periodicity import check_inside_periodic_box
from simgnn.metadata.schema import CONSTANT_REASON, DatasetMetadata

# A mesh that is refined or coarsened once is still of use, and `RangeMonitor` reports it.
_MAX_SIZE_RATIO = 2.4


def check_coverage(metadata: DatasetMetadata, trajectory: Trajectory) -> None:
    """Check the element size, the periodic box and the constant fields. Reads only frame 0."""
    box = metadata.domain.get_box(trajectory)
    size = measure_element_size(trajectory, box, metadata.prescribed_types)
    if compute_size_ratio(metadata, size) > _MAX_SIZE_RATIO:
        low, high = get_element_size_range(metadata)
        raise InputError(
            f"The data's {'median edge length' if metadata.mesh else 'particle spacing'} is "
            f"{size:.3g}, but the model was trained on sizes from {low:.3g} to {high:.3g}. Convert "
            "the data to the training data's units and resolution, or train on this size too."
        )
    check_inside_periodic_box(trajectory, trajectory.position[:1], box, metadata)
    check_constant_fields(metadata, trajectory, 0)


def check_constant_fields(metadata: DatasetMetadata, trajectory: Trajectory, frame: int) -> None:
    """Raise InputError if a channel that was constant in training differs at `frame`."""
    for name in list_constant_fields(metadata, trajectory):
        values = read_frames_clamped(trajectory.fields[name], frame)
        if trajectory.alive is not None:
            values = values[read_frames_clamped(trajectory.alive, frame)]
        for node, channel in np.argwhere(find_changed_constants(metadata, name, values))[:1]:
            field = metadata.fields[name]
            label = f"Channel {channel} of the field" if field.channels > 1 else "The field"
            raise InputError(
                f"{label} '{name}' is {values[node, channel]:.7g} in frame {frame}, but was always "
                f"{field.values.low[channel]:.7g} in the training data, so the model has not "
                "learned its effect. Train on data in which it varies"
                + (", or leave it out with data.ignore." if field.role == "ignored" else ".")
            )


def list_constant_fields(metadata: DatasetMetadata, trajectory: Trajectory) -> list[str]:
    """Return the fields of `trajectory` that could drive it, and had a constant channel."""
    return [
        name
        for name, field in metadata.fields.items()
        if field.role in ("state", "input") or field.reason == CONSTANT_REASON
        if field.role != "ignored" or name != metadata.initial_velocity_field
        if name in trajectory.fields and trajectory.fields[name].shape[2] == field.channels
        if np.equal(field.values.low, field.values.high).any()
    ]


def find_changed_constants(metadata: DatasetMetadata, name: str, values: np.ndarray) -> np.ndarray:
    """Mark the `values`, [..., channels], that differ from a constant of the field `name`."""
    field = metadata.fields[name]
    low, high = np.array([field.values.low, field.values.high])
    if field.role != "ignored":
        low, high = metadata.get_covered_range(field.values)
    return (low == high) & (np.abs(values - low) > field.rounding_error)
