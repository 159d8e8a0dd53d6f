"""Numba compilation: the kernel decorator, its on-disk cache, and a log message on a cache miss."""

import atexit
import ctypes
import functools
import importlib
import inspect
import os
import re
import shutil
import stat
import sys
import tempfile
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import event

from simgnn.console import log

# All fastmath flags except the assumption of finite values: NaN must reach the divergence check.
_FAST_MATH = {"nsz", "arcp", "contract", "afn", "reassoc"}
_KERNEL_SOURCE_PATTERN = re.compile(rb"compile_kernel|from numba")  # matches kernel source files
_SHARED_KERNELS = Path(__file__).parent / "geometry" / "periodic.py"
_thread_state = threading.local()  # numba's thread count is also thread-local


def get_thread_count() -> int:
    """Return torch's thread count, or else OMP_NUM_THREADS, and apply it to numba."""
    torch, max_count = sys.modules.get("torch"), numba.config.NUMBA_NUM_THREADS
    requested_count = torch.get_num_threads() if torch else _read_openmp_variable() or max_count
    thread_count = min(requested_count, max_count)
    if getattr(_thread_state, "count", None) != thread_count:  # querying numba takes two locks
        numba.set_num_threads(thread_count)
        _thread_state.count = thread_count
        # Numba's initialization resets the OpenMP thread count, which torch reads on import.
        if not torch and os.name == "posix" and numba.threading_layer() == "omp":
            omppool = importlib.import_module("numba.np.ufunc.omppool")
            ctypes.CDLL(omppool.__file__).omp_set_num_threads(requested_count)
    if torch and torch.get_num_threads() != requested_count:  # the same reset, after the import
        torch.set_num_threads(requested_count)
    return thread_count


def _read_openmp_variable() -> int:
    """Return the outermost level of OMP_NUM_THREADS, or 0 if it is unset or invalid."""
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(text) if text.isdecimal() else 0


def _find_top_level_package(function: Callable[..., Any]) -> Path:
    """Return the directory of the direct subpackage of `simgnn` that defines `function`."""
    directory, root = Path(inspect.getfile(function)).parent, Path(__file__).parent
    return next((parent for parent in directory.parents if parent.parent == root), directory)


@functools.cache
def _get_cache_directory(package: Path) -> str:
    """Return a writable directory keyed by the kernel sources of `package` and its subpackages.

    Numba itself detects edits only to a kernel's own file, not to the kernels that it calls.
    """
    sources = [path.read_bytes() for path in (*sorted(package.rglob("*.py")), _SHARED_KERNELS)]
    digest = zlib.crc32(
        b"".join(source for source in sources if _KERNEL_SOURCE_PATTERN.search(source))
    )
    name = f"{package.name}-{digest:08x}"
    with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home directory
        root = Path(numba.config.CACHE_DIR or platformdirs.user_cache_dir("simgnn")).expanduser()
        (root / name).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root / name).close()
        return str(root / name)
    return str(_create_temporary_cache_root() / name)


@functools.cache
def _create_temporary_cache_root() -> Path:
    """Return a temporary directory that only this user can write, since numba unpickles from it.

    It is reused by later processes, unless another user controls its name.
    """
    if os.name == "posix":
        root = Path(tempfile.gettempdir(), f"simgnn-{os.getuid()}")
        with suppress(FileExistsError):
            root.mkdir(mode=0o700)
        status = root.lstat()
        if (status.st_uid, status.st_mode & ~stat.S_ISGID) == (os.getuid(), stat.S_IFDIR | 0o700):
            return root
    root = Path(tempfile.mkdtemp(prefix="simgnn-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


def compile_kernel(
    *,
    parallel: bool = False,
    inner: bool = False,  # called only by other kernels, so no Python wrapper is compiled
    any_layout: bool = False,  # compiled once for arrays of any strides, not once per layout
    **options: Any,
) -> Callable[[Callable[..., Any]], Any]:
    """Compile a function on first use and cache it on disk.

    A kernel may call kernels only in its own top-level package, such as `simgnn.kernels`,
    and those of `geometry.periodic`.
    """

    def decorator(function: Callable[..., Any]) -> Any:
        settings = {"fastmath": _FAST_MATH, "error_model": "numpy", "nogil": True} | options
        settings |= {"cache": not inner, "no_cpython_wrapper": inner, "no_cfunc_wrapper": True}
        if parallel:
            # Only `prange` loops: numba would otherwise start threads for each array expression.
            disabled_passes = (
                "comprehension",
                "reduction",
                "inplace_binop",
                "setitem",
                "numpy",
                "stencil",
            )
            passes = dict.fromkeys((*disabled_passes, "fusion"), False) | {"prange": True}
            settings["parallel"] = numba.core.cpu.ParallelOptions(passes)
        cache_directory = _get_cache_directory(_find_top_level_package(function))
        previous_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, cache_directory
        try:
            dispatcher = numba.njit(**settings)(function)
        finally:
            numba.config.CACHE_DIR = previous_directory
        if any_layout:  # explicit signatures would also do this, but compile on import
            get_call_template = dispatcher.get_call_template
            dispatcher.get_call_template = lambda args, kwargs: get_call_template(
                _generalize_types(args), kwargs
            )
        return dispatcher

    return decorator


def _generalize_types(argument_types: tuple[Any, ...]) -> tuple[Any, ...]:
    array_type, unliteral = numba.types.Array, numba.types.unliteral
    return tuple(
        argument.copy(layout="A") if isinstance(argument, array_type) else unliteral(argument)
        for argument in argument_types
    )


class _CompilationListener(event.Listener):
    """Logs one message for each package whose kernels are not in the cache."""

    def __init__(self) -> None:
        self.logged_packages: set[str] = set()

    def on_start(self, compile_event: Any) -> None:
        root, _, submodule = str(compile_event.data["dispatcher"].py_func.__module__).partition(".")
        package = submodule.partition(".")[0]
        if root == "simgnn" and package not in self.logged_packages:
            self.logged_packages.add(package)
            log.info("Compiling simgnn.%s for this processor. This happens once.", package)

    def on_end(self, compile_event: Any) -> None:
        pass


event.register("numba:compile", _CompilationListener())
