"""Atomic file writes: a reader sees either the old file or the complete new one."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from simgnn.errors import InputError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to `path` on success."""
    if path.is_dir():
        raise InputError(f"{path} is a directory. Specify an output file path.")
    temporary_path = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}.partial{path.suffix}")
    with translate_write_errors(path, all_errors=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch()  # fail early if the directory is not writable
    try:
        with translate_write_errors(path):
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def translate_write_errors(path: Path, all_errors: bool = False) -> Iterator[None]:
    """Report write errors against `path` instead of its temporary file.

    This covers out-of-space errors, or every OS error if `all_errors` is true.
    """
    try:
        yield
    except OSError as error:
        if error.errno and (all_errors or error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)):
            raise OSError(f"{path} cannot be written: {os.strerror(error.errno)}.") from error
        raise
