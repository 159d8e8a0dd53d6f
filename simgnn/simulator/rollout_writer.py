"""Writing the rollouts of several trajectories to one file."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from simgnn.console import log, show_progress
from simgnn.data.native import StreamingTrajectory, write_native
from simgnn.data.splits import SplitItem
from simgnn.data.trajectory import Trajectory
from simgnn.distributed import get_process_group
from simgnn.kernels.gated_block import is_compiled
from simgnn.simulator.recorder import ProgressCallback
from simgnn.simulator.rollout import RolloutJob, StreamingRollout, run_rollouts
from simgnn.simulator.simulator import Simulator
from simgnn.simulator.stepper import DivergedError

# Below this product of nodes and steps, an unfused rollout takes less time than compilation.
_MIN_NODE_STEPS_TO_COMPILE = 500_000


def write_rollouts(
    simulator: Simulator,
    items: Sequence[SplitItem],
    path: Path,
    start: int | None,
    step_count: int | None,
) -> None:
    """Roll out each of `items` and write the results to `path`.

    A diverged rollout keeps its valid frames. DivergedError is raised after the file is written.
    """
    errors: list[DivergedError] = []
    if len(items) == 1 and simulator.dynamics.device.type == "cpu" and not is_compiled():
        source = items[0].entry.read()
        _, resolved_step_count = simulator.resolve_frame_range(
            source, *simulator.resolve_split_range(items[0], source, start, step_count)
        )
        is_short = source.nodes * resolved_step_count < _MIN_NODE_STEPS_TO_COMPILE
        if is_short and simulator.config.model.fused:
            log.info(
                "Skipping kernel compilation for this short rollout. Run `simgnn compile` to make "
                "later rollouts faster."
            )
            simulator = simulator.copy_without_fused_kernels()

    def prepare_job(index: int) -> tuple[RolloutJob, ProgressCallback]:
        item = items[index]
        source = item.entry.read()

        def report_step(step: int, total_step_count: int) -> None:
            fraction = (index + step / total_step_count) / len(items)
            report_progress(fraction, f"{item.entry}, step {step} of {total_step_count}")

        frame_range = simulator.resolve_split_range(item, source, start, step_count)
        return simulator.prepare_job(source, *frame_range), report_step

    def run_in_memory(index: int) -> tuple[Trajectory, DivergedError | None]:
        """Compute a complete rollout, so that it can be sent to the primary process."""
        job, report_step = prepare_job(index)
        return run_rollouts(simulator.dynamics, [job], report_step)[0]

    def record_error(item: SplitItem, error: DivergedError | None) -> None:
        if error is not None:
            log.warning("%s: %s", item.entry, error)
            errors.append(error)

    def iterate_named_rollouts() -> Iterator[tuple[str, Trajectory | StreamingTrajectory]]:
        process_group = get_process_group()
        if process_group.size == 1:
            for index, item in enumerate(items):
                stream = StreamingRollout(simulator.dynamics, *prepare_job(index))
                yield str(item.entry), stream
                record_error(item, stream.error)
            return
        results = process_group.map_jobs([partial(run_in_memory, i) for i in range(len(items))])
        for (trajectory, error), item in zip(results, items, strict=False):
            yield str(item.entry), trajectory
            record_error(item, error)

    with show_progress("Rolling out") as report_progress:
        get_process_group().write_on_primary(partial(write_native, path), iterate_named_rollouts())
    if errors:
        raise errors[0]
