"""Decide whether a text file without a final newline was cut inside its last value.

Many writers omit the final newline, so the evidence is how the rest of the column is written.
"""

import re
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from simgnn.errors import InputError
from simgnn.formats.text.files import find_numbered_sibling, open_text

HISTORY_FRAME_COUNT = 4  # the last frame, and three for a quadratic extrapolation
_PEER_ROW_COUNT = 200
_NUMBER = re.compile(r"[-+]?(?=\.?\d)(\d{0,99})(\.\d{0,99})?(?:[eEdD][-+]?(\d{1,3}))?")


class TruncatedFileError(InputError):
    """A file ends inside its only frame."""


def is_last_value_cut(
    path: Path,
    frames: Sequence[Sequence[str]],  # the rows of the last frames, the unterminated row last
    split_row: Callable[[str], list[str]],
    id_index: int | None,  # the column of node identifiers
) -> bool:
    """Return whether the last value in `frames` is a prefix of the value that was written."""
    *earlier_frames, last_frame = frames[-HISTORY_FRAME_COUNT:]
    last_row = split_row(last_frame[-1])
    rows: Iterator[list[str]]
    history = []  # the same node's earlier values
    for frame in earlier_frames:
        if id_index is None or id_index >= len(last_row) - 1:
            rows = map(split_row, frame[len(last_frame) - 1 : len(last_frame)])
        else:
            rows = map(split_row, (row for row in frame if last_row[id_index] in row))
            rows = filter(lambda row: row[id_index : id_index + 1] == [last_row[id_index]], rows)
        history += next(rows, [])[-1:]
    recent_rows = [row for frame in frames for row in frame[-_PEER_ROW_COUNT:]][:-1]
    peers = [cell for row in recent_rows[-_PEER_ROW_COUNT:] for cell in split_row(row)[-1:]]
    return (
        bool(last_row)
        and _is_cut(last_row[-1], peers, history)
        and not _has_unterminated_sibling(path)
    )


def _is_cut(text: str, recent_values: list[str], history: list[str]) -> bool:
    """Compare `text` with the column's `recent_values`, and with its own node's `history`."""
    peers = set(recent_values)
    if history[-1:] == [text] or peers <= {text} or len(recent_values) < 2:
        return False
    constants = set(history) if len(history) > 1 else peers
    if len(constants) == 1 and min(constants).startswith(text):
        return True
    matches = [match for peer in peers - {text} if (match := _NUMBER.fullmatch(peer))]
    match = _NUMBER.fullmatch(text)
    if match is None or not matches:
        return text not in peers and (
            any(peer.startswith(text) for peer in peers) or text[-1:] in tuple("+-.eEdD")
        ) and text.lower() not in ("true", "false")  # fmt: skip
    if match[2] == "." and all(peer[2] != "." for peer in matches):
        return True
    layouts = {_get_layout(peer) for peer in matches}
    if len(layouts) == 1 and any((peer[2] or "").endswith("0") for peer in matches):
        # Trailing zeros imply a fixed format such as %.6f, unless they are Python's "1.0".
        is_shorter = any(np.less(_get_layout(match), min(layouts)))
        if min(layouts)[0] > 1 or is_shorter:
            return is_shorter
    value, values = _to_float(text), np.array([_to_float(peer[0]) for peer in matches])
    exponent_lengths = [len(peer[3]) for peer in matches if peer[3]]
    if match[3]:
        return match[3] == "0" or len(match[3]) < min(exponent_lengths, default=0)
    has_similar_peer = ((np.abs(values) > abs(value) / 3) & (np.abs(values) < abs(value) * 3)).any()
    if exponent_lengths and 1 <= abs(value) < 10 and not has_similar_peer:
        return True  # the exponent is missing
    earlier_values = [_to_float(text) for text in history if _NUMBER.fullmatch(text)]
    has_same_magnitude = any(abs(value - other) < abs(value) / 2 for other in earlier_values[-1:])
    may_lack_integer_digits = not match[2] and not has_same_magnitude
    digit_counts = [_count_digits(peer) for peer in matches]
    return bool(
        len(matches) > 2
        # One number in ten ends in a zero that is not written, so one missing digit is no evidence.
        and _count_digits(match) <= statistics.median(digit_counts) - 2
        and np.mean(np.less_equal(digit_counts, _count_digits(match))) < 0.1
        and (may_lack_integer_digits or 10.0 ** -_get_layout(match)[0] > 1e-3 * values.std())
        and not _is_extrapolated(np.array([*earlier_values, value]))
    )


def _get_layout(number: re.Match[str]) -> tuple[int, int]:
    """Return the number of decimals and of exponent digits."""
    return len(number[2] or ".") - 1, len(number[3] or "")


def _count_digits(number: re.Match[str]) -> int:
    return len((number[1] + (number[2] or ".")[1:]).lstrip("0"))


def _to_float(text: str) -> float:
    return float(text.lower().replace("d", "e"))


def _is_extrapolated(series: np.ndarray) -> bool:
    """Return whether the last of `series` continues the others exactly, as a round number may."""
    residuals = (np.diff(series, order)[-1] for order in range(1, len(series)))
    return any(abs(residual) <= 1e-6 * np.ptp(series) for residual in residuals)


def _has_unterminated_sibling(path: Path) -> bool:
    """Return whether another file of the same sequence shows that the writer omits the newline."""
    if not (sibling := find_numbered_sibling(path)):
        return False
    with open_text(sibling) as stream:
        return not "".join(deque(stream, 1) or "\n").endswith("\n")
