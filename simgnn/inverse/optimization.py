"""The search of `fit`: a scan of the parameters' training range, then local minimization."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import optimize
from scipy.stats import qmc
from torch import Tensor

from simgnn.allocator import retain_freed_memory
from simgnn.console import log
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError, make_unknown_name_error
from simgnn.features.state import State
from simgnn.inverse import loss
from simgnn.kernels.dispatch import to_numpy
from simgnn.simulator.compatibility import adapt_trajectory
from simgnn.simulator.differentiable_rollout import Cost
from simgnn.simulator.scenario import Scenario, ScenarioBatch
from simgnn.simulator.simulator import Simulator
from simgnn.simulator.stepper import DivergedError

VELOCITY, VELOCITIES = "velocity", "velocities"  # shared by all free nodes, and per node
_RANGE_MARGIN = 0.03  # a result within this fraction of a training range's limit gets a warning
_SCAN_POINTS_PER_DIMENSION = 8
# L-BFGS-B stops when this many evaluations lower the loss by less than this fraction. The network
# is float32 and its graph changes discontinuously, so SciPy's tolerances are below the noise.
_MAX_STALLED_EVALUATIONS, _MIN_RELATIVE_IMPROVEMENT = 10, 1e-3


@dataclass(frozen=True, eq=False)
class FitResult:
    """The result of `simgnn.fit`."""

    parameters: dict[str, np.ndarray]
    velocity: np.ndarray | None  # [dim] or [nodes, dim], at the first frame
    mismatch: float  # the root mean square residual, in node spacings
    first_mismatch: float  # at the initial guess: the middle of the training range, zero velocity
    rollouts: int  # the number of loss evaluations
    doubts: list[str]  # warnings that the result may be unreliable
    trajectory: Trajectory  # the rollout with the fitted values

    def to_dict(self) -> dict[str, Any]:
        """Return every field except `trajectory`, as JSON-serializable values."""
        return {
            "parameters": {name: values.tolist() for name, values in self.parameters.items()},
            "velocity": None if self.velocity is None else self.velocity.tolist(),
        } | {
            name: getattr(self, name)
            for name in ("mismatch", "first_mismatch", "rollouts", "doubts")
        }


class _TimeoutError(Exception):
    pass


class _ConvergedError(Exception):
    pass


class _SearchSpace:
    """The unknowns as one vector: parameters, with the training range as [0, 1], then velocity."""

    def __init__(self, simulator: Simulator, names: Sequence[str], node_count: int) -> None:
        metadata = simulator.metadata
        velocity_shapes = (
            {VELOCITY: (metadata.dim,), VELOCITIES: (node_count, metadata.dim)}
            if metadata.predicts_motion
            else {}
        )
        valid_names = [*metadata.parameters, *velocity_shapes]
        for name in names or [""]:
            if name not in valid_names:
                raise make_unknown_name_error("quantity to find", name, valid_names)
        self.ranges = {k: metadata.parameters[k] for k in names if k in metadata.parameters}
        for name, limits in self.ranges.items():
            if limits.low == limits.high:
                raise InputError(
                    f"The parameter '{name}' is constant ({limits.low}) in the training data, so "
                    "it cannot be fitted."
                )
        shapes = [velocity_shapes[name] for name in names if name not in self.ranges]
        self.velocity_shape = max(shapes, key=len, default=None)
        self.velocity_scale = metadata.velocity.pool_channels(False).std[0] / metadata.dt
        self.bounded_count = sum(len(limits.low) for limits in self.ranges.values())
        velocity = np.zeros(math.prod(self.velocity_shape) if self.velocity_shape else 0)
        self.initial_vector = np.append(np.full(self.bounded_count, 0.5), velocity)

    def decode_vector(self, vector: Tensor) -> tuple[dict[str, Tensor], Tensor | None]:
        """Convert `vector` to the parameters and the initial velocity, in the data's units."""
        offsets = np.cumsum([len(limits.low) for limits in self.ranges.values()], dtype=int)
        *fractions, velocity = vector.tensor_split(offsets.tolist())
        parameters = {
            name: vector.new_tensor(limits.low).lerp(vector.new_tensor(limits.high), fraction)
            for (name, limits), fraction in zip(self.ranges.items(), fractions, strict=True)
        }
        if not self.velocity_shape:
            return parameters, None
        return parameters, velocity.view(self.velocity_shape) * self.velocity_scale


