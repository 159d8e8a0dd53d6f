"""Select the quantity that is colored, and the one whose error is shown.

A quantity is identified by its path in the native file: `position` or `fields/NAME`.
"""

import numpy as np

from simgnn.data.lazy_array import is_constant
from simgnn.data.trajectory import Trajectory
from simgnn.viz.sampling import read_frame, sample_frame_indices

POSITION, FIELD_PREFIX = "position", "fields/"


def resolve_color_name(trajectory: Trajectory, name: str) -> str:
    """Resolve `auto`, and `speed` where no motion is predicted, to `speed` or a field name."""
    if name not in ("auto", "speed") or name in trajectory.fields:
        return name
    if name == "speed" and not is_constant(trajectory.position):
        return name
    path = next(iter(_rank_quantities(trajectory)), POSITION)
    return "speed" if path == POSITION else path.removeprefix(FIELD_PREFIX)


def select_error_quantity(rollout: Trajectory, color_name: str) -> str | None:
    """Return the colored field if it has an error, or else the first quantity that has one.

    An input equals its ground truth by construction, so its error is never shown.
    """
    if rollout.reference is None or rollout.reference.nodes != rollout.nodes:
        return None
    true_series = _get_series(rollout.reference)
    paths = [path for path in _rank_quantities(rollout) if path in true_series]
    colored_path = FIELD_PREFIX + resolve_color_name(rollout, color_name)
    if colored_path in paths or _differs_from_truth(rollout, colored_path):
        return colored_path
    return next(iter(paths), None)


def _rank_quantities(trajectory: Trajectory) -> list[str]:
    """List the predicted quantities, or for solver data the changing ones, the default first."""
    series = _get_series(trajectory)
    paths = (
        [path for path in trajectory.declared.predicted if path in series]
        # Another program's rollout, or an earlier version's, does not list them.
        or [path for path in series if _differs_from_truth(trajectory, path)]
        or [path for path, values in series.items() if not is_constant(values)]
        or [path for path in series if path != POSITION]
    )
    return sorted(paths, key=lambda path: (path != POSITION, path != f"{FIELD_PREFIX}velocity"))


def _get_series(trajectory: Trajectory) -> dict[str, np.ndarray]:
    fields = {FIELD_PREFIX + name: values for name, values in trajectory.fields.items()}
    return {POSITION: trajectory.position} | fields


def _differs_from_truth(rollout: Trajectory, path: str) -> bool:
    if (truth := rollout.reference) is None:
        return False
    predicted, reference = _get_series(rollout).get(path), _get_series(truth).get(path)
    if predicted is None or reference is None:
        return False
    frames = sample_frame_indices(min(rollout, truth, key=lambda trajectory: trajectory.frames))
    return any(
        not np.array_equal(read_frame(predicted, frame), read_frame(reference, frame))
        for frame in frames[::-1]
    )
