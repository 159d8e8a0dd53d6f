"""Read TFRecord files of `Example` or `SequenceExample` messages, without TensorFlow."""

import functools
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from simgnn.errors import InputError

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_MAX_RECORD_BYTES = 2**31 - 1  # protobuf's limit
# An Example is a SequenceExample with no lists. A map is written as a list of entries.
_MESSAGE_SCHEMAS = {
    "Bytes": ["repeated bytes value"],
    "Floats": ["repeated float value"],
    "Integers": ["repeated int64 value"],
    "Feature": ["optional Bytes bytes", "optional Floats floats", "optional Integers integers"],
    "Sequence": ["repeated Feature feature"],
    "FeatureEntry": ["optional bytes key", "optional Feature value"],
    "SequenceEntry": ["optional bytes key", "optional Sequence value"],
    "Features": ["repeated FeatureEntry entry"],
    "Sequences": ["repeated SequenceEntry entry"],
    "Example": ["optional Features context", "optional Sequences lists"],
    # The subset of TensorBoard's schema that scalars use.
    "Scalar": ["optional bytes tag", "optional float simple_value"],
    "Summary": ["repeated Scalar value"],
    "Event": [
        "optional double wall_time",
        "optional int64 step",
        "optional bytes file_version",
        "optional bytes graph",
        "optional Summary summary",
    ],
}


@dataclass(frozen=True)
class Record:
    path: Path
    index: int
    offset: int  # of the payload, in bytes
    length: int

    def __str__(self) -> str:
        return f"{self.path}, record {self.index}"

    def read_features(self) -> dict[str, list[Any]]:
        """Return the features by name: one for a context entry, or one per frame for a list."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            # NumPy requests huge pages, so a large record has fewer page faults than with bytes.
            payload, footer = np.fromfile(file, np.uint8, self.length), file.read(_FOOTER.size)
        payload.flags.writeable = False
        if footer != _FOOTER.pack(compute_checksum(payload)):
            raise InputError(f"{self} is corrupt: checksum mismatch.")
        try:
            example = get_message_class("Example").FromString(payload.data)
        except message.DecodeError:
            raise InputError(f"{self} is not a TensorFlow Example.") from None
        by_key = {entry.key: [entry.value] for entry in example.context.entry}
        by_key |= {entry.key: list(entry.value.feature) for entry in example.lists.entry}
        return {key.decode(errors="replace"): features for key, features in by_key.items()}


def index_records(path: Path) -> list[Record]:
    """Read only the record headers of `path`, which detects truncation before any decoding."""
    records, size, offset = list[Record](), path.stat().st_size, 0
    with path.open("rb") as file:
        while offset < size:
            file.seek(offset)
            header = file.read(_HEADER.size)
            length, length_checksum = _HEADER.unpack(header.ljust(_HEADER.size))
            if len(header) == _HEADER.size and length_checksum != compute_checksum(header[:8]):
                raise InputError(
                    _describe_wrong_format(path, header)
                    if not records
                    else _describe_corrupt_header(path, len(records))
                )
            records.append(Record(path.resolve(), len(records), offset + _HEADER.size, length))
            offset += _HEADER.size + length + _FOOTER.size
            if offset > size:
                raise InputError(
                    f"{path} is truncated: it ends at byte {size:,}, within record "
                    f"{len(records) - 1}. Download it again."
                )
            if length > _MAX_RECORD_BYTES:
                raise InputError(f"{records[-1]} exceeds the record size limit of 2 GiB.")
    if not records:
        raise InputError(f"{path} is empty.")
    return records


def decode_array(features: list[Any], dtype: np.dtype | type) -> np.ndarray:  # flat
    """Concatenate the values of `features`, interpreting raw bytes as `dtype`."""
    chunks = [np.frombuffer(chunk, np.uint8) for f in features for chunk in f.bytes.value]
    if not any(map(len, chunks)):
        return np.array([v for f in features for v in (*f.floats.value, *f.integers.value)], dtype)
    buffer = np.concatenate(chunks)
    if len(buffer) % np.dtype(dtype).itemsize:
        raise InputError(f"{len(buffer)} bytes is not a multiple of the size of {np.dtype(dtype)}.")
    return buffer.view(np.dtype(dtype).newbyteorder("<"))


def encode_record(payload: bytes) -> bytes:
    length = len(payload).to_bytes(8, "little")
    return (
        length
        + _FOOTER.pack(compute_checksum(length))
        + payload
        + _FOOTER.pack(compute_checksum(payload))
    )


def compute_checksum(data: bytes | np.ndarray) -> int:
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


@functools.cache
def get_message_class(message_name: str) -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto")
    field = descriptor_pb2.FieldDescriptorProto
    for name, lines in _MESSAGE_SCHEMAS.items():
        message_type = file.message_type.add(name=name)
        for number, (label, type_name, field_name) in enumerate(map(str.split, lines), 1):
            descriptor = message_type.field.add(name=field_name, number=number)
            descriptor.label = getattr(field, f"LABEL_{label.upper()}")
            descriptor.type = getattr(
                field, f"TYPE_{'MESSAGE' if type_name in _MESSAGE_SCHEMAS else type_name.upper()}"
            )
            if type_name in _MESSAGE_SCHEMAS:
                descriptor.type_name = f".{type_name}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(message_name))


def _describe_wrong_format(path: Path, header: bytes) -> str:
    if header.startswith(b"\x1f\x8b"):
        return f"{path} is compressed. Decompress it with gunzip."
    if header.lstrip(b"\xef\xbb\xbf \r\n\t").startswith((b"<", b"{", b"version ")):
        return (
            f"{path} is not a TFRecord but text, possibly an error page from a failed download. "
            f"It begins: {header.decode(errors='replace')!r}"
        )
    return f"{path} is not a TFRecord: checksum mismatch in its first header."


def _describe_corrupt_header(path: Path, index: int) -> str:
    return f"{path} is corrupt: checksum mismatch in the header of record {index}."
