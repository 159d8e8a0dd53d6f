"""Open anything that the API accepts as data, and select the trajectories that a command uses."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from simgnn.config import READER_KEYS, DataSettings, SourceSettings
from simgnn.console import log
from simgnn.data.dataset import Dataset, Split
from simgnn.data.source_record import check_not_input
from simgnn.data.splits import Selection
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.schema import flatten_keys

if TYPE_CHECKING:
    from simgnn.simulator.simulator import Simulator

Overrides = Mapping[str, Any] | None  # dotted setting keys, such as {"graph.radius": 0.02}
Source = str | Path | Dataset | Trajectory | np.ndarray | Sequence[Any] | Mapping[str, Any]


def open_source(
    source: Source,
    settings: DataSettings,
    cases: str | Path | None = None,
    default_dt: float | None = None,
) -> Dataset:
    """Open `source` with the reader `settings`. The other settings are not applied.

    Frames that must be resampled get `settings.dt`, or else `default_dt`.
    """
    if isinstance(source, Dataset):
        _check_reader_settings(source, settings)
    dataset = _open_recursively(source, settings, cases)
    if not any(entry.path for entry in dataset.entries):
        return dataset
    from simgnn.formats.frame_source import share_time_axis

    return share_time_axis(dataset, settings.dt, default_dt)


def _open_recursively(source: Source, settings: DataSettings, cases: str | Path | None) -> Dataset:
    items: Any = source if isinstance(source, list | tuple) else [source]
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        from simgnn.formats import open_sources

        return open_sources(items, None if cases is None else Path(cases), settings)
    if cases is not None:
        raise InputError(
            f"cases={cases} refers to files or directories, so every source must be a path."
        )
    if isinstance(source, Dataset):
        return source
    if isinstance(source, Trajectory):
        return Dataset.from_trajectory(source)
    if isinstance(source, Mapping):
        return Dataset.from_datasets(
            [_open_recursively(item, settings, None).with_split(k) for k, item in source.items()]
        )
    if isinstance(source, Split):
        return Dataset.from_datasets([Dataset(source.entries).with_split("train")])
    if isinstance(source, list | tuple) and not _is_position(source):
        datasets = [_open_recursively(item, settings, None) for item in source]
        return datasets[0] if len(datasets) == 1 else Dataset.from_datasets(datasets)
    if not isinstance(source, list | tuple) and not hasattr(source, "__array__"):
        raise InputError(
            f"The data is {source!r:.60}, but must be a path, a Dataset, a Trajectory, an array of "
            "positions, or a list or dictionary of these."
        )
    return Dataset.from_trajectory(Trajectory(source))  # type: ignore[arg-type]


def _is_position(items: Any) -> bool:
    """Return whether `items` is a nested list of [frames, nodes, dim] numbers."""
    depth = 0
    while isinstance(items, list | tuple) and items:
        items, depth = items[0], depth + 1
    return isinstance(items, np.ndarray | np.number | int | float) and depth + np.ndim(items) == 3


def _check_reader_settings(dataset: Dataset, settings: DataSettings) -> None:
    """Raise if `dataset` was opened without a reader setting, which cannot be applied later."""
    for key, value in settings.model_dump(include=set(READER_KEYS), exclude_defaults=True).items():
        for entry in dataset.entries if key != "ignore" else ():
            if entry.path and all(getattr(s.data, key) != value for s in entry.overrides):
                raise InputError(
                    f"data.{key} decides how files are read. Pass it to open_dataset, or pass the "
                    "path instead of the Dataset."
                )


def parse_source_settings(settings: Overrides) -> SourceSettings:
    """Return `settings`, with the training keys that also apply to a source translated."""
    overrides = flatten_keys(settings or {})
    if "graph.radius" in overrides:
        overrides["data.radius"] = overrides.pop("graph.radius")
    keys = [k for k, value in overrides.items() if k.startswith("fields.") and value == "ignored"]
    source_settings = SourceSettings().with_changes(
        {k: overrides[k] for k in overrides.keys() - keys}
    )
    ignored = (*(source_settings.data.ignore or ()), *(key.removeprefix("fields.") for key in keys))
    return source_settings.with_changes({"data.ignore": ignored or None})


def select_split(
    simulator: Simulator,
    data: Source,
    split: str,
    settings: Overrides,
    output: str | Path | None = None,
    is_scored: bool = False,
) -> Selection:
    """Open `data` as the run's training data was opened, and check that `output` spares both."""
    from simgnn.metadata.node_types import check_prescribed_types
    from simgnn.simulator.compatibility import check_parameter_names

    source_settings = parse_source_settings(settings)
    check_parameter_names(simulator.metadata, source_settings.parameters)
    inherited_keys = set() if isinstance(data, Dataset) else {*READER_KEYS} - {"ignore"}
    reader_settings = simulator.config.data.model_dump(include=inherited_keys)
    reader_settings |= source_settings.data.model_dump(exclude_defaults=True)
    dataset = open_source(data, DataSettings(**reader_settings), None, simulator.metadata.dt)
    if output is not None:
        dataset.check_output(Path(output))
        check_not_input(Path(output), simulator.list_run_files())
    dataset = dataset.with_settings(source_settings).with_lazy_arrays().with_note_logging()
    check_prescribed_types(dataset, simulator.metadata.node_types)
    return simulator.select_split(dataset, split, is_scored)


def load_trajectory(
    source: Source, split: str | None, index: int, output: str | Path | None = None
) -> Trajectory:
    dataset = open_source(source, DataSettings()).with_lazy_arrays().with_note_logging()
    if output is not None:
        dataset.check_output(Path(output))
    trajectories = dataset[split or list(dataset)[-1]]
    trajectory = get_by_index(trajectories, index)
    if len(dataset.entries) > 1:
        log.info(
            "Using %s (1 of %d trajectories).", trajectories.entries[index], len(dataset.entries)
        )
    return trajectory


def get_by_index(trajectories: Sequence[Any], index: int) -> Any:
    if not 0 <= index < len(trajectories):
        raise InputError(
            f"There is no trajectory {index}: the index must be from 0 to {len(trajectories) - 1}."
        )
    return trajectories[index]
