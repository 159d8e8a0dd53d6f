"""Logging and progress on standard error. Raise the `simgnn` logger's level to silence them."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from simgnn.printable import escape_unprintable

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LOG_INTERVAL_SECONDS = 10  # between progress lines when stderr is not a terminal


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno == logging.WARNING
        style = "red" if record.levelno > logging.WARNING else "yellow" if is_warning else None
        message = escape_unprintable(record.getMessage())
        _console.print(("Warning: " if is_warning else "") + message, style=style)


log = logging.getLogger("simgnn")
log.addHandler(_ConsoleHandler())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


@contextmanager
def show_progress(
    label: str, transient: bool = False
) -> Iterator[Callable[[float | None, str], None]]:
    """Yield a callback that reports the completed fraction, if known, and a line of detail.

    If `transient` is true, the progress bar is erased and no final line is logged.
    """
    if _console.is_terminal and log.isEnabledFor(logging.INFO):
        columns = (
            TextColumn("{task.fields[label]}", markup=False),
            BarColumn(20),
            TextColumn("{task.description}", markup=False),
        )
        with Progress(*columns, console=_console, refresh_per_second=2, transient=transient) as bar:
            task = bar.add_task("", total=None, label=label)
            yield lambda fraction, detail: bar.update(
                task,
                total=None if fraction is None else 1.0,
                completed=fraction,
                description=detail,
            )
        return
    last_log_time, pending_line = time.monotonic(), ""

    def report_progress(fraction: float | None, detail: str) -> None:
        nonlocal last_log_time, pending_line
        pending_line = (
            label + ("" if fraction is None else f" {min(fraction, 1):.0%}") + f"  {detail}"
        )
        if time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            log.info("%s", pending_line)
            last_log_time, pending_line = time.monotonic(), ""

    yield report_progress
    if pending_line and not transient:
        log.info("%s", pending_line)
