"""HDF5 input and output, with errors that name the file and the group."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from simgnn.atomic_write import write_atomically
from simgnn.data.hdf5_check import are_intact
from simgnn.errors import InputError, add_error_context

MAX_ARRAY_BYTES = 64 * 2**30


@contextmanager
def open_group(path: Path, group: str = "/") -> Iterator[h5py.Group]:
    location = path if group == "/" else f"{path}, {group}"
    try:
        if not are_intact([path]):
            raise OSError("its metadata is damaged.")
        with add_error_context(location, unless=path), h5py.File(path, "r") as file:
            yield get_member(file, group, h5py.Group)
    except InputError:
        raise
    except (OSError, MemoryError, RuntimeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{location} cannot be read as HDF5: {error}") from None


class _DeferredErrorFile(io.FileIO):
    """A file that defers write errors, because HDF5 crashes if it cannot close a file."""

    deferred_error: OSError | None = None

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        with self._defer_errors():
            while remaining and not self.deferred_error:
                remaining = remaining[super().write(remaining) :]
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        with self._defer_errors():
            super().truncate(size)
        return size or 0

    def raise_deferred_error(self) -> None:
        if self.deferred_error:
            raise self.deferred_error

    @contextmanager
    def _defer_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.deferred_error = error.with_traceback(None)


@contextmanager
def create_file(path: Path) -> Iterator[tuple[h5py.File, Callable[[], None]]]:
    """Yield an HDF5 file that atomically replaces `path`, and a write error check.

    The check raises any deferred OSError, such as a full disk.
    """
    with (
        write_atomically(path) as temporary_path,
        _DeferredErrorFile(temporary_path, "w+") as stream,
    ):
        try:
            with h5py.File(stream, "w") as file:
                yield file, stream.raise_deferred_error
        finally:
            stream.raise_deferred_error()


def get_member(group: h5py.Group, name: str, member_type: type) -> Any:
    member = group.get(name)
    if member is None:
        raise InputError(f"'{name}' is missing. Found: {', '.join(group) or 'nothing'}.")
    if not isinstance(member, member_type):
        raise InputError(f"'{name}' must be an HDF5 {member_type.__name__.lower()}.")
    return member


def read_array(group: h5py.Group, name: str) -> np.ndarray:
    return np.asarray(get_dataset(group, name)[()])


def get_dataset(group: h5py.Group, name: str) -> h5py.Dataset:
    """Return the dataset `name`, rejecting external storage and sizes over MAX_ARRAY_BYTES."""
    dataset = get_member(group, name, h5py.Dataset)
    if dataset.external:  # external storage could expose any file on the machine
        raise InputError(f"'{name}' uses external storage, which is not supported.")
    if dataset.shape and dataset.nbytes > MAX_ARRAY_BYTES:
        raise InputError(f"'{name}' has shape {dataset.shape}, over the 64 GiB array limit.")
    return dataset


def sort_names(names: Iterable[str]) -> list[str]:
    """Sort `names` by length and then lexically, so that "2" precedes "10"."""
    return sorted(names, key=lambda name: (len(name), name))
