"""Interpolation of frames with different meshes onto a common mesh."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.geometry.interpolation import build_interpolation_matrix

# How far a point may lie outside a mesh of the same domain, in sizes of the nearest cell. A chord
# that spans a quarter of a circle misses it by 0.21 of its length.
_MAX_GAP = 0.25


def on_one_mesh(frames: Sequence[Trajectory]) -> Trajectory:
    """Join single-frame trajectories by interpolating to the first mesh with the most nodes.

    If `rest_position` is present, points are located in rest space and positions are interpolated
    too. Otherwise all frames must cover the same domain. All other attributes, including `dt`, come
    from the target mesh's frame.
    """
    if not frames:
        raise InputError("frames is empty: at least one frame is required.")

    def get_signature(frame: Trajectory) -> tuple:
        rest_dim = None if frame.rest_position is None else frame.rest_position.shape[1]
        return frame.dim, rest_dim, {name: values.shape[2] for name, values in frame.fields.items()}

    for index, frame in enumerate(frames):
        if frame.cells is None or frame.frames != 1:
            raise InputError(f"Frame {index} must be a single frame with cells, but is {frame}.")
        if float(np.abs(frame.rest).max()) > 1e100:  # distances would overflow
            raise InputError(f"Frame {index} has a coordinate of magnitude above 1e100.")
        if get_signature(frame) != get_signature(frames[0]):
            raise InputError(f"Frames 0 and {index} differ in their fields or dimensions.")
    target_index = max(range(len(frames)), key=lambda index: frames[index].nodes)
    target = frames[target_index]
    target_mesh, has_rest_position = target.build_mesh(), target.rest_position is not None
    position, fields = [], {name: list[np.ndarray]() for name in target.fields}
    for index, frame in enumerate(frames):
        if has_rest_position:
            weights = build_interpolation_matrix(frame.build_mesh(), target_mesh.rest)
        else:
            weights = interpolate_to_points(frame, target_mesh.rest, _get_cell_nodes(target))
            points = frame.rest[_get_cell_nodes(frame)]
            if weights is None or interpolate_to_points(target, points) is None:
                raise InputError(
                    f"The mesh is remeshed and its domain moves: frames {index} and {target_index} "
                    "cover different regions, and their nodes cannot be matched. Write a "
                    "displacement vector (see data.displacement), or give each frame's "
                    "rest_position."
                )
        position.append((weights @ frame.position[0]).astype(target.position.dtype))
        for name, series in fields.items():
            values = frame.fields[name][0]
            if values.dtype.kind == "f":
                series.append((weights @ values).astype(np.result_type(values, np.float32)))
            else:  # a label takes the value of the nearest corner
                series.append(values[weights.argmax(axis=1)])
    note = f"The mesh changes over time. All frames are interpolated to frame {target_index}'s mesh"
    return replace(
        target,
        position=_remove_rounding_noise(np.stack(position))
        if has_rest_position
        else target.position,
        fields={name: _remove_rounding_noise(np.stack(series)) for name, series in fields.items()},
    ).with_notes(f"{note}." if has_rest_position else f"{note}, which stands still.")


def interpolate_to_points(
    frame: Trajectory,
    points: np.ndarray,  # [points, rest dim]
    checked: np.ndarray | slice = slice(None),
) -> sparse.csr_array | None:  # [points, nodes]
    """Return interpolation weights, or None if one of `points[checked]` is outside the mesh."""
    mesh = frame.build_mesh()
    weights = build_interpolation_matrix(mesh, points.astype(np.float64))
    gaps = np.linalg.norm(weights @ mesh.rest - points, axis=1)
    corners = mesh.rest[weights.indices.reshape(len(points), -1)]  # of each point's simplex
    sizes = np.linalg.norm(corners - np.roll(corners, 1, 1), axis=2).max(1)
    return weights if (gaps <= _MAX_GAP * sizes)[checked].all() else None


def _get_cell_nodes(frame: Trajectory) -> np.ndarray:
    assert frame.cells is not None
    return np.unique(frame.cells[frame.cells >= 0])


def _remove_rounding_noise(series: np.ndarray) -> np.ndarray:  # [frames, nodes, channels]
    """Make values exactly constant in time where they vary only by interpolation rounding error."""
    if series.dtype.kind != "f":
        return series
    tolerance = 16 * np.finfo(series.dtype).eps * np.abs(series).max()
    return np.where(np.ptp(series, axis=0) <= tolerance, series[0], series)
