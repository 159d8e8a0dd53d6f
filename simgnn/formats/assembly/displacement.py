"""Turn fixed points and a displacement vector, as solid mechanics codes write, into motion."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from simgnn.config import DataSettings
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError, make_unknown_name_error
from simgnn.formats.assembly.columns import find_name, normalize_name
from simgnn.formats.assembly.raw_frame import RawFrame

_NAMES = (
    "displacement", "displacements", "disp", "displ", "deformation", "nodaldisplacement",
    "nodaldisplacements", "nodedisplacement", "totaldisplacement", "displacementfield",
    "displacementvector", "soliddisplacement",
)  # fmt: skip
_AMBIGUOUS_NAMES = ("u", "d", "uh")  # a displacement in some codes, and a velocity in others
_RATE_NAMES = ("velocity", "velocities", "vel", "v", "vh", "nodalvelocity", "udot", "ut", "dudt")
_MIN_CORRELATION = 0.95  # of a displacement's steps with the velocity


def find_displacement(frames: Sequence[RawFrame], settings: DataSettings) -> str | None:
    """Return the field that `settings` or its name marks as the displacement, or None."""
    widths = {name: values.shape[1] for frame in frames for name, values in frame.fields.items()}
    vectors = [name for name, width in widths.items() if width in (2, 3)]
    if settings.displacement is None:
        names = [name for name in vectors if normalize_name(name) in _NAMES]
        if len(names) > 1 and _has_fixed_points(frames):
            raise InputError(
                f"{' and '.join(map(repr, names))} may each be the displacement of the nodes. Set "
                "data.displacement to one of them, or to none."
            )
        return names[0] if names else None
    if settings.displacement.lower() == "none":
        return None
    if settings.displacement not in vectors:
        raise make_unknown_name_error("data.displacement", settings.displacement, vectors)
    return settings.displacement


def apply_displacement(
    trajectory: Trajectory, name: str | None, settings: DataSettings
) -> Trajectory:
    """Move the nodes by the field `name`, or by one that the data shows to be a displacement."""
    is_mesh, is_explicit = trajectory.cells is not None, settings.displacement is not None
    points = trajectory.position
    is_fixed = bool((points == points[:1]).all())
    if name is None and is_fixed and not is_explicit:
        name, notes = _infer_displacement(trajectory)
        trajectory = trajectory.with_notes(*notes)
    if name is None:
        return trajectory
    if name not in trajectory.fields:
        if is_fixed:  # reading on would give a mesh that stands still
            raise InputError(
                f"The displacement '{name}' is missing or NaN in some frames. Set "
                "data.displacement=none to read the nodes as fixed."
            )
        return trajectory
    # Small displacements would lose their digits in a float32 sum.
    values = trajectory.fields[name].astype(np.float64)
    dim = max(trajectory.dim, values.shape[2])
    points, values = (np.pad(a, ((0, 0), (0, 0), (0, dim - a.shape[2]))) for a in (points, values))
    # Fixed points may differ by rounding between frames.
    if np.ptp(points, axis=0).max() > 1e-3 * np.ptp(values, axis=0).max():
        return _declare_applied(
            trajectory, name, (points - values)[..., : trajectory.dim], settings
        )
    if not is_explicit and not is_mesh and len(values) == 1:
        # Particle codes write current coordinates, and one frame cannot show otherwise.
        return trajectory.with_notes(
            f"'{name}' is read as a field. If it moves the particles, set data.displacement={name}."
        )
    if dim > trajectory.dim and trajectory.bounds is not None:
        points, values = points[..., :2], values[..., :2]
    position = points[:1] + values
    return replace(
        trajectory,
        position=np.broadcast_to(position, (trajectory.frames, *position.shape[1:])).copy(),
        rest_position=points[0].astype(np.float64) if is_mesh else None,
        fields={key: series for key, series in trajectory.fields.items() if key != name},
    ).with_notes(f"The nodes move by '{name}'. To keep it as a field, set data.displacement=none.")


def _declare_applied(
    trajectory: Trajectory, name: str, rest: np.ndarray, settings: DataSettings
) -> Trajectory:
    """If the points of a mesh include the displacement `name`, then `rest` is their rest shape."""
    tolerance = 1e-5 * np.abs(trajectory.position).max()  # of numbers that were written as text
    motion = np.abs(trajectory.position - trajectory.position[:1]).max()
    drift = np.abs(rest - rest[:1]).max()
    is_applied = drift <= min(tolerance, 0.1 * motion)
    if settings.displacement and not is_applied:
        raise InputError(f"data.displacement is '{name}', but the points move, and not by it.")
    if trajectory.cells is None or not is_applied:
        return trajectory
    return (
        replace(trajectory, rest_position=rest[0])
        .with_declared(derived=(*trajectory.declared.derived, name))
        .with_notes(f"The positions already include '{name}', which gives the rest shape.")
    )


def _has_fixed_points(frames: Sequence[RawFrame]) -> bool:
    return all(np.array_equal(frame.position, frames[0].position) for frame in frames)


def _infer_displacement(trajectory: Trajectory) -> tuple[str | None, list[str]]:
    """Return an ambiguously named vector whose rate is also written as a velocity, and notes."""
    vectors = {k: v for k, v in trajectory.fields.items() if v.shape[2] in (2, 3) and len(v) > 1}
    names = [name for name in vectors if normalize_name(name) in _AMBIGUOUS_NAMES]
    for name in names:
        for rate_name, rate in vectors.items():
            if normalize_name(rate_name) in _RATE_NAMES and rate.shape == vectors[name].shape:
                steps, means = (
                    np.diff(vectors[name].astype(np.float64), axis=0),
                    rate[1:] + rate[:-1],
                )
                scale = np.linalg.norm(steps) * np.linalg.norm(means)
                if len(steps) > 1 and np.vdot(steps, means) > _MIN_CORRELATION * scale > 0:
                    return name, []
    if find_name(trajectory.fields, ("p", "prgh", "pressure")):  # a flow
        return None, []
    return None, [
        f"'{name}' is read as a field. If it moves the nodes, set data.displacement={name}."
        for name in names
    ]
