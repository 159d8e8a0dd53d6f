"""Making glibc keep freed memory for the next step. Importing this module changes nothing.

By default glibc returns a step's buffers to the system, and the next step faults them in again,
page by page. That takes up to half of the time.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_MAX_REUSED_BYTES = 32 * 2**20  # the largest block that glibc reuses, unless mmap is disabled
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_active_loops: list[None] = []


def configure_allocator() -> None:
    """Keep up to 1 GiB of freed memory, unless `retain_freed_memory` is keeping all of it."""
    if _libc and not _active_loops:
        _libc.mallopt(_MMAP_THRESHOLD, _MAX_REUSED_BYTES)
        _libc.mallopt(_TRIM_THRESHOLD, 2**30)
        _libc.mallopt(_MMAP_MAX, 65536)  # its default


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Reuse blocks of any size within a loop of steps, and release the excess after it."""
    _active_loops.append(None)
    if _libc:
        _libc.mallopt(_MMAP_MAX, 0)
        _libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        _active_loops.pop()
        if _libc and not _active_loops:
            configure_allocator()
            _libc.malloc_trim(2**28)
