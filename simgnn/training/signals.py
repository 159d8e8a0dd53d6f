"""Deferring SIGINT and SIGTERM until the current step has finished and been saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def defer_stop_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that reports whether a signal has arrived. Raise that signal on exit."""
    received: list[int] = []
    # Only the main thread may set signal handlers, and an ignored signal must stay ignored.
    is_main_thread = threading.current_thread() is threading.main_thread()
    stop_signals = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {
        stop_signal: signal.signal(stop_signal, lambda signum, _: received.append(signum))
        for stop_signal in stop_signals
        if signal.getsignal(stop_signal) not in (signal.SIG_IGN, None)
    }
    try:
        yield lambda: bool(received)
    finally:
        for stop_signal, handler in previous_handlers.items():
            signal.signal(stop_signal, handler)
    if received:
        signal.raise_signal(received[0])
