"""Particle insertion and removal: outlet planes, and frame windows with a constant node set."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from simgnn.data.holdout import MIN_FRAME_COUNT
from simgnn.data.lazy_array import find_changing_nodes
from simgnn.data.trajectory import Trajectory
from simgnn.metadata.schema import Outlet

_MIN_PERSISTENT_FRACTION = 0.6  # of a window's particles, which must be active in all its frames
_MIN_EXIT_COUNT = 3  # particles that must cross a plane for it to be an outlet


class ConstantNodeWindows(Sequence[Trajectory]):
    """Windows that cover the trajectories, each with only the nodes active in all its frames.

    The remaining inference can then ignore particle insertion and removal.
    """

    def __init__(self, trajectories: Sequence[Trajectory]) -> None:
        self.trajectories = trajectories
        self.max_frame_count, self.has_particle_events = 0, False
        self.frame_ranges: list[tuple[int, int, int]] = []  # trajectory index, start, stop
        self.cached_trajectory: tuple[int, Trajectory] | None = None
        exit_segments, extents = [], []
        for index, trajectory in enumerate(trajectories):
            self.max_frame_count = max(self.max_frame_count, trajectory.frames)
            if trajectory.alive is None:
                self.frame_ranges.append((index, 0, trajectory.frames))
                continue
            self.has_particle_events = True
            self.frame_ranges += [
                (index, start, stop) for start, stop in _find_frame_ranges(trajectory.alive)
            ]
            is_moving = find_changing_nodes(trajectory.position)[0]
            for chunk in trajectory.iterate_chunks():
                active = np.ones((1, 1), bool) if chunk.alive is None else chunk.alive
                frame, node = np.nonzero(active[:-2] & active[1:-1] & ~active[2:])
                last_position = chunk.position[frame + 1, node].astype(np.float64)
                velocity = chunk.box.compute_offset(last_position, chunk.position[frame, node])
                exit_segments.append(np.stack([last_position, last_position + velocity], 1))
                if (position := chunk.position[:, is_moving]).size:
                    extents += [position.min((0, 1)), position.max((0, 1))]
        self.outlets = (
            _infer_outlets(np.concatenate(exit_segments), np.array(extents)) if extents else []
        )

    def __len__(self) -> int:
        return len(self.frame_ranges)

    def __getitem__(self, index: Any) -> Any:
        trajectory_index, start, stop = self.frame_ranges[index]
        if self.cached_trajectory is None or self.cached_trajectory[0] != trajectory_index:
            self.cached_trajectory = trajectory_index, self.trajectories[trajectory_index]
        trajectory = self.cached_trajectory[1]
        if trajectory.alive is None:
            return trajectory
        persistent = np.asarray(trajectory.alive[start:stop].all(0))
        return trajectory.window(start, stop).select_nodes(persistent)


def _find_frame_ranges(active: np.ndarray) -> list[tuple[int, int]]:  # [frames, nodes] bool
    """Cover the frames with (start, stop) ranges over which most active nodes stay active."""
    ranges, start, active_counts = list[tuple[int, int]](), 0, active.sum(1)
    while not ranges or start + MIN_FRAME_COUNT <= len(active):
        stop = min(start + MIN_FRAME_COUNT, len(active))
        persistent = active[start:stop].all(0)
        while stop < len(active):
            extended = persistent & active[stop]
            if extended.sum() < _MIN_PERSISTENT_FRACTION * active_counts[start : stop + 1].max():
                break
            persistent, stop = extended, stop + 1
        ranges.append((start, stop))
        start = max(start + 1, stop - MIN_FRAME_COUNT + 1)
    return [(start, stop) for start, stop in ranges if active[start:stop].all(0).any()]


def _infer_outlets(
    exit_segments: np.ndarray,  # [removed particles, 2, dim] last and extrapolated next position
    extents: np.ndarray,  # [2 x chunks, dim] coordinate minima and maxima of the moving particles
) -> list[Outlet]:
    """Find planes that bound all particles and that several were about to cross when removed."""
    outlets = []
    for axis in range(exit_segments.shape[2]):
        for sign in (-1, 1):
            max_coordinate = (sign * extents[:, axis]).max()
            last, extrapolated = sign * exit_segments[..., axis].T
            crosses = (extrapolated > max_coordinate) & (extrapolated > last)
            if crosses.sum() >= max(_MIN_EXIT_COUNT, 0.1 * len(exit_segments)):
                offset = sign * (max_coordinate + extrapolated[crosses].min()) / 2
                cutoff = 2 * float((extrapolated - last)[crosses].max())
                outlets.append(Outlet(axis=axis, sign=sign, offset=float(offset), cutoff=cutoff))
    return outlets
