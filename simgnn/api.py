"""The Python API, which the command line also calls. Heavy modules are imported lazily."""

from __future__ import annotations  # inspect.signature must not resolve TYPE_CHECKING imports

import logging
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simgnn import pretrained
from simgnn.arguments import PathArgument, convert_arguments
from simgnn.atomic_write import write_atomically
from simgnn.config import Config, load_config
from simgnn.console import log, show_progress
from simgnn.data.dataset import Dataset
from simgnn.data.native import write_native
from simgnn.data.source_record import check_not_input
from simgnn.data.trajectory import Trajectory
from simgnn.distributed import get_process_group
from simgnn.errors import InputError
from simgnn.schema import flatten_keys
from simgnn.sources import (
    Overrides,
    Source,
    get_by_index,
    load_trajectory,
    open_source,
    parse_source_settings,
    select_split,
)

if TYPE_CHECKING:
    from simgnn.inverse.optimization import FitResult
    from simgnn.simulator.simulator import Simulator


@convert_arguments("source")
def open_dataset(
    source: Source, settings: Overrides = None, cases: PathArgument | None = None
) -> Dataset:
    """Open a file, directory or glob pattern, or wrap a Trajectory or (frames, nodes, dim) array.

    A list of sources is concatenated, and a dictionary maps split names to sources. `settings`
    (`data.*` and `parameters.*`) override the source's metadata. `cases` is the path of a table
    with each source's parameters.
    """
    source_settings = parse_source_settings(settings)
    dataset = open_source(source, source_settings.data, cases)
    return dataset.with_settings(source_settings) if settings else dataset


@convert_arguments("source")
def save(source: Source, path: PathArgument) -> None:
    """Write a dataset, trajectory or rollout to `path` as a native file."""
    from simgnn.metadata.node_types import check_prescribed_types

    dataset, path = open_dataset(source).with_lazy_arrays(), Path(path)
    dataset.check_output(path, is_import=True)
    check_prescribed_types(dataset)
    entries = dataset.entries

    def iterate_named_trajectories() -> Iterator[tuple[str, Trajectory]]:
        with show_progress("Writing", transient=True) as report_progress:
            for index, entry in enumerate(entries, 1):
                yield str(entry), entry.read()
                report_progress(index / len(entries), f"{index} of {len(entries)} trajectories")

    records = {entry.record for entry in entries if entry.record}
    inputs = sorted({name for record in records for name in record.relativize_inputs(path.parent)})
    write_native(path, iterate_named_trajectories(), {str(e): e.origin for e in entries}, inputs)


@convert_arguments("source")
def export(
    source: Source, path: PathArgument, split: str | None = None, trajectory: int = 0
) -> None:
    """Export one trajectory for ParaView as `.vtkhdf` or `.pvd`.

    A rollout includes its ground truth and error. `split` defaults to the last of train, valid and
    test that `source` contains.
    """
    from simgnn.formats.vtk import paraview_writer

    selected_trajectory = load_trajectory(source, split, trajectory, path)
    with show_progress("Exporting", transient=True) as report_progress:
        paraview_writer.export_trajectory(
            selected_trajectory,
            Path(path),
            lambda frame_count: report_progress(
                frame_count / selected_trajectory.frames, f"frame {frame_count}"
            ),
        )


@convert_arguments("data")
def adopt(
    checkpoint: PathArgument,
    data: Source,
    run: PathArgument,
    edge_update: str | None = None,
    settings: Overrides = None,
) -> Simulator:
    """Convert a CB-Geo gns `checkpoint` to a run, using its training `data` and metadata.json.

    `edge_update` is `added` or, for weights from before December 2024, `doubled`. By default it is
    the variant with the clearly lower prediction error on `data`.
    """
    from simgnn.training.cbgeo_import import convert_checkpoint

    metadata_source = Path(data) if isinstance(data, str | os.PathLike) else Path(checkpoint)
    dataset = open_dataset(data).with_note_logging().ensure_train_split()
    return convert_checkpoint(
        Path(checkpoint), dataset, metadata_source, Path(run), edge_update, settings or {}
    )


