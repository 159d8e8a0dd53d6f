"""Collective operations for the processes that `torchrun` starts. One process runs them locally.

The primary (rank 0) makes decisions, writes files and broadcasts its results, so the ranks need no
shared directory.
"""

import atexit
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from simgnn.console import log
from simgnn.errors import InputError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_MAX_POINT_TO_POINT_BYTES = 2**21
# The other ranks wait while the primary reads data, infers metadata or validates, which can take
# far longer than torch's default of 30 minutes. Closed sockets reveal a rank that has exited.
_TIMEOUT = timedelta(days=14)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def is_primary(self) -> bool:
        return self.rank == 0

    def all_reduce_async(self, values: Tensor) -> Callable[[], Tensor]:
        """Start summing `values` over all ranks, possibly in place.

        Returns a function that waits for the sum.
        """
        if self.size == 1:
            return lambda: values
        # For small payloads, point-to-point sends take one hop and no helper thread, unlike a ring.
        point_to_point = values.is_cpu and values.nbytes * self.size <= _MAX_POINT_TO_POINT_BYTES
        buffers = [values.clone() for _ in range(self.size * point_to_point)]
        with _translate_connection_errors() as distributed:
            requests = []
            if not point_to_point:
                group = _create_nccl_group(values.device) if values.is_cuda else None
                requests.append(distributed.all_reduce(values, group=group, async_op=True))
            for peer_rank, buffer in enumerate(buffers):
                if peer_rank != self.rank:
                    requests += [
                        distributed.irecv(buffer, peer_rank),
                        distributed.isend(values, peer_rank),
                    ]

        def wait_for_sum() -> Tensor:
            with _translate_connection_errors():
                for request in requests:
                    request.wait()
            return sum(buffers[1:], buffers[0]) if point_to_point else values

        return wait_for_sum

    def gather_objects[Value](self, value: Value) -> list[Value]:
        """Return every rank's `value` in rank order on the primary, and an empty list elsewhere."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size * self.is_primary
        with _translate_connection_errors() as distributed:
            distributed.gather_object(value, values or None)
        return values

    def run_and_broadcast[Value](self, function: Callable[[], Value]) -> Value:
        """Run `function` on the primary and broadcast its result, InputError or OSError."""
        if self.size == 1:
            return function()
        outcomes = [_capture_outcome(function) if self.is_primary else None]
        with _translate_connection_errors() as distributed:
            distributed.broadcast_object_list(outcomes)
        return _unwrap_outcome(outcomes[0])

    def map_jobs[Value](self, jobs: Sequence[Callable[[], Value]]) -> Iterator[Value]:
        """Run `jobs` round-robin across ranks, and yield all results in order on the primary."""
        for start in range(0, len(jobs), self.size):
            local_jobs = jobs[start : start + self.size][self.rank :]
            outcomes = self.gather_objects(_capture_outcome(local_jobs[0]) if local_jobs else None)
            yield from (_unwrap_outcome(outcome) for outcome in outcomes if outcome)

    def write_on_primary[Value](
        self, write: Callable[[Iterator[Value]], None], values: Iterator[Value]
    ) -> None:
        """Call `write(values)` on the primary. Other ranks exhaust `values` to run their jobs."""
        (write if self.is_primary else list)(values)


@functools.cache
def get_process_group() -> ProcessGroup:
    """Initialize the process group on the first call. Only the primary then shows progress."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "MASTER_ADDR" not in os.environ:
        return ProcessGroup()
    import torch

    with _translate_connection_errors() as distributed:
        if not distributed.is_initialized():
            if torch.cuda.is_available():
                torch.cuda.set_device(
                    int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
                )
            with _use_batch_scheduling():
                distributed.init_process_group("gloo", timeout=_TIMEOUT)
            atexit.register(distributed.destroy_process_group)
        process_group = ProcessGroup(distributed.get_rank(), distributed.get_world_size())
    if not process_group.is_primary:
        log.setLevel(max(log.level, logging.WARNING))
    return process_group


@functools.cache
def _create_nccl_group(device: torch.device) -> Any:
    """Collectively create an NCCL group. Return None, the default group, if NCCL is unusable.

    NCCL requires one GPU per rank. Only UUIDs show that, since ranks may see different devices.
    """
    import torch
    from torch import distributed

    uuids: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(uuids, str(torch.cuda.get_device_properties(device).uuid))
    if len(set(uuids)) == len(uuids):
        is_available = distributed.is_nccl_available()
        return distributed.new_group(backend="nccl", timeout=_TIMEOUT) if is_available else None
    if distributed.get_rank() == 0:
        log.warning(
            "%d processes share %d GPU(s), so they communicate through gloo, which is slower than "
            "NCCL. Set --nproc-per-node to the GPU count, and --device to auto.",
            len(uuids),
            len(set(uuids)),
        )
    return None


@contextmanager
def _use_batch_scheduling() -> Iterator[None]:
    """Start new threads under SCHED_BATCH, so that they do not preempt on wakeup. Linux only.

    With every core busy, gloo's threads would preempt the trainer during a send, then block on that
    send's lock until the next scheduler tick. That costs a sixth of the training time.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):
            previous_policy = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            stack.callback(os.sched_setscheduler, 0, *previous_policy)
        yield


@contextmanager
def _translate_connection_errors() -> Iterator[Any]:
    from torch import distributed

    try:
        yield distributed
    except RuntimeError as error:
        raise ConnectionError(
            "Another process of this command has exited or is unreachable. Rerun the command to "
            f"resume a run from its last checkpoint. ({str(error).splitlines()[0][:200]})"
        ) from None


def _capture_outcome[Value](function: Callable[[], Value]) -> tuple[Value | None, Exception | None]:
    try:
        return function(), None
    except (InputError, OSError) as error:
        return None, error


def _unwrap_outcome(outcome: Any) -> Any:
    value, error = outcome
    if error is not None:
        raise error
    return value
