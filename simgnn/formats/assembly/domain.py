"""Reconcile the boxes that the frames of a trajectory declare."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from simgnn.errors import InputError
from simgnn.formats.assembly.raw_frame import RawFrame

_MAX_PERIOD_CHANGE = 0.2  # relative to the first frame


def unify_bounds(frames: Sequence[RawFrame]) -> list[RawFrame]:
    """Give all `frames` the same bounds.

    A periodic axis that varies is rescaled to its first length. Other varying bounds are infinite.
    """
    first, boxes = frames[0], [frame.bounds for frame in frames if frame.bounds is not None]
    if first.bounds is None or first.periodic is None or len(boxes) < len(frames):
        return [replace(frame, bounds=None, periodic=None) for frame in frames]
    is_varying = (np.array(boxes) != first.bounds).any(0)
    scaled_axes, lengths = is_varying.any(1) & first.periodic, np.diff(boxes)[..., 0]
    bounds = np.where(is_varying & ~first.periodic[:, None], [-np.inf, np.inf], first.bounds)
    if not scaled_axes.any():
        return [replace(frame, bounds=bounds) for frame in frames]
    if not (np.abs(lengths / lengths[0] - 1) <= _MAX_PERIOD_CHANGE)[:, scaled_axes].all():
        raise InputError(
            f"The size of the periodic box changes by more than {_MAX_PERIOD_CHANGE:.0%}. It must "
            "be approximately constant."
        )
    declared = first.declared.with_notes(
        "The periodic box changes, and is scaled to its first size."
    )
    scaled_frames = []
    for frame, box, length in zip(frames, boxes, lengths, strict=True):
        scaled_position = first.bounds[:, 0] + (frame.position - box[:, 0]) * (lengths[0] / length)
        position = np.where(scaled_axes, scaled_position, frame.position)
        scaled_frames.append(replace(frame, position=position, bounds=bounds, declared=declared))
    return scaled_frames