@convert_arguments()
def generate(
    scene: str,
    path: PathArgument,
    trajectories: int | None = None,
    seed: int = 0,
    settings: Overrides = None,
) -> Dataset:
    """Simulate a built-in `scene` into a native file. `trajectories` is the train split's size."""
    from simgnn import scenes
    from simgnn.jit import get_thread_count

    trajectory_count, results = scenes.generate(
        scene, trajectories, seed, settings, workers=get_thread_count()
    )

    def iterate_named_trajectories() -> Iterator[tuple[str, Trajectory]]:
        split_counts = Counter[str]()
        with show_progress(f"Simulating {scene}") as report_progress:
            for split, trajectory in results:
                yield f"{split}/{split_counts[split]:05d}", trajectory
                split_counts[split] += 1
                report_progress(
                    split_counts.total() / trajectory_count,
                    f"{split_counts.total()} of {trajectory_count} trajectories",
                )

    get_process_group().write_on_primary(
        partial(write_native, Path(path)), iterate_named_trajectories()
    )
    return get_process_group().run_and_broadcast(lambda: open_dataset(path))


@convert_arguments("source")
def inspect(source: Source, settings: Overrides = None, brief: bool = False) -> dict[str, Any]:
    """Summarize a dataset, rollout or run, including the metadata that training would infer.

    If `brief` is true, inference uses only the first trajectories of a large dataset.
    """
    from simgnn.simulator.summary import summarize_dataset, summarize_run

    if isinstance(source, str | Path):
        path = Path(source)
        if (path / "config.json").is_file() or (pretrained.find_run(path) and not path.exists()):
            if settings:
                raise InputError(f"{path} is a run, but settings can only override a dataset.")
            return summarize_run(path)
    config = load_config(changes=settings)
    return summarize_dataset(
        open_source(source, config.data).with_lazy_arrays().with_settings(config), config, brief
    )


@convert_arguments("data")
def train(
    data: Source,
    run: PathArgument,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    config: PathArgument | Config | Mapping[str, Any] = "default",
    seed: int | None = None,
    settings: Overrides = None,
    device: str = "auto",
    started: float | None = None,
) -> Simulator:
    """Train a simulator in the directory `run`, or resume the run that it contains.

    The total budget of the run is `minutes` of wall time (5 by default) or `steps`. Wall time is
    measured from this call, or from the `time.monotonic` timestamp `started`.
    """
    started = time.monotonic() if started is None else started
    from simgnn.training.schedule import Budget

    budget = Budget.from_arguments(minutes, steps)
    overrides = dict(settings or {}) | ({} if seed is None else {"train.seed": seed})
    if isinstance(config, Mapping):
        overrides = flatten_keys(config) | flatten_keys(overrides)
        config = "default"
    # The settings are validated before any data is read.
    base_config = config if isinstance(config, Config) else load_config(config)
    source = open_source(data, base_config.with_changes(overrides).data)
    source = source.with_lazy_arrays().with_note_logging()
    if not isinstance(config, Config):
        config = load_config(config, kind=source.ensure_train_split()["train"][0].kind)
    config = config.with_changes(overrides)
    dataset = source.with_settings(config)
    if "train" not in dataset:
        log.info("The data has no train split, so all trajectories are used as that split.")

    from simgnn.device import resolve_device
    from simgnn.training.run import train_run

    return train_run(
        dataset.ensure_train_split(), Path(run), config, budget, resolve_device(device), started
    )


@convert_arguments("simulator", "data")
def evaluate(
    simulator: Simulator | PathArgument,
    data: Source,
    split: str = "test",
    extend: float = 1.0,
    report: PathArgument | None = None,
) -> dict[str, Any]:
    """Compute the errors of `simulator` and of a trivial baseline; see docs/evaluation.md.

    `report` is the path of an HTML page to write, with charts and the worst trajectory.
    """
    from simgnn.evaluation.scores import Scores, score_trajectories

    if report is not None and Path(report).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report path {report} must end in .html.")
    simulator = _load_simulator(simulator)
    selection = select_split(simulator, data, split, None, report, is_scored=True)
    with nullcontext() if report is None else write_atomically(Path(report)) as temporary_path:
        results, scored_items = score_trajectories(simulator, selection.items, extend)
        scores = Scores({"split": selection.split} | results)
        if temporary_path:
            from simgnn.viz.report import render_report

            temporary_path.write_text(
                render_report(simulator, scores, scored_items), encoding="utf-8"
            )
    return scores


@convert_arguments("simulator", "data")
def write_rollouts(
    simulator: Simulator | PathArgument,
    data: Source,
    path: PathArgument,
    split: str = "test",
    trajectory: int | None = None,
    start: int | None = None,
    steps: int | None = None,
    settings: Overrides = None,
) -> None:
    """Roll out `split`, or one `trajectory` of it, into the native file `path`.

    If a rollout diverges, its frames up to the divergence are written, and DivergedError is raised
    after all rollouts have run.
    """
    from simgnn.simulator import rollout_writer

    simulator = _load_simulator(simulator)
    split_items = select_split(simulator, data, split, settings, path).items
    if trajectory is not None:
        split_items = [get_by_index(split_items, trajectory)]
    rollout_writer.write_rollouts(simulator, split_items, Path(path), start, steps)


