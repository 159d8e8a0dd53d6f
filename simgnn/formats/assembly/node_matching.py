"""Match the rows of each frame to the nodes of a trajectory."""

from collections.abc import Sequence

import numpy as np

from simgnn.data.hdf5 import MAX_ARRAY_BYTES
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.geometry.box import estimate_spacing

_MAX_CHECKED_FRAME_PAIRS = 24  # for reordered rows
_MISSING_IDS_HINT = (
    "the rows cannot be matched without identifiers. Write each particle's identifier as an array "
    "or column named 'id'."
)


class NodeTable:
    """The union of the nodes of all frames, and a mask of the nodes present in each frame."""

    def __init__(self, frames: Sequence[RawFrame]) -> None:
        """Index the nodes of `frames`, each of which must be sorted by `sort_by_id`."""
        first, self.ids, self.alive = frames[0], frames[0].ids, None
        for frame in frames:
            if (frame.ids is None) != (first.ids is None):
                raise InputError(f"Only one of {first.label} and {frame.label} has identifiers.")
            if frame.ids is None and len(frame.position) != len(first.position):
                raise InputError(
                    f"{first.label} has {len(first.position)} particles and {frame.label} has "
                    f"{len(frame.position)}, and {_MISSING_IDS_HINT}"
                )
        frame_ids = [frame.ids for frame in frames if frame.ids is not None]
        if all(np.array_equal(ids, frame_ids[0]) for ids in frame_ids):
            return
        self.ids = np.unique(np.concatenate(frame_ids))
        max_table_size = min(MAX_ARRAY_BYTES // 24, 200 * sum(map(len, frame_ids)))
        if len(self.ids) * len(frames) > max_table_size:
            raise InputError(
                f"The frames contain {len(self.ids):,} distinct identifiers, too many for "
                f"{len(frames)} frames of about {len(first.position):,} particles. Check that each "
                "particle keeps its identifier across frames."
            )
        self.alive = np.zeros((len(frames), len(self.ids)), bool)
        for mask, ids in zip(self.alive, frame_ids, strict=True):
            mask[np.searchsorted(self.ids, ids)] = True

    def stack_values(self, arrays: Sequence[np.ndarray]) -> np.ndarray:  # [frames or 1, nodes, ...]
        """Stack per-frame `arrays`. An absent node repeats its previous values, or its first."""
        if self.alive is None:
            is_constant = all(np.array_equal(values, arrays[0]) for values in arrays)
            return np.stack(arrays[:1] if is_constant else arrays)
        dtype = np.result_type(*{values.dtype for values in arrays})
        table = np.zeros((*self.alive.shape, *arrays[0].shape[1:]), dtype)
        for mask, values in zip(self.alive[::-1], arrays[::-1], strict=True):
            table[0, mask] = values
        for frame in range(1, len(table)):
            table[frame] = table[frame - 1]
            table[frame, self.alive[frame]] = arrays[frame]
        return table[:1].copy() if (table == table[0]).all() else table


def sort_by_id(frame: RawFrame) -> RawFrame:
    if frame.ids is None or (np.diff(frame.ids) > 0).all():
        return frame
    frame = frame.select_nodes(np.argsort(frame.ids, kind="stable"))
    assert frame.ids is not None
    duplicates = frame.ids[1:][np.diff(frame.ids) == 0]
    if len(duplicates):
        raise InputError(f"{frame.label} has the identifier {duplicates[0]} more than once.")
    return frame


def check_row_order(trajectory: Trajectory, labels: Sequence[str]) -> None:
    """Raise if the rows of `trajectory`, which has no identifiers, are reordered between frames."""
    box, step_count = trajectory.box, len(trajectory.position) - 1
    if trajectory.nodes < 8:
        return

    frames = np.linspace(0, step_count - 1, min(step_count, _MAX_CHECKED_FRAME_PAIRS))
    for frame in np.unique(frames.astype(int)).tolist():
        position, next_position = trajectory.position[frame : frame + 2].astype(np.float64)
        # Predict `next_position` with zero displacement, each adjacent step's, and the median.
        adjacent_steps = [f for f in (frame - 1, frame + 1) if 0 <= f < step_count]
        predictions = [
            position,
            *(
                position + box.compute_displacements(trajectory.position[f : f + 2])[0]
                for f in adjacent_steps
            ),
        ]
        predictions.append(
            position + np.median(box.compute_offset(next_position, position), axis=0)
        )
        residual = np.min(
            [np.linalg.norm(box.compute_offset(next_position, p), axis=1) for p in predictions],
            axis=0,
        )
        tree = box.build_tree(position)
        spacing = estimate_spacing(tree)
        outliers = residual > 0.5 * spacing
        if outliers.sum() < 2:
            continue
        # A reordered row lies at another outlier's prediction (swapped), or anywhere (scattered).
        outlier_points = box.to_tree_coordinates(next_position[outliers])
        match_distance = np.min(
            [box.build_tree(p[outliers]).query(outlier_points)[0] for p in predictions], 0
        )
        match_tolerance = np.minimum(0.2 * spacing, 0.1 * residual[outliers])
        scatter_threshold = max(3 * spacing, 0.3 * np.linalg.norm(position.std(0)))
        is_swapped = np.mean(match_distance < match_tolerance) > 0.7
        is_scattered = np.mean(residual > scatter_threshold) > 0.4
        if is_swapped or is_scattered:
            raise InputError(
                f"The row order changes between {labels[frame]} and {labels[frame + 1]}, and "
                f"{_MISSING_IDS_HINT}"
            )
