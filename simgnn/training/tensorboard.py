"""TensorBoard event files, written without TensorFlow."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from simgnn.formats import tfrecord

_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4  # a record is: length, checksum, payload, checksum
_MIN_UNIX_TIME = 1e9  # earlier event files count their times from the start of the run


def write_events(
    path: Path,
    rows: Iterable[tuple[int, float, Mapping[str, float]]],  # (step, seconds, scalars by tag)
    start_time: float,
) -> None:
    """Make the file at `path` hold `rows`. A new event's Unix time is `start_time` + `seconds`.

    TensorBoard keeps the file open and reads only what is appended. So events that are already
    stored keep their times, although `start_time` moves when a run resumes. The file is truncated
    only at an event that differs from `rows`, as after a partial write or a return to the branch.
    """
    event_class = tfrecord.get_message_class("Event")
    events = [event_class(wall_time=start_time, file_version=b"brain.Event:2")]
    for step, seconds, scalars in rows:
        values = [{"tag": tag.encode(), "simple_value": value} for tag, value in scalars.items()]
        events.append(
            event_class(wall_time=start_time + seconds, step=step, summary={"value": values})
        )
    with path.open("a+b") as stream:
        file_size, stored_count, stored_size = path.stat().st_size, 0, 0
        stream.seek(0)
        for event in events:
            if not _match_next_record(stream, file_size, event):
                break
            stored_count, stored_size = stored_count + 1, stream.tell()
        if stored_size < file_size:
            stream.truncate(stored_size)
        stream.seek(stored_size)
        stream.write(b"".join(map(_encode_event, events[stored_count:])))


def _encode_event(event: Any) -> bytes:
    return tfrecord.encode_record(event.SerializeToString())


def _match_next_record(stream: BinaryIO, file_size: int, event: Any) -> bool:
    """Read a record, and return whether it is intact and equals `event` except in `wall_time`."""
    header = stream.read(_LENGTH_BYTES + _CHECKSUM_BYTES)
    payload_size = int.from_bytes(header[:_LENGTH_BYTES], "little")
    payload = stream.read(min(payload_size, file_size))
    if header + payload + stream.read(_CHECKSUM_BYTES) != tfrecord.encode_record(payload):
        return False
    try:
        stored_event = type(event).FromString(payload)
    except DecodeError:
        return False
    has_unix_time, stored_event.wall_time = stored_event.wall_time > _MIN_UNIX_TIME, event.wall_time
    return has_unix_time and stored_event.SerializeToString() == event.SerializeToString()
