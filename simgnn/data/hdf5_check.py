"""A trial read of an HDF5 file's metadata in a forked process, since damage can crash HDF5."""

import faulthandler
import os
import signal
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py

_MAX_CPU_SECONDS_PER_OBJECT = 5  # HDF5 loops forever on some damaged heaps
_intact_versions: set[tuple[int, ...]] = set()


def are_intact(paths: Iterable[Path]) -> bool:
    """Return whether the metadata of the HDF5 files `paths` can be read. One fork checks all.

    Success is cached for each version of a file, and is assumed if no process can be forked.
    """
    with suppress(OSError):
        unchecked = {v: path for path in paths if (v := _get_version(path)) not in _intact_versions}
        if unchecked and hasattr(os, "fork") and not _run_trial(unchecked.values()):
            return False
        _intact_versions.update(unchecked)
    return True


def _get_version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size


def _run_trial(paths: Iterable[Path]) -> bool:
    with warnings.catch_warnings(action="ignore"):  # the child uses no other thread's locks
        process_id = os.fork()
    if process_id:
        return os.waitpid(process_id, 0)[1] == 0
    exit_status = 1
    try:
        faulthandler.disable()
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        for path in paths:
            with suppress(OSError), h5py.File(path, "r") as file:  # the parent reports these
                _read_object("/", file)
                file.visititems(_read_object)
        exit_status = 0
    finally:
        os._exit(exit_status)


def _read_object(name: str, member: Any) -> None:
    signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_SECONDS_PER_OBJECT)
    for key in member.attrs:
        with suppress(OSError, TypeError):  # a type that h5py cannot convert
            member.attrs[key]
    is_dataset = isinstance(member, h5py.Dataset)
    if is_dataset and member.size and not (member.chunks or member.external or member.is_virtual):
        with suppress(OSError, TypeError):
            member[(0,) * member.ndim]
