"""Hold-out of missing `valid` and `test` splits from the training data, and their later lookup."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from simgnn.console import log
from simgnn.data.dataset import SPLITS, Dataset, Entry
from simgnn.data.holdout import FrameRange, describe_case, plan_spans
from simgnn.data.provenance import Fingerprint, Signature, SignatureIndex
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError, make_unknown_name_error
from simgnn.schema import FrozenModel

# The declared values that change what is learned.
_DECLARED_PHYSICS = {
    "radius", "spacing", "prescribed_types", "mirror_axes", "swap_axes", "derived", "outside_force",
}  # fmt: skip


@dataclass(frozen=True)
class SplitItem:
    entry: Entry
    first: int = 0  # first frame of the split; earlier frames serve as input history
    stop: int | None = None

    def read(self, history: int = 0) -> Trajectory:
        """Read the split's frames, preceded by up to `history` earlier frames."""
        trajectory = self.entry.read()
        if trajectory.first_predicted is not None:
            log.warning(
                "%s is a rollout. Its predicted frames are used as ground truth.", self.entry
            )
        return trajectory.window(max(0, self.first - history), self.stop)


@dataclass(frozen=True)
class Selection:
    items: list[SplitItem]
    split: str  # what `items` are to the run, which may differ from the requested split
    is_training_source: bool  # whether the data contains a trajectory that the run knows


class SplitPlan(FrozenModel):
    fingerprint: str
    """Fingerprint of the source's train split."""
    spans: dict[str, list[FrameRange]]
    """Frame ranges of each split taken from the source's train split, including `train`."""
    signatures: list[Signature] = []  # noqa: RUF012 (pydantic copies defaults)
    """Of the source's train split, then of its valid split. Absent before run version 5."""
    valid_count: int = 0
    """The number of `signatures` that belong to the source's valid split."""
    settings_checksum: int | None = None
    """Checksum of the train split's time step, box, parameters and declared physics."""

    @classmethod
    def from_dataset(cls, data: Dataset) -> SplitPlan:
        signatures, descriptions, settings_checksum, fingerprint = [], [], 0, Fingerprint()
        for entry in data["train"].entries:
            source = entry.load()
            trajectory = entry.apply_overrides(source)
            fingerprint.add_trajectory(source)
            signatures.append(Signature.from_trajectory(source))
            descriptions.append(describe_case(trajectory))
            settings_checksum = _add_settings_checksum(trajectory, settings_checksum)
        spans = plan_spans(signatures, descriptions, [s for s in SPLITS if s not in data])
        valid_entries = data["valid"].entries if "valid" in data else ()
        signatures += [Signature.from_trajectory(entry.load()) for entry in valid_entries]
        return cls(
            fingerprint=str(fingerprint),
            spans=spans,
            signatures=signatures,
            valid_count=len(valid_entries),
            settings_checksum=settings_checksum,
        )

    def log_held_out(self, data: Dataset) -> None:
        for split in self.spans:
            if split != "train":
                description = _describe_items(self.get_split(data, split))
                log.info("The data has no %s split. Holding out %s.", split, description)

    def describe_mismatch(self, data: Dataset) -> str | None:
        """Return how `data` differs from the dataset that this plan was made from, or None."""
        if any(split in data for split in {*self.spans} - {"train"}):
            return "it has a split that the run held out"
        if not self.fingerprint.startswith(f"{len(data['train'])}-"):
            return "it has another number of training trajectories"
        settings_checksum, fingerprint = 0, Fingerprint()
        for entry in data["train"].entries:
            source = entry.load()
            fingerprint.add_trajectory(source)
            trajectory = entry.apply_overrides(source)
            settings_checksum = _add_settings_checksum(trajectory, settings_checksum)
        if not str(fingerprint).startswith(self.fingerprint):
            return "its arrays differ"
        if self.settings_checksum not in (None, settings_checksum):
            return "its dt, box, parameters, radius or prescribed types differ"
        return None

    def get_split(self, data: Dataset, split: str) -> list[SplitItem]:
        """Return `split` of `data`, which must be the dataset that this plan was made from."""
        if split not in self.spans:
            return [SplitItem(entry) for entry in data[split].entries]
        entries = data["train"].entries
        return [SplitItem(entries[span.index], span.first, span.stop) for span in self.spans[split]]

    def resolve_split(self, data: Dataset, split: str, is_scored: bool) -> Selection:
        """Return `split` of `data` if present, else the run's held-out part and what it never saw.

        If `is_scored`, a split that `data` has also loses what the run learned from.
        """
        if split not in SPLITS:
            raise make_unknown_name_error("split", split, SPLITS)
        if not self.signatures:
            return self._resolve_by_fingerprint(data, split)
        index = SignatureIndex(self.signatures)
        if "train" not in data and any(index.find_matches(data.entries[0].load())):
            is_source = len(data.entries) == len(self.signatures) - self.valid_count
            data = data.ensure_train_split() if is_source else data
        entries = data[split].entries if split in data else data.entries
        spans = self._group_spans()
        held_out, unseen, used = list[SplitItem](), list[SplitItem](), set[str]()
        for entry in entries:
            trajectory = entry.load()
            matches = list(index.find_matches(trajectory))
            parts = [
                (name, _shift_span(entry, span, offset, trajectory.frames))
                for signature_index, offset in matches
                for name, span in spans[signature_index]
            ]
            parts = [(name, item) for name, item in parts if item]
            used |= {name for name, _ in parts}
            if not parts:
                unseen.append(SplitItem(entry))
            elif len(matches) == 1 and (item := dict(parts).get(split)):
                held_out.append(item)
        is_known = bool(used)
        if split in data and not is_known and "train" in data:
            is_known = any(index.find_matches(data["train"].entries[0].load()))
        all_items = [SplitItem(entry) for entry in entries]
        if split in data and (split == "train" or not is_scored):
            return Selection(all_items, split, is_known)
        if split not in data and split != "test" and held_out:
            unseen = []
        if not held_out and not unseen:
            actual_split = min(used, key=SPLITS.index)
            log.warning(
                "The data has no trajectory that the run held out for %s or never saw. Using its "
                "%s data.", split, actual_split,
            )  # fmt: skip
            return Selection(all_items, actual_split, is_known)
        if split not in data and held_out:
            log.info("Using the run's held-out %s split: %s.", split, _describe_items(held_out))
        if split not in data and unseen:
            log.info("Using what the run never saw as %s: %s.", split, _describe_items(unseen))
        items = {item.entry: item for item in (*held_out, *unseen)}
        if split in data and (excluded := [i for i in all_items if i.entry not in items]):
            log.warning("Not scored, since the run learned from it: %s.", _describe_items(excluded))
        return Selection([items[entry] for entry in entries if entry in items], split, is_known)

    def _group_spans(self) -> dict[int, list[tuple[str, FrameRange]]]:
        """Map each signature's index to its splits and their frame ranges."""
        train_count = len(self.signatures) - self.valid_count
        named_spans = [(name, span) for name, spans in self.spans.items() for span in spans]
        named_spans += [
            ("valid", FrameRange(index=index)) for index in range(train_count, len(self.signatures))
        ]
        spans = defaultdict(list)
        for name, span in named_spans:
            spans[span.index].append((name, span))
        return spans

    def _resolve_by_fingerprint(self, data: Dataset, split: str) -> Selection:
        """Resolve `split` for a run without signatures, which recognizes only its whole source."""
        source = data.ensure_train_split()
        is_known = self.fingerprint.startswith(f"{len(source['train'])}-") and (
            str(Fingerprint(e.load() for e in source["train"].entries)).startswith(self.fingerprint)
        )
        data = source if is_known else data
        if split in data:
            return Selection([SplitItem(entry) for entry in data[split].entries], split, is_known)
        if not is_known:
            log.info(
                "The data has no %s split, and the run has no record of its training "
                "trajectories. Using all trajectories.", split,
            )  # fmt: skip
            return Selection([SplitItem(entry) for entry in data.entries], "all", False)
        if split not in self.spans:
            raise InputError(f"The data has no {split} split, and the run held none out for it.")
        items = self.get_split(data, split)
        log.info("Using the run's held-out %s split: %s.", split, _describe_items(items))
        return Selection(items, split, True)


