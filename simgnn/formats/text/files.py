"""Open text files, which may be compressed."""

import os
import re
import zlib
from collections.abc import Iterator
from compression import bz2, gzip, lzma, zstd
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from simgnn.errors import InputError

_CODECS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd, ".zstd": zstd}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _CODECS


def strip_compression_suffix(path: Path) -> Path:
    return path.with_name(path.stem) if is_compressed(path) else path


@contextmanager
def open_text(
    path: Path, encoding: str = "utf-8-sig", errors: str = "replace", newline: str | None = None
) -> Iterator[IO[str]]:
    """Open `path` for reading, and decompress it according to its suffix."""
    open_stream = _CODECS[path.suffix.lower()].open if is_compressed(path) else open
    try:
        with open_stream(path, "rt", encoding=encoding, errors=errors, newline=newline) as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def find_numbered_sibling(path: Path) -> Path | None:
    """Return any other file whose name differs from that of `path` only in its numbers."""
    template = re.sub(r"\d+", "0", path.name)
    with os.scandir(path.parent) as entries:  # lazy, unlike `Path.iterdir`
        matches = (e for e in entries if re.sub(r"\d+", "0", e.name) == template and e.is_file())
        return next((Path(entry.path) for entry in matches if entry.name != path.name), None)


def read_leading_lines(path: Path, character_count: int) -> list[str]:
    """Return the lines within the first `character_count` characters, as far as they decode."""
    lines: list[str] = []
    try:
        with open_text(path) as stream:
            while character_count > 0 and (line := stream.readline(character_count)):
                lines.append(line)
                character_count -= len(line)
    except InputError:
        pass  # format detection must not fail on an unrelated file
    return lines if character_count > 0 else lines[:-1] or lines  # the last may be cut
