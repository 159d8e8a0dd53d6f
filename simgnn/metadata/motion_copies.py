"""Detection of fields that merely copy the position, the velocity or the acceleration."""

import numpy as np

from simgnn.data.statistics import RunningMoments
from simgnn.data.trajectory import Trajectory

# Values of `FieldMetadata.reason`, which is stored in statistics.json.
VELOCITY_COPY = "a copy of the velocity"
MOTION_COPY = "a copy of the motion"
_SAMPLE_COUNT = 20_000  # random field values per chunk that are compared with the motion
_COPY_TOLERANCE = 0.05  # the mean squared error, relative to the reference's variance


class MotionComparison:
    """Compares a field with positions, velocities and accelerations, over one trajectory."""

    def __init__(self, dim: int) -> None:
        self.dim, self.rng = dim, np.random.default_rng(0)
        # The references are three velocities, their norms, the position and the acceleration.
        self.reference_moments = RunningMoments(5 * dim + 3)
        self.value_moments: RunningMoments | None = None
        self.squared_errors = np.zeros((1, 1))  # [channels, references]
        self.varies_in_time = False

    def add_chunk(
        self,
        values: np.ndarray,  # [frames or 1, nodes, channels]
        chunk: Trajectory,
        free: np.ndarray,  # [nodes] bool
        displacements: np.ndarray,  # [frames - 1, free nodes, dim]
    ) -> None:
        if not free.any() or len(values) == 1:
            return
        self.varies_in_time = self.varies_in_time or bool((values != values[0]).any())
        frame_index = self.rng.integers(1, len(displacements), _SAMPLE_COUNT)
        free_index = self.rng.integers(free.sum(), size=_SAMPLE_COUNT)
        node_index = np.flatnonzero(free)[free_index]
        samples = values[frame_index, node_index].astype(np.float64)
        backward = displacements[frame_index - 1, free_index] / chunk.dt
        forward = displacements[frame_index, free_index] / chunk.dt
        # A solver may store the velocity at any of these three times.
        velocities = [backward, (backward + forward) / 2, forward]
        position = chunk.position[np.minimum(frame_index, len(chunk.position) - 1), node_index]
        speeds = np.linalg.norm(velocities, axis=2).T
        references = np.hstack([*velocities, speeds, position, (forward - backward) / chunk.dt])
        self.reference_moments.add_values(references)
        self.value_moments = self.value_moments or RunningMoments(samples.shape[1])
        self.value_moments.add_values(samples)
        differences = (references - channel[:, None] for channel in samples.T)
        errors = [np.einsum("nr,nr->r", rows, rows) for rows in differences]
        self.squared_errors = self.squared_errors + errors

    def find_ignore_reasons(self) -> list[str]:
        """Test for near equality, not correlation: temperature may correlate with height."""
        if self.value_moments is None or not self.varies_in_time:
            return []
        dim, reasons = self.dim, []
        max_errors = _COPY_TOLERANCE * self.reference_moments.squared_deviations
        is_varying = self.value_moments.low < self.value_moments.high
        if is_varying.any() and (self.squared_errors < max_errors)[is_varying].any(1).all():
            reasons.append(MOTION_COPY)
        if len(is_varying) >= dim and any(map(self._matches_velocity, range(0, 3 * dim, dim))):
            reasons.append(VELOCITY_COPY)
            if is_varying.sum() <= dim:  # an axis with little motion may not match individually
                reasons.append(MOTION_COPY)
        return reasons

    def _matches_velocity(self, first_column: int) -> bool:
        columns, moments = slice(first_column, first_column + self.dim), self.reference_moments
        variation = moments.squared_deviations[columns].sum()
        variation += moments.count * self.dim * moments.mean[columns].var()
        return bool(np.trace(self.squared_errors[:, columns]) < _COPY_TOLERANCE * variation)
