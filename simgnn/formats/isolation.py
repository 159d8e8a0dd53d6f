"""Run readers in a worker process, because native parsers can crash on a malformed file.

The worker starts on first use and serves the whole process. It is not a `multiprocessing` process,
which would import the user's main script again.
"""

import atexit
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from simgnn.errors import InputError
from simgnn.formats.hooks import Hook, call_hook


class _Worker:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as module; module.serve_requests()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        self.lock, self.iterator_ids = threading.Lock(), itertools.count()
        self.abandoned_ids: list[int] = []  # released with the next request
        atexit.register(self.stop_process)

    def fetch_item(self, iterator_id: int, call: tuple | None) -> tuple[str, Any]:
        """Advance an iterator, which `call` creates if it is set. Return a status and a value."""
        assert self.process.stdin and self.process.stdout
        with self.lock:
            abandoned_ids, self.abandoned_ids = self.abandoned_ids, []
            try:
                pickle.dump((iterator_id, call, abandoned_ids), self.process.stdin)
                self.process.stdin.flush()
                return pickle.load(self.process.stdout)
            except BaseException as error:  # after an interrupt, the stream is out of step
                self.stop_process()
                if isinstance(error, EOFError | OSError | ValueError | pickle.UnpicklingError):
                    return "error", None
                raise

    def stop_process(self) -> None:
        if _workers.get(os.getpid()) is self:
            del _workers[os.getpid()]
            self.process.kill()
            with suppress(OSError), self.process:  # closes the pipes and waits
                pass


_workers: dict[int, _Worker] = {}  # by process ID, so that a forked process starts its own


def iterate_isolated(hook: Hook, path: Path, *arguments: Any) -> Iterator[Any]:
    """Yield the items of the generator function `hook(path, *arguments)`, run in the worker.

    A crash or an exception is raised as InputError. The worker's log output is discarded.
    """
    if os.getpid() not in _workers:
        _workers[os.getpid()] = _Worker()
    worker = _workers[os.getpid()]
    iterator_id, call = next(worker.iterator_ids), (hook, path.absolute(), *arguments)
    try:
        status, value = worker.fetch_item(iterator_id, call)
        while status == "item":
            yield value
            status, value = worker.fetch_item(iterator_id, None)
    finally:
        worker.abandoned_ids.append(iterator_id)
    if status == "error":
        raise InputError(
            value or f"{path} cannot be read: its parser crashed. The file is probably damaged."
        )


@contextmanager
def limit_memory(byte_count: int) -> Iterator[None]:
    """On Linux, make allocations fail once this process has grown by `byte_count`."""
    if sys.platform != "linux":
        yield
        return
    import psutil

    process = psutil.Process()
    soft_limit, hard_limit = process.rlimit(psutil.RLIMIT_DATA)
    limits = (process.memory_info().data + byte_count, soft_limit)
    new_limit = min(limit for limit in limits if limit != psutil.RLIM_INFINITY)
    process.rlimit(psutil.RLIMIT_DATA, (new_limit, hard_limit))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (soft_limit, hard_limit))


def serve_requests() -> None:
    """Answer `_Worker.fetch_item` until standard input is closed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # native parsers print to standard output
    iterators: dict[int, tuple[Path, Iterator[Any]]] = {}
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        iterator_id, call, abandoned_ids = pickle.load(sys.stdin.buffer)
        for abandoned_id in abandoned_ids:
            iterators.pop(abandoned_id, None)
        path = call[1] if call else iterators[iterator_id][0]
        response: tuple[str, Any]
        try:
            if call:
                iterators[iterator_id] = path, iter(call_hook(*call))
            response = "item", next(iterators[iterator_id][1])
        except StopIteration:
            response = "end", None
        except InputError as error:
            response = "error", str(error)
        except Exception as error:
            response = "error", f"{path} cannot be read: {type(error).__name__}: {error}"
        pickle.dump(response, responses)
        responses.flush()
