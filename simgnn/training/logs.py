"""The training log, as CSV and TensorBoard events. Both can be regenerated from a checkpoint."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from simgnn.atomic_write import write_atomically
from simgnn.errors import InputError
from simgnn.training.tensorboard import write_events

LOG, EVENTS = "log.csv", "events.out.tfevents.simgnn"
_METRICS = "loss", "valid_mse20"
_COLUMNS = "step", "seconds", *_METRICS


def write_logs(run_directory: Path, rows: Sequence[Sequence[Any]], start_time: float) -> None:
    """Write `rows` in both formats. `start_time` is the Unix time that their seconds count from."""
    with (
        write_atomically(run_directory / LOG) as temporary_path,
        temporary_path.open("w", newline="") as file,
    ):
        csv.writer(file).writerows([_COLUMNS, *rows])
    event_rows = (
        (step, seconds, {k: v for k, v in zip(_METRICS, values, strict=True) if v is not None})
        for step, seconds, *values in rows
    )
    write_events(run_directory / EVENTS, event_rows, start_time)


def read_log(run_directory: Path) -> dict[str, list[tuple[float, float]]]:
    """Return each metric's (seconds, value) pairs. The lists are empty if there is no log."""
    path = run_directory / LOG
    try:
        rows = list(csv.DictReader(path.read_text().splitlines() if path.is_file() else []))
        return {
            metric: [(float(row["seconds"]), float(row[metric])) for row in rows if row[metric]]
            for metric in _METRICS
        }
    except (csv.Error, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Delete it.") from None
