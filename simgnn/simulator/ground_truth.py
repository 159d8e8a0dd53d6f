"""Whether a source holds a solver's result, or only the description of a new case."""

import numpy as np

from simgnn.data.lazy_array import iterate_chunks
from simgnn.data.trajectory import Trajectory
from simgnn.metadata.schema import DatasetMetadata


def find_ground_truth(source: Trajectory, metadata: DatasetMetadata) -> Trajectory | None:
    """Return the solver's frames in `source`, which may be a rollout, or None if it has none.

    A new case has as many frames as its forcing, but only repeats its initial state.
    """
    is_rollout = source.first_predicted is not None or source.reference is not None
    truth = source.reference if is_rollout else source
    if truth is None or truth.declared.sketched:
        return None
    predicted_fields = metadata.get_fields("state", "output")
    has_dynamics = metadata.predicts_motion or any(
        any(field.change.low + field.change.high) for field in metadata.get_fields("state").values()
    )
    if not has_dynamics:  # the training data is constant too, so the values are the result
        return truth if predicted_fields.keys() & truth.fields.keys() else None
    kinematic_types = [*metadata.prescribed_types, *truth.declared.prescribed_types]
    quantities = [(truth.position, kinematic_types)] + [
        (truth.fields[name], field.prescribed_types)
        for name, field in predicted_fields.items()
        if name in truth.fields
    ]
    for series, prescribed_types in quantities:
        mask = ~np.isin(truth.node_type, prescribed_types)
        if any((chunk != series[0]).any((0, 2))[mask].any() for chunk in iterate_chunks(series)):
            return truth
    return None
