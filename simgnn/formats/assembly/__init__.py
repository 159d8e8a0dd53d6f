"""Assemble a solver's frames into a trajectory. All frame-based readers share this step."""

from collections.abc import Iterable

from simgnn.config import DataSettings
from simgnn.data.periodicity import infer_periodic_axes
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.formats.assembly.domain import unify_bounds
from simgnn.formats.assembly.flat_axis import drop_flat_axis
from simgnn.formats.assembly.node_matching import check_row_order
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.assembly.stacking import stack_frames
from simgnn.formats.assembly.timeline import Timeline, select_frames
from simgnn.formats.assembly.times import apply_time_step


def assemble_trajectory(
    source: str, raw_frames: Iterable[RawFrame], settings: DataSettings
) -> Trajectory:
    """Assemble `raw_frames` at their own frame time."""
    return apply_time_step(*assemble_frames(source, raw_frames, settings))


def assemble_frames(
    source: str, raw_frames: Iterable[RawFrame], settings: DataSettings
) -> tuple[Trajectory, Timeline]:
    """Sort `raw_frames` by time, align their nodes by identifier and drop a constant axis."""
    all_frames = list(raw_frames)
    nonempty_frames = [frame for frame in all_frames if len(frame.position)]
    if not nonempty_frames:
        raise InputError(f"{source} contains no frame with at least one node.")
    frames, timeline, notes = select_frames(nonempty_frames)
    if len({frame.position.shape[1] for frame in frames}) > 1:
        raise InputError(f"The frames of {source} have different numbers of coordinates.")
    frames = unify_bounds(frames)
    notes += [note for frame in all_frames for note in frame.declared.notes]  # of dropped ones too
    if empty_count := len(all_frames) - len(nonempty_frames):
        notes.append(f"Left out for having no nodes: {empty_count} of the frames.")
    trajectory = stack_frames(frames, settings).with_notes(*notes)
    trajectory = infer_periodic_axes(drop_flat_axis(trajectory))
    if trajectory.cells is None and trajectory.node_id is None:
        check_row_order(trajectory, [frame.label for frame in frames])
    return trajectory, timeline