def _shift_span(entry: Entry, span: FrameRange, offset: int, frame_count: int) -> SplitItem | None:
    """Return the frames of `entry` in `span`, or None. Frame 0 of `entry` is frame `offset`."""
    if span.stop is None:
        return SplitItem(entry)
    first, stop = max(0, span.first - offset), min(frame_count, span.stop - offset)
    return SplitItem(entry, first, stop) if first < stop else None


def _describe_items(items: Sequence[SplitItem]) -> str:
    descriptions = [
        (f"frames {item.first} to {item.stop - 1} of " if item.stop else "")
        + str(item.entry)
        + (f" ({item.entry.origin})" if item.entry.origin else "")
        for item in items[:4]
    ]
    return ", ".join(descriptions) + (f" and {len(items) - 4} more" if len(items) > 4 else "")


def _add_settings_checksum(trajectory: Trajectory, checksum: int) -> int:
    box, declared = trajectory.box, trajectory.declared.model_dump(include=_DECLARED_PHYSICS)
    arrays = {"": [trajectory.dt, *box.bounds.flat, *box.periodic, *box.walls.flat]}
    for name, values in sorted((arrays | trajectory.parameters).items()):
        checksum = zlib.crc32(name.encode() + np.asarray(values, np.float64).tobytes(), checksum)
    return zlib.crc32(repr(sorted(declared.items())).encode(), checksum)