def fit(
    simulator: Simulator,
    source: Trajectory,
    names: Sequence[str],
    frames: str | Sequence[int],
    target: Trajectory | None,
    start: int | None,
    step_count: int | None,
    timeout: float,  # seconds
    on_evaluation: Callable[[float, float], None],  # (fraction of `timeout`, lowest residual)
) -> FitResult:
    start_time, space = time.monotonic(), _SearchSpace(simulator, names, source.nodes)
    initial_parameters, _ = space.decode_vector(torch.from_numpy(space.initial_vector))
    overrides = {name: values.numpy() for name, values in initial_parameters.items()}
    source = adapt_trajectory(
        replace(source, parameters=source.parameters | overrides), simulator.metadata
    )
    if space.velocity_shape and start is None:
        start = 1 + bool(simulator.metadata.partly_fixed_types)
    start, step_count = simulator.resolve_frame_range(source, start, step_count)
    cost, step_count = _build_cost(
        simulator, source, frames, target, range(start, start + step_count)
    )
    evaluations: list[tuple[float, np.ndarray]] = []  # (loss, vector)

    def get_best_evaluation() -> tuple[float, np.ndarray]:
        return min(evaluations, key=lambda evaluation: evaluation[0])

    def evaluate_loss(point: Any, with_gradient: bool = False) -> Any:
        elapsed_seconds = time.monotonic() - start_time
        # Reserve time for this evaluation and for the final rollout.
        if evaluations and elapsed_seconds * (1 + 2 / len(evaluations)) > timeout:
            raise _TimeoutError
        vector = torch.tensor(np.atleast_1d(point), requires_grad=with_gradient)
        gradient, value = np.zeros(len(vector)), math.inf
        with suppress(DivergedError), torch.set_grad_enabled(with_gradient):
            unknowns = space.decode_vector(vector)
            total_cost = simulator.unroll(source, step_count, start, *unknowns, cost)[1]
            value = float(total_cost.detach())
            if with_gradient:
                gradient = torch.autograd.grad(total_cost, vector)[0].nan_to_num().numpy()
        evaluations.append((value, vector.detach().numpy()))
        time_fraction = min(1, (time.monotonic() - start_time) / timeout)
        on_evaluation(time_fraction, get_best_evaluation()[0] ** 0.5)
        value = min(value, 1e30)  # SciPy's minimizers need a finite value
        return (value, gradient) if with_gradient else value

    def evaluate_unless_converged(point: np.ndarray, scan_count: int) -> Any:
        older_losses = [value for value, _ in evaluations[:-_MAX_STALLED_EVALUATIONS]]
        if len(older_losses) >= scan_count:
            threshold = (1 - _MIN_RELATIVE_IMPROVEMENT) * min(older_losses)
            if get_best_evaluation()[0] > threshold:
                raise _ConvergedError
        return evaluate_loss(point, with_gradient=True)

    warnings = ["The time ran out before the search converged. Increase minutes."]
    with suppress(_TimeoutError), retain_freed_memory():
        evaluate_loss(space.initial_vector)
        bounded_count = space.bounded_count
        initial_velocity = space.initial_vector[bounded_count:]
        if bounded_count:
            sequence = qmc.Halton(bounded_count, scramble=False)
            for fractions in sequence.random(_SCAN_POINTS_PER_DIMENSION * bounded_count):
                if time.monotonic() - start_time < timeout / 2 and (fractions != 0.5).any():
                    evaluate_loss(np.append(fractions, initial_velocity))
        _, best_vector = get_best_evaluation()
        if len(best_vector) == bounded_count == 1:
            # Use Brent's method, since a gradient costs several rollouts and is noisy.
            bracket = (best_vector + np.array([-1.5, 1.5]) / _SCAN_POINTS_PER_DIMENSION).clip(0, 1)
            optimize.minimize_scalar(evaluate_loss, bounds=bracket, options={"xatol": 2e-3})
        else:
            with suppress(_ConvergedError):
                optimize.minimize(
                    evaluate_unless_converged,
                    best_vector,
                    args=(len(evaluations),),
                    method="L-BFGS-B",
                    jac=True,
                    bounds=[(0, 1)] * bounded_count + [(None, None)] * len(initial_velocity),
                )
        warnings.clear()
    best_loss, best_vector = get_best_evaluation()
    if best_loss == math.inf:
        raise InputError(f"The fit failed: all {len(evaluations)} evaluated rollouts diverged.")
    parameter_tensors, velocity_tensor = space.decode_vector(torch.from_numpy(best_vector))
    parameters = {name: values.numpy().squeeze() for name, values in parameter_tensors.items()}
    for name, limits in space.ranges.items():
        distances = np.abs(parameters[name] - np.array([limits.low, limits.high])).min(0)
        if (distances < _RANGE_MARGIN * np.subtract(limits.high, limits.low)).any():
            warnings.append(
                f"{name} is at the edge of its training range, and the true value may be outside."
            )
    for warning in warnings:
        log.warning("%s", warning)
    velocity = None if velocity_tensor is None else to_numpy(velocity_tensor)
    rollout = simulator.rollout(
        source, step_count, start, {k: v.tolist() for k, v in parameters.items()}, velocity=velocity
    )
    return FitResult(
        parameters=parameters,
        velocity=velocity,
        mismatch=best_loss**0.5,
        first_mismatch=evaluations[0][0] ** 0.5,
        rollouts=len(evaluations),
        doubts=warnings,
        trajectory=rollout,
    )


