"""Read and sample frames, and remove outlier nodes from the samples."""

import numpy as np

from simgnn.data.lazy_array import read_frames_clamped
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError

MAX_MAGNITUDE = 1e150
_OUTLIER_FRACTION = 0.01
_TARGET_VALUE_COUNT = 1_000_000


def read_frame(series: np.ndarray, frame: int | range) -> np.ndarray:  # series: [frames or 1, ...]
    """Read `frame` as float64, with diverged values clipped so that their squares are finite."""
    return read_frames_clamped(series, frame).astype(np.float64).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)


def check_magnitude(label: str, limits: np.ndarray) -> None:
    """Raise InputError if the `limits` of a scale are near the clipped values."""
    if np.abs(limits).max(initial=0) >= MAX_MAGNITUDE / 2:
        raise InputError(f"{label} exceed {MAX_MAGNITUDE / 2:g}, which is too large to draw.")


def read_positions(trajectory: Trajectory, frame: int) -> np.ndarray:  # [nodes, dim] float64
    """Return the positions at `frame`, wrapped into the box on periodic axes."""
    return trajectory.box.wrap_position(read_frame(trajectory.position, frame))


def sample_frame_indices(trajectory: Trajectory) -> np.ndarray:  # [samples]
    """Return uniformly spaced frames, including the first and last; fewer for many nodes."""
    sample_count = min(trajectory.frames, max(4, min(200, _TARGET_VALUE_COUNT // trajectory.nodes)))
    return np.linspace(0, trajectory.frames - 1, sample_count).round().astype(int)


def remove_outliers(samples: np.ndarray) -> np.ndarray:  # [frames, nodes, C] -> [inliers, C]
    """Drop values over twice as far from the median as those of nearly all other nodes."""
    distance = np.abs(samples - np.median(samples, axis=(0, 1))).max(axis=2)  # [frames, nodes]
    max_distances = np.sort(distance.max(axis=0))
    outlier_count = (
        max(1, int(_OUTLIER_FRACTION * len(max_distances))) if len(max_distances) > 2 else 0
    )
    # With few nodes, one large distance is not evidence of an outlier.
    factor = 2 if len(max_distances) > 20 else 20
    return samples[distance <= (factor * max_distances[-1 - outlier_count] or np.inf)]
