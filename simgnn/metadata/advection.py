"""Inference of the vector field that advects the state fields on a static mesh."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from simgnn.data.lazy_array import read_frames_clamped
from simgnn.data.mesh_cache import get_mesh
from simgnn.data.trajectory import Trajectory
from simgnn.geometry.mesh import Mesh
from simgnn.metadata.schema import FieldMetadata

_SAMPLED_TRAJECTORY_COUNT = 4
_SAMPLED_FRAME_COUNT = 4  # per trajectory


def infer_advection_field(
    trajectories: Sequence[Trajectory], fields: Mapping[str, FieldMetadata], dim: int
) -> str | None:
    """Return the state or input field of `dim` channels that best explains the state's change.

    A candidate u scores the squared correlation between -(u . grad) phi and the frame-to-frame
    change of phi, summed over the state channels phi and the sampled frames. The score is
    independent of every field's units. A tie selects the first candidate.
    """
    candidates = [
        name
        for name, field in fields.items()
        if field.role in ("state", "input") and field.channels == dim
    ]
    if len(candidates) < 2:
        return next(iter(candidates), None)
    states = {name: field for name, field in fields.items() if field.role == "state"}
    scores = np.zeros(len(candidates))
    for trajectory, mesh, frame_index in _iterate_sampled_frames(trajectories):
        # [2, nodes, channels]. The mean of the two frames is centered in time on their difference.
        frame_pairs = {
            name: read_frames_clamped(
                trajectory.fields[name], range(frame_index, frame_index + 2)
            ).astype(np.float64)
            for name in {*candidates, *states}
        }
        velocities = [frame_pairs[name].mean(0) for name in candidates]
        for name, field in states.items():
            predicted = ~np.isin(trajectory.node_type, field.prescribed_types)
            if not predicted.any():
                continue
            change = (frame_pairs[name][1] - frame_pairs[name][0])[predicted]
            gradient = _compute_gradient(mesh, frame_pairs[name].mean(0))[predicted]
            for index, velocity in enumerate(velocities):
                advection = -np.einsum("na,nac->nc", velocity[predicted], gradient)
                scores[index] += _compute_squared_correlation(advection, change).sum()
    return candidates[int(scores.argmax())]


def _iterate_sampled_frames(
    trajectories: Sequence[Trajectory],
) -> Iterator[tuple[Trajectory, Mesh, int]]:
    """Yield a trajectory, its mesh in world coordinates, and a frame index before its last."""
    for index in _sample_indices(len(trajectories), _SAMPLED_TRAJECTORY_COUNT):
        trajectory = trajectories[index]
        if (mesh := get_mesh(trajectory)) is None:
            continue
        if trajectory.rest_position is not None:  # a velocity is in world, not rest, coordinates
            mesh = replace(mesh, rest=trajectory.position[0].astype(np.float64), box=trajectory.box)
        for frame_index in _sample_indices(trajectory.frames - 1, _SAMPLED_FRAME_COUNT):
            yield trajectory, mesh, frame_index


def _sample_indices(length: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices in range(`length`)."""
    return np.linspace(0, length - 1, min(length, max_count)).astype(int).tolist()


def _compute_gradient(
    mesh: Mesh,
    values: np.ndarray,  # [nodes, channels]
) -> np.ndarray:  # [nodes, dim, channels]
    differences = values[mesh.edges.senders] - values[mesh.edges.receivers]
    return mesh.sum_by_receiver(mesh.stencil[:, :-1, None] * differences[:, None])


def _compute_squared_correlation(
    x: np.ndarray,  # [nodes, channels]
    y: np.ndarray,  # [nodes, channels]
) -> np.ndarray:  # [channels]; 0 where `x` or `y` is uniform
    x, y = x - x.mean(0), y - y.mean(0)
    norm = np.linalg.norm(x, axis=0) * np.linalg.norm(y, axis=0)
    return np.divide((x * y).sum(0), norm, out=np.zeros_like(norm), where=norm > 0) ** 2