def _build_cost(
    simulator: Simulator,
    source: Trajectory,
    frames: str | Sequence[int],
    target: Trajectory | None,
    predicted_frames: range,
) -> tuple[Cost, int]:
    """Return the per-frame cost, and the step count up to the last frame that it scores."""
    config, batch = (
        simulator.dynamics.feature_config,
        ScenarioBatch([Scenario(simulator.metadata, source)]),
    )
    if target is not None:
        if target.dim != source.dim or not simulator.metadata.predicts_motion:
            raise InputError(
                f"target must be {source.dim}D (it is {target.dim}D), and needs a simulator that "
                "predicts motion."
            )
        prescribed_types = [] if target.declared.sketched else simulator.metadata.prescribed_types
        mask = ~np.isin(target.node_type, [*prescribed_types, *target.declared.prescribed_types])
        mask &= True if target.alive is None else target.alive[-1]
        target_points = torch.from_numpy(target.position[-1][mask].astype(np.float64))
        if not len(target_points):
            raise InputError("The last frame of target has no free nodes.")

        def compute_shape_cost(state: State, frame: int) -> Tensor | float:
            if frame != predicted_frames[-1]:
                return 0.0
            return loss.compute_shape_loss(config, state, target_points)

        return compute_shape_cost, len(predicted_frames)
    frame_count = 1 if source.declared.sketched else source.frames
    observed_frames = range(predicted_frames.start, min(predicted_frames.stop, frame_count))
    if not observed_frames:
        raise InputError(
            f"The data has no frames to match from frame {predicted_frames.start} on. Pass a "
            "target."
        )
    if isinstance(frames, str):
        if frames not in ("all", "last"):
            raise make_unknown_name_error(
                "choice of frames", frames, ["all", "last", "a list of frame indices"]
            )
        frames = observed_frames if frames == "all" else observed_frames[-1:]
    scored_frames = set(frames)
    if not scored_frames or not scored_frames <= set(observed_frames):
        raise InputError(
            f"frames is {sorted(scored_frames)}, but must list predicted frames that the data "
            f"has: from {observed_frames.start} to {observed_frames.stop - 1}."
        )

    def compute_node_cost(state: State, frame: int) -> Tensor | float:
        if frame not in scored_frames:
            return 0.0
        return loss.compute_node_loss(config, state, batch, frame) / len(scored_frames)

    return compute_node_cost, max(scored_frames) + 1 - predicted_frames.start
