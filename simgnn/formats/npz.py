"""Read `.npy` and `.npz` files, validating sizes first and restricting pickles to an allowlist."""

import io
import lzma
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from compression import zstd
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from simgnn.data.hdf5 import MAX_ARRAY_BYTES
from simgnn.errors import InputError
from simgnn.formats.pickles import load_pickle

_READ_ERRORS = (
    ValueError, EOFError, SyntaxError, NotImplementedError, RuntimeError, zipfile.BadZipFile,
    zlib.error, tokenize.TokenError, OSError, TypeError, KeyError, OverflowError, lzma.LZMAError,
    zstd.ZstdError,
)  # fmt: skip
_MIN_CACHED_MEMBER_COUNT = 64
_open_archives: dict[tuple[int, ...], zipfile.ZipFile] = {}


def list_members(path: Path) -> list[str]:
    """Return the array names in `path`, in archive order."""
    with _open_archive(path) as archive:
        return [name[:-4] for name in archive.namelist() if name.endswith(".npy")]


def read_member(path: Path, name: str) -> Any:
    """Return the array `name`, or its item if it is a 0-dimensional object array."""
    with _open_archive(path) as archive, archive.open(f"{name}.npy") as stream:
        return _read_array(stream, archive.getinfo(f"{name}.npy").file_size)


def is_pickled(path: Path, name: str) -> bool:
    with _open_archive(path) as archive, archive.open(f"{name}.npy") as stream:
        return _read_header(stream)[1].hasobject


def read_shape(path: Path, name: str) -> tuple[int, ...]:
    with _open_archive(path) as archive, archive.open(f"{name}.npy") as stream:
        return _read_header(stream)[0]


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the plain arrays in `path`, and the names of the pickled ones, which are not read."""
    names = list_members(path)
    arrays = {name: read_member(path, name) for name in names if not is_pickled(path, name)}
    return arrays, [name for name in names if name not in arrays]


def read_npy_shape(path: Path) -> tuple[int, ...]:
    with _translate_read_errors(path), path.open("rb") as stream:
        return _read_header(stream)[0]


def read_npy(path: Path) -> Any:
    with _translate_read_errors(path), path.open("rb") as stream:
        return _read_array(stream, path.stat().st_size)


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open `path`. The last archive of many members stays open, since listing them is slow."""
    with _translate_read_errors(path):
        status = path.stat()
        # A forked process must not share the file offset.
        key = (os.getpid(), status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        archive = _open_archives.get(key) or zipfile.ZipFile(path)
        if len(archive.filelist) < _MIN_CACHED_MEMBER_COUNT:
            with archive:
                yield archive
        else:
            _open_archives.clear()
            _open_archives[key] = archive
            yield archive


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    npy_format = np.lib.format
    is_version_1 = npy_format.read_magic(stream) == (1, 0)
    read_header = (
        npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
    )
    return read_header(stream)[::2]


def _read_array(stream: IO[bytes], byte_count: int) -> Any:
    shape, dtype = _read_header(stream)
    if byte_count > MAX_ARRAY_BYTES:
        raise InputError("The array exceeds the size limit of 64 GiB.")
    if dtype.hasobject:
        values = load_pickle(io.BytesIO(stream.read()))
        return values.item() if isinstance(values, np.ndarray) and not values.ndim else values
    if math.prod(shape) * dtype.itemsize > byte_count:
        raise InputError(
            f"The header declares the shape {shape}, but the array has only {byte_count:,} bytes."
        )
    stream.seek(0)
    return np.lib.format.read_array(stream, allow_pickle=False)
