"""Read text files that are a series of frames, each a header and rows: LAMMPS dumps and XYZ.

Such a file may be compressed, may end inside a frame, and may contain several runs.
"""

import io
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from compression import zstd
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from simgnn.config import DataSettings
from simgnn.data.dataset import Dataset
from simgnn.errors import InputError
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.assembly.runs import split_runs
from simgnn.formats.frame_source import open_frames
from simgnn.formats.text.files import find_numbered_sibling, is_compressed, open_text
from simgnn.formats.text.truncation import (
    HISTORY_FRAME_COUNT,
    TruncatedFileError,
    is_last_value_cut,
)

# With these options, encoding the text again gives the file's bytes, and so its offsets.
_ENCODING = {"encoding": "utf-8", "errors": "surrogateescape"}


@dataclass(frozen=True, eq=False)
class TextFrame:
    """A frame whose rows are not parsed yet."""

    lines: list[str]  # all of its text, including the header and blank lines
    rows: list[str]  # one for each node
    is_complete: bool  # false if the header or some rows are missing
    time: float | None = None
    step: float | None = None
    id_index: int | None = None  # the column of node identifiers


@dataclass(frozen=True)
class TextFormat:
    split_frames: Callable[[Path, Iterable[str]], Iterator[TextFrame]]  # (path, lines)
    parse_frame: Callable[[str, TextFrame], RawFrame]  # (label, frame)

    def read_frames(self, path: Path) -> Iterator[RawFrame]:
        for index, (frame, notes) in enumerate(self._iterate_complete_frames(path)):
            yield self.parse_frame(f"{path}, frame {index}", frame).with_notes(*notes)

    def open_runs(self, path: Path, settings: DataSettings) -> Dataset | None:
        """Return one trajectory for each run in `path`, or None if it contains a single run."""
        stamps = [(frame.time, frame.step) for frame, _ in self._iterate_complete_frames(path)]
        series = [np.array(values) for values in zip(*stamps, strict=True) if None not in values]
        clocks = next((values for values in series if np.ptp(values)), None)
        if clocks is None or (np.diff(clocks) > 0).all():
            return None
        loaders = list(self._index_frames(path))
        runs = split_runs(clocks.tolist(), lambda index: loaders[index]())
        if len(runs) == 1 or self._is_partition(path, loaders[0]()):
            return None
        return Dataset.from_datasets([
            open_frames(path, partial(_load_frames, loaders[run.start : run.stop]), settings)
            for run in runs
        ])  # fmt: skip

    def _is_partition(self, path: Path, first_frame: RawFrame) -> bool:
        """Return whether `path` is the file of one process, which is no trajectory by itself."""
        if not (sibling := find_numbered_sibling(path)):
            return False
        try:
            other = next(self.read_frames(sibling), first_frame)
        except InputError:
            return False
        if first_frame.ids is None or other.ids is None or first_frame.step != other.step:
            return False
        return (
            len(other.ids) + len(first_frame.ids) > 0
            and not np.isin(first_frame.ids, other.ids).any()
        )

    def _iterate_complete_frames(
        self, path: Path, skipped_lines: list[str] | None = None
    ) -> Iterator[tuple[TextFrame, tuple[str, ...]]]:
        """Yield each frame with notes on the incomplete frames that follow it.

        The lines of those are appended to `skipped_lines`.
        """
        recent_frames = deque[TextFrame](maxlen=HISTORY_FRAME_COUNT - 1)
        notes: tuple[str, ...] = ()
        lines = _Lines(path)
        frames = itertools.chain(self.split_frames(path, lines), [None])
        for index, (frame, next_frame) in enumerate(itertools.pairwise(frames)):
            assert frame is not None
            if next_frame is None:
                is_cut = not frame.is_complete or _ends_inside_row(path, frame, recent_frames)
            else:  # an interrupted run, to which its restart was appended
                is_cut = not frame.is_complete and not _is_later(next_frame, frame)
            if not is_cut:
                if recent_frames:
                    yield recent_frames[-1], notes
                recent_frames.append(frame)
                notes = ()
            elif recent_frames:
                notes += (f"{path.name}, frame {index} is incomplete, and is left out.",)
                if skipped_lines is not None:
                    skipped_lines += frame.lines
            else:
                raise TruncatedFileError(f"{path} is incomplete: it ends inside its first frame.")
        if lines.is_truncated and not notes:
            notes = (f"{path.name} is incomplete: its compressed stream has no end marker.",)
        if recent_frames:
            yield recent_frames[-1], notes

    def _index_frames(self, path: Path) -> Iterator[Callable[[], RawFrame]]:
        """Yield a loader for each frame, whose cost does not depend on the frame's offset."""
        offset, skipped_lines = 0, list[str]()
        for index, (frame, notes) in enumerate(self._iterate_complete_frames(path, skipped_lines)):
            data = "".join(frame.lines).encode(**_ENCODING)
            # A compressed stream has no random access, so its frames are kept in memory.
            read_bytes = (
                partial(zstd.decompress, zstd.compress(data, 1))
                if is_compressed(path)
                else partial(_read_byte_range, path, offset, len(data))
            )
            yield partial(self._load_frame, path, index, read_bytes, notes)
            offset += len(data) + len("".join(skipped_lines).encode(**_ENCODING))
            skipped_lines.clear()

    def _load_frame(
        self, path: Path, index: int, read_bytes: Callable[[], bytes], notes: tuple[str, ...]
    ) -> RawFrame:
        lines = io.StringIO(read_bytes().decode(**_ENCODING), newline="")
        frame = next(self.split_frames(path, lines), None)
        if frame is None:
            raise InputError(f"{path} has changed since it was opened.")
        return self.parse_frame(f"{path}, frame {index}", frame).with_notes(*notes)