@convert_arguments("simulator", "data", "target")
def fit(
    simulator: Simulator | PathArgument,
    data: Source,
    find: str | Sequence[str],
    *,
    frames: str | Sequence[int] = "all",
    target: Source | None = None,
    split: str = "test",
    trajectory: int = 0,
    start: int | None = None,
    steps: int | None = None,
    minutes: float = 1.5,
    settings: Overrides = None,
) -> FitResult:
    """Estimate parameters, or an initial `velocity` or `velocities`, from observations.

    The observations are the `frames` of `data` (`all`, `last` or frame indices), or else the shape
    of the last frame of `target`. The optimization stops at convergence or after `minutes`.
    """
    from simgnn.inverse import optimization

    if not 0 < minutes < float("inf"):
        raise InputError(f"minutes is {minutes}, but must be above 0.")
    simulator = _load_simulator(simulator)
    split_item = get_by_index(select_split(simulator, data, split, settings).items, trajectory)
    names = [find] if isinstance(find, str) else find
    observed = split_item.entry.read()
    target_trajectory = None if target is None else load_trajectory(target, None, 0)
    start, steps = simulator.resolve_split_range(split_item, observed, start, steps)
    with show_progress("Fitting") as report_progress:
        return optimization.fit(
            simulator, observed, names, frames, target_trajectory, start, steps, 60 * minutes,
            lambda fraction, residual: report_progress(fraction, f"mismatch {residual:.3g}"),
        )  # fmt: skip


@convert_arguments("source", "settings")
def render(
    source: Source,
    path: PathArgument,
    split: str | None = None,
    trajectory: int = 0,
    **settings: Any,
) -> None:
    """Render one trajectory as MP4, GIF, PNG or HTML; a rollout next to its ground truth.

    `split` defaults to the last of train, valid and test that `source` contains. docs/pictures.md
    lists the `settings`, such as `color="error"`.
    """
    from simgnn import viz

    render_settings, selected_trajectory = (
        viz.RenderSettings().with_changes(settings),
        load_trajectory(source, split, trajectory, path),
    )
    with show_progress("Rendering") as report_progress:
        viz.render(
            selected_trajectory,
            Path(path),
            render_settings,
            lambda rendered_count, frame_count: report_progress(
                rendered_count / frame_count, f"frame {rendered_count} of {frame_count}"
            ),
        )


@convert_arguments()
def demo(movie: PathArgument = "rollouts/water.mp4", minutes: float = 2.0) -> None:
    """Simulate water, train for `minutes`, and render a test rollout to `movie`."""
    from simgnn.simulator.stepper import DivergedError

    scene_settings = {"obstacles": 0, "valid": 2, "test": 1}  # obstacles take longer to learn
    with tempfile.TemporaryDirectory() as directory:
        data = generate("water", Path(directory) / "water.h5", 24, settings=scene_settings)
        simulator = train(data, Path(directory) / "run", minutes=minutes)
        try:
            predicted = simulator.rollout(data["test"][0])
        except DivergedError as error:
            log.warning("%s Increase minutes to train the demo for longer.", error)
            predicted = error.trajectory
    render(predicted, movie)


def compile_kernels() -> None:
    """Populate the kernel cache by running a minimal generation, training and evaluation."""
    previous_level = log.level
    log.setLevel(logging.ERROR)
    try:
        with tempfile.TemporaryDirectory() as directory:
            data = generate("water", Path(directory) / "water.h5", 1, settings={"frames": 10})
            evaluate(train(data, Path(directory) / "run", steps=1), data)
    finally:
        log.setLevel(previous_level)


def check_output(path: Path, simulator: Simulator, *sources: Source) -> None:
    """Raise InputError if `path` is a file of the run or of one of `sources`."""
    check_not_input(path, simulator.list_run_files())
    for source in sources if path.exists() else ():
        open_source(source, simulator.config.data).check_output(path)


def _load_simulator(simulator: object) -> Simulator:
    from simgnn.simulator.simulator import Simulator

    if isinstance(simulator, str | os.PathLike):
        return Simulator.load(Path(simulator))
    if not isinstance(simulator, Simulator):
        raise InputError(
            f"simulator is {simulator!r:.60}, but must be a Simulator or a run's path."
        )
    return simulator
