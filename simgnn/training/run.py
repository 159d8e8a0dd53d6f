"""Starting or resuming a run. Nothing is written until the data has been validated."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import filelock
import torch

from simgnn.atomic_write import translate_write_errors
from simgnn.config import Config
from simgnn.console import log
from simgnn.data.dataset import Dataset
from simgnn.data.splits import SplitPlan
from simgnn.distributed import get_process_group
from simgnn.errors import InputError
from simgnn.metadata.formatting import format_metadata, warn_if_isolated
from simgnn.metadata.infer import infer_metadata
from simgnn.simulator.migrations import describe_differences
from simgnn.simulator.run_directory import CONFIG, STATISTICS
from simgnn.simulator.simulator import Simulator
from simgnn.training.sampler import Sampler
from simgnn.training.schedule import Budget
from simgnn.training.trainer import Trainer
from simgnn.training.trajectory_cache import TrajectoryCache
from simgnn.training.validation import Validation


def train_run(
    data: Dataset,
    run_directory: Path,
    config: Config,
    budget: Budget,
    device: torch.device,
    start_time: float,  # of the command, on `time.monotonic`
) -> Simulator:
    """Train in `run_directory`, resuming from its checkpoint if it has one."""
    run_and_broadcast = get_process_group().run_and_broadcast
    existing = run_and_broadcast(lambda: _load_existing_run(run_directory, data, config))
    split_plan = (
        existing.split_plan if existing else run_and_broadcast(lambda: SplitPlan.from_dataset(data))
    )
    split_plan.log_held_out(data)
    # Cache on the run's file system, since the default temporary directory may be in memory.
    cache_directory = next(
        path for path in (run_directory, *run_directory.resolve().parents) if path.is_dir()
    )
    with translate_write_errors(run_directory), ExitStack() as resources:
        with translate_write_errors(run_directory, all_errors=True):
            cache_file = resources.enter_context(tempfile.TemporaryFile(dir=cache_directory))
        cache = TrajectoryCache(
            (item.read() for item in split_plan.get_split(data, "train")), cache_file
        )
        simulator = existing or Simulator(
            run_and_broadcast(lambda: infer_metadata(cache, config)),
            config,
            split_plan,
            run_directory=run_directory,
        )
        for topic, description in format_metadata(simulator.metadata).items():
            log.info("  %s: %s", topic, description)
        warn_if_isolated(simulator.metadata)
        simulator.dynamics.to(device)
        validation = Validation(simulator.metadata, split_plan.get_split(data, "valid"))
        sampler = Sampler(cache, simulator.dynamics)

        def lock_and_initialize_directory() -> None:
            run_directory.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(run_directory / ".lock")
            try:
                resources.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                raise InputError(f"Another command is training {run_directory}.") from None
            if not existing and (run_directory / CONFIG).exists():
                raise InputError(
                    f"Another command created a run in {run_directory} while this one was starting."
                )
            for stale_path in run_directory.glob(".*.partial.*"):  # left by a killed process
                stale_path.unlink()
            if not existing:
                simulator.save_metadata(run_directory)

        run_and_broadcast(lock_and_initialize_directory)
        Trainer(run_directory, sampler, validation, budget, start_time).train()
    return simulator


def _load_existing_run(run_directory: Path, data: Dataset, config: Config) -> Simulator | None:
    """Load the metadata of the run in `run_directory`, if any, and check that it can resume."""
    if not (run_directory / CONFIG).exists():
        if run_directory.is_file() or any(
            path.name != STATISTICS for path in run_directory.glob("[!.]*")
        ):
            raise InputError(
                f"{run_directory} exists and is not a run. Choose a new or an empty directory."
            )
        return None
    existing = Simulator.load_metadata(run_directory)
    if differences := describe_differences(
        existing.version, existing.config, config, data["train"][0].kind
    ):
        raise InputError(
            f"{run_directory} was started with other settings: {'; '.join(differences)}. Pass the "
            "same settings to resume it, or choose another directory."
        )
    if mismatch := existing.split_plan.describe_mismatch(data):
        raise InputError(
            f"{run_directory} was started on other data: {mismatch}. Pass the same data to resume "
            "it, or choose another directory."
        )
    return existing
