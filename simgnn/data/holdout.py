"""The choice of the trajectories or frames that stand in for a missing split."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from simgnn.data.lazy_array import is_constant
from simgnn.data.provenance import Signature
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.schema import FrozenModel

MIN_FRAME_COUNT = 3  # needed to compute one acceleration
_SCORED_FRAME_COUNT = 20  # enough for MSE20
_HOLDOUT_FRACTION = 0.1  # of the training data, for each missing split

type CaseDescription = dict[tuple[str, int], float]  # by name and channel


class FrameRange(FrozenModel):
    """Frames `first` to `stop - 1` of one of the source's training trajectories."""

    index: int
    first: int = 0
    stop: int | None = None


def describe_case(trajectory: Trajectory) -> CaseDescription:
    """Return what a sweep may vary: the means of parameters, and fields that are one constant."""
    values = {name: np.atleast_2d(v).mean(0) for name, v in trajectory.parameters.items()}
    for name, field in trajectory.fields.items():
        if (field[0] == field[0, 0]).all() and is_constant(field):
            values[f"fields/{name}"] = field[0, 0]
    return {(name, k): float(x) for name, means in values.items() for k, x in enumerate(means)}


def plan_spans(
    signatures: Sequence[Signature],
    descriptions: Sequence[CaseDescription],
    missing_splits: Sequence[str],
) -> dict[str, list[FrameRange]]:
    """Hold out trajectories for `missing_splits`, or the last frames if there are too few.

    The copies of a held-out trajectory are not trained on.
    """
    copies = defaultdict(list)
    for index, signature in enumerate(signatures):
        copies[signature.get_key()].append(index)
    groups = list(copies.values())
    count = max(1, round(_HOLDOUT_FRACTION * len(groups)))
    selected = _select_cases([descriptions[g[0]] for g in groups], count * len(missing_splits))
    whole_splits = missing_splits[len(missing_splits) - len(selected) // count :]
    frame_splits = missing_splits[: len(missing_splits) - len(whole_splits)]
    held_out = {index for group_index in selected for index in groups[group_index]}
    train = {k: FrameRange(index=k) for k in range(len(signatures)) if k not in held_out}
    spans = {
        split: [FrameRange(index=groups[k][0]) for k in selected[offset :: len(whole_splits)]]
        for offset, split in enumerate(whole_splits)
    }
    if frame_splits:
        group = next(group for group in groups if group[0] in train)
        frame_count = signatures[group[0]].frame_count
        length = max(
            1, round(_HOLDOUT_FRACTION * frame_count), min(_SCORED_FRAME_COUNT, frame_count // 5)
        )
        stop = frame_count - length * len(frame_splits)
        if stop < MIN_FRAME_COUNT:
            raise InputError(
                f"Too few frames: the trajectory has {frame_count}. Training requires "
                f"{MIN_FRAME_COUNT}, plus one for each of {' and '.join(frame_splits)}."
            )
        train |= {index: FrameRange(index=index, stop=stop) for index in group}
        for offset, split in enumerate(frame_splits):
            first = stop + offset * length
            spans[split] = [FrameRange(index=group[0], first=first, stop=first + length)]
    return {"train": list(train.values())} | {split: spans[split] for split in missing_splits}


def _select_cases(descriptions: Sequence[CaseDescription], count: int) -> list[int]:
    """Return up to `count` ascending indices, whose removal keeps the range of every value.

    Where nothing varies they are the last. One case at least is always left.
    """
    case_count = len(descriptions)
    keys = sorted(set.intersection(*map(set, descriptions)))
    values = np.array([[description[key] for key in keys] for description in descriptions])
    values = values[:, np.ptp(values, axis=0) > 0]
    if not values.size or not count:
        return list(range(max(1, case_count - count), case_count))
    scaled = (values - values.min(0)) / np.ptp(values, axis=0)
    is_extreme = np.hstack([scaled == 0, scaled == 1])  # [cases, bounds]
    remaining_counts, order = is_extreme.sum(0), np.lexsort(scaled.T[::-1])
    evenly_spaced = np.linspace(0, case_count - 1, count + 2)[1:-1].round().astype(int)
    most_central = np.argsort(np.linalg.norm(scaled - 0.5, axis=1), kind="stable").tolist()
    selected: set[int] = set()
    for index in [*order[evenly_spaced].tolist(), *most_central]:
        is_redundant = (remaining_counts > is_extreme[index]).all()
        if len(selected) < count and index not in selected and is_redundant:
            selected.add(index)
            remaining_counts -= is_extreme[index]
    if case_count > count + 1:  # with many parameters, every case may be extreme in one
        selected.update([k for k in most_central if k not in selected][: count - len(selected)])
    return sorted(selected)
