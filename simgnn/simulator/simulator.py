"""A learned simulator: the public interface to a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from simgnn import pretrained
from simgnn.arguments import PathArgument, convert_argument
from simgnn.config import Config, SourceSettings
from simgnn.console import log
from simgnn.constants import ModelConstants
from simgnn.data.dataset import Dataset, apply_settings
from simgnn.data.splits import Selection, SplitItem, SplitPlan
from simgnn.data.trajectory import Trajectory
from simgnn.device import resolve_device
from simgnn.errors import InputError
from simgnn.features.state import State
from simgnn.kernels.dispatch import to_numpy
from simgnn.metadata.schema import GRAVITY, DatasetMetadata
from simgnn.simulator.compatibility import adapt_trajectory, check_parameter_names
from simgnn.simulator.differentiable_rollout import CheckpointedRollout, Cost
from simgnn.simulator.dynamics import Dynamics
from simgnn.simulator.forcing import Forcing
from simgnn.simulator.migrations import VERSION
from simgnn.simulator.recorder import ProgressCallback
from simgnn.simulator.rollout import RolloutJob, create_stepper, run_rollouts
from simgnn.simulator.run_directory import (
    CONFIG,
    WEIGHTS,
    RunDescription,
    read_description,
    write_description,
)
from simgnn.simulator.scenario import Scenario
from simgnn.simulator.stepper import Stepper

_MAX_STEP_COUNT = 10**15


class Simulator:
    """Predicts trajectories. `simgnn.train` makes one, and `Simulator.load` opens one."""

    def __init__(
        self,
        metadata: DatasetMetadata,
        config: Config,
        split_plan: SplitPlan,
        constants: ModelConstants | None = None,
        version: int = VERSION,
        run_directory: Path | None = None,
    ) -> None:
        self.metadata, self.config, self.split_plan = metadata, config, split_plan
        self.version, self.run_directory = version, run_directory
        self.dynamics = Dynamics(metadata, config, constants)

    def __reduce__(self) -> tuple:
        return Simulator, self._get_arguments(self.config), self.dynamics.network.state_dict()

    def __setstate__(self, weights: Mapping[str, Tensor]) -> None:
        self.dynamics.network.load_state_dict(weights)

    @classmethod
    def load(cls, run: str | Path, device: str = "auto") -> Simulator:
        """Open a run directory, or a pretrained simulator by name. Nothing in it is executed."""
        directory = Path(convert_argument("run", run, PathArgument))
        if not (directory / CONFIG).is_file() and (pretrained_run := pretrained.find_run(run)):
            if directory.exists():
                log.warning("%s here is not a run, so the pretrained one is used.", run)
            directory = pretrained_run
        simulator, path = cls.load_metadata(directory), directory / WEIGHTS
        if not path.is_file():
            raise InputError(f"The run {run} has no {WEIGHTS} yet. Train it further.")
        try:
            simulator.dynamics.network.load_state_dict(safetensors.torch.load(path.read_bytes()))
        except (safetensors.SafetensorError, RuntimeError) as error:
            raise InputError(f"{path} is damaged, or belongs to another run: {error}") from None
        simulator.dynamics.to(resolve_device(str(device)))
        return simulator

    @classmethod
    def load_metadata(cls, run_directory: Path) -> Simulator:
        """Open a run without its weights, as it was before training."""
        return cls(**vars(read_description(run_directory)), run_directory=run_directory)

    def save_metadata(self, run_directory: Path) -> None:
        """Write everything except the weights."""
        constants = self.dynamics.constants
        write_description(
            run_directory, RunDescription(self.metadata, self.config, self.split_plan, constants)
        )

    def list_run_files(self) -> list[Path]:
        """Return the files of the run directory, other than rollouts and pictures saved there."""
        files = self.run_directory.glob("*") if self.run_directory else ()
        return [file for file in files if file.suffix in (".json", ".safetensors", ".csv")]

    def copy_without_fused_kernels(self) -> Simulator:
        """Return a copy that runs the kernels' torch references, which need no compiling."""
        simulator = Simulator(
            *self._get_arguments(self.config.with_changes({"model.fused": False}))
        )
        simulator.dynamics.network.load_state_dict(self.dynamics.network.state_dict())
        simulator.dynamics.to(self.dynamics.device, self.dynamics.dtype)
        return simulator

    @overload
    def rollout(
        self,
        trajectory: Trajectory,
        steps: int | None = ...,
        start: int | None = ...,
        parameters: Mapping[str, Any] | None = ...,
        on_frame: ProgressCallback | None = ...,
        velocity: np.ndarray | None = ...,
    ) -> Trajectory: ...
    @overload
    def rollout(
        self, trajectory: Sequence[Trajectory], *arguments: Any, **options: Any
    ) -> list[Trajectory]: ...
    def rollout(  # type: ignore[misc]
        self,
        trajectory: Trajectory | Sequence[Trajectory],
        steps: int | None = None,
        start: int | None = None,
        parameters: Mapping[str, Any] | None = None,
        on_frame: ProgressCallback | None = None,
        velocity: np.ndarray | None = None,  # [dim] or [nodes, dim], per unit of time
    ) -> Trajectory | list[Trajectory]:
        """Predict `steps` frames from frame `start` on; by default, up to the data's end.

        A list or a split of trajectories is stepped as one batch, and gives a list. The result's
        frame t is the source's frame t. Free nodes start with `velocity`, if it is set. Raises
        DivergedError, which holds the earlier frames, once all other cases have finished.
        """
        parameters = convert_argument("parameters", parameters, Mapping[str, Any] | None)
        on_frame = convert_argument("on_frame", on_frame, Callable | None)
        is_batch = isinstance(trajectory, Sequence) and not isinstance(trajectory, str)
        sources: Any = trajectory if is_batch else [trajectory]
        initial_velocity = None if velocity is None else _convert_velocity(velocity)
        jobs = [
            self.prepare_job(
                self._set_parameters(source, parameters), start, steps, initial_velocity
            )
            for source in sources
        ]
        results = run_rollouts(self.dynamics, jobs, on_frame)
        trajectories = [rollout for rollout, _ in results]
        for _, error in results:
            if error is not None:
                error.trajectories = trajectories
                raise error
        return trajectories if is_batch else trajectories[0]

    def create_stepper(self, trajectory: Trajectory, start: int | None = None) -> Stepper:
        """Prepare to predict `trajectory` frame by frame, from frame `start` on."""
        stepper = create_stepper(self.dynamics, [self.prepare_job(trajectory, start, 1)])
        stepper.enable_monitoring()
        return stepper

    def unroll(
        self,
        trajectory: Trajectory,
        steps: int | None = None,
        start: int | None = None,
        parameters: Mapping[str, Tensor] | None = None,
        velocity: Tensor | None = None,  # [dim] or [nodes, dim], per unit of time
        cost: Cost = lambda state, frame: 0.0,
    ) -> tuple[State, Tensor]:
        """Roll out with gradients. Returns the last state, and the sum of `cost` over the frames.

        Gradients reach `parameters`, and the `velocity` that the free nodes start with.
        """
        parameters = convert_argument("parameters", parameters, Mapping[str, Tensor] | None)
        velocity = convert_argument("velocity", velocity, Tensor | None)
        trajectory = _require_trajectory(trajectory)
        tensors = {name: values.double().reshape(-1) for name, values in (parameters or {}).items()}
        check_parameter_names(self.metadata, tensors)
        if self.metadata.accepts_gravity and GRAVITY in tensors and tensors[GRAVITY].requires_grad:
            raise InputError("gravity has no gradient where an equivariant model enforces it.")
        arrays = trajectory.parameters | {name: to_numpy(v) for name, v in tensors.items()}
        job = self.prepare_job(replace(trajectory, parameters=arrays), start, steps, velocity)
        stepper = create_stepper(self.dynamics, [job])
        stepper.check_forcing([job.step_count], Forcing())
        fixed = {
            name: tensors[name][None].to(self.dynamics.device)
            for name in self.metadata.parameters
            if name in tensors
        }
        state = replace(stepper.state, parameters=stepper.state.parameters | fixed)
        rollout = CheckpointedRollout(stepper, list(fixed), cost)
        return rollout.run_steps(state, state.position.new_zeros(()), range(job.step_count))

    def prepare_job(
        self,
        trajectory: Trajectory,
        start: int | None,
        steps: int | None,
        velocity: Tensor | None = None,
    ) -> RolloutJob:
        """Check `trajectory` against the run, and resolve the frames to predict."""
        trajectory = adapt_trajectory(_require_trajectory(trajectory), self.metadata)
        scenario = Scenario(self.metadata, trajectory, velocity)
        return RolloutJob(scenario, *self.resolve_frame_range(trajectory, start, steps))

    def resolve_split_range(
        self, item: SplitItem, trajectory: Trajectory, start: int | None, steps: int | None
    ) -> tuple[int | None, int | None]:
        """If the split is a range of the trajectory's frames, make that range the default."""
        if start is None and item.stop:
            start = self.resolve_frame_range(trajectory, item.first or None, 1)[0]
            steps = max(1, item.stop - start) if steps is None else steps
        return start, steps

    def resolve_frame_range(
        self, trajectory: Trajectory, start: int | None, steps: int | None
    ) -> tuple[int, int]:
        """Return the first frame to predict and the step count, with their defaults."""
        frame_count = trajectory.frames
        known_count = 1 if trajectory.declared.sketched else frame_count
        if start is None:
            start = min(self.dynamics.feature_config.history + 1, known_count)
        start = convert_argument("start", start, int)
        if not 1 <= start <= known_count:
            raise InputError(
                f"start is {start}, but must be from 1 to {known_count}, the data's length."
            )
        if steps is None:
            end = frame_count if frame_count > start else self.metadata.max_frame_count
            steps = max(1, end - start)
        steps = convert_argument("steps", steps, int)
        if not 1 <= steps <= _MAX_STEP_COUNT:
            raise InputError(f"steps is {steps}, but must be from 1 to {_MAX_STEP_COUNT:,}.")
        return start, steps

    def select_split(self, data: Dataset, split: str, is_scored: bool = False) -> Selection:
        """Resolve `split` for this run. Its training source gets the settings used in training."""
        selection = self.split_plan.resolve_split(data, split, is_scored)
        settings = SourceSettings(data=self.config.data, parameters=self.config.parameters)
        if not selection.is_training_source:
            return selection
        items = [
            replace(item, entry=replace(item.entry, overrides=(settings, *item.entry.overrides)))
            for item in selection.items
        ]
        return replace(selection, items=items)

    def _get_arguments(self, config: Config) -> tuple:
        constants = self.dynamics.constants
        return self.metadata, config, self.split_plan, constants, self.version, self.run_directory

    def _set_parameters(
        self, trajectory: Trajectory, parameters: Mapping[str, Any] | None
    ) -> Trajectory:
        if not parameters:
            return trajectory
        check_parameter_names(self.metadata, list(parameters))
        settings = SourceSettings().with_changes({"parameters": parameters})
        return apply_settings(_require_trajectory(trajectory), settings)


def _require_trajectory(value: object) -> Trajectory:
    if not isinstance(value, Trajectory):
        raise InputError(
            f"trajectory is a {type(value).__name__}, but must be a simgnn.Trajectory, such as "
            "simgnn.open_dataset(path)['test'][0] or simgnn.Trajectory(position)."
        )
    return value


def _convert_velocity(velocity: Any) -> Tensor:
    try:
        return torch.tensor(np.array(velocity, float))
    except TypeError, ValueError:
        raise InputError(f"velocity must hold numbers, but is {velocity!r:.80}.") from None