class _Lines:
    """The lines of a file, as far as its compressed stream was written."""

    def __init__(self, path: Path) -> None:
        self.path, self.is_truncated = path, False

    def __iter__(self) -> Iterator[str]:
        with open_text(self.path, newline="", **_ENCODING) as stream:
            try:
                yield from stream
            except EOFError:
                self.is_truncated = True


def clean_line(line: str) -> str:
    """Remove byte order marks, undecodable bytes and surrounding whitespace from a header line."""
    return line.encode(errors="replace").decode().replace("\ufeff", "").strip(" \t\r\n\x1a\xa0")


def parse_rows(label: str, rows: Sequence[str], is_text: Sequence[bool]) -> list[np.ndarray]:
    """Return the whitespace-separated columns of `rows`, as text or as float64."""
    dtype = [(f"f{k}", "U32" if flag else "f8") for k, flag in enumerate(is_text)]
    if any(is_text) and not all(map(str.isascii, rows)):
        rows = list(map(clean_line, rows))
    try:
        table = np.loadtxt(rows, dtype, comments="#", ndmin=1) if rows else np.zeros(0, dtype)
    except ValueError as error:
        raise InputError(f"{label}: {clean_line(str(error).split(';')[0])}") from None
    if len(table) != len(rows):
        raise InputError(f"{label} has a blank line or a comment among its rows.")
    return [table[name] for name, _ in dtype]


def _ends_inside_row(path: Path, frame: TextFrame, earlier_frames: Iterable[TextFrame]) -> bool:
    if not frame.rows or frame.rows[-1].endswith(("\n", "\r")):
        return False
    frames = [*(earlier_frame.rows for earlier_frame in earlier_frames), frame.rows]
    previous_rows = frame.rows[:-1] or frames[0]
    is_short = bool(previous_rows) and len(frame.rows[-1].split()) < len(previous_rows[0].split())
    if is_short or frame.rows[-1][-1].isspace():
        return is_short
    return is_last_value_cut(path, frames, str.split, frame.id_index)


def _is_later(frame: TextFrame, previous: TextFrame) -> bool:
    clock_pairs = ((frame.step, previous.step), (frame.time, previous.time))
    return any(a is not None and b is not None and a > b for a, b in clock_pairs)


def _read_byte_range(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _load_frames(loaders: Sequence[Callable[[], RawFrame]]) -> Iterator[RawFrame]:
    return (load() for load in loaders)
