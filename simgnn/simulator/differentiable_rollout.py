"""Rollouts with gradients, in memory that grows with the logarithm of their length.

The steps are split into a few segments, and only the states between those are kept. The backward
pass recomputes each segment, split in the same way, down to single steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from simgnn.features.state import State
from simgnn.simulator.forcing import Forcing
from simgnn.simulator.stepper import Stepper

Cost = Callable[[State, int], Tensor | float]  # of a state and its frame's index

_SEGMENT_COUNT = 16


@dataclass(frozen=True)
class CheckpointedRollout:
    """Gradients reach the first state's position, velocity, fields and fixed parameters."""

    stepper: Stepper
    fixed_parameters: Sequence[str]  # which keep the first state's values, and not the data's
    cost: Cost

    def run_steps(self, state: State, total: Tensor, steps: range) -> tuple[State, Tensor]:
        """Return the state after `steps`, and `total` plus the cost of each frame."""
        if len(steps) == 1 or not torch.is_grad_enabled():
            for step in steps:
                parameters = {name: state.parameters[name] for name in self.fixed_parameters}
                state = self.stepper.compute_next_state(state, step, Forcing(parameters=parameters))
                total = total + self.cost(state, self.stepper.start_frames[0] + step)
            return state, total
        length = -(-len(steps) // _SEGMENT_COUNT)
        for begin in range(0, len(steps), length):
            segment = _Segment(self, state, steps[begin : begin + length])
            final_states: list[State] = []
            total, *values = _Recomputation.apply(segment, final_states, total, *_get_values(state))
            state = _replace_values(final_states[0], values)
        return state, total


@dataclass(frozen=True)
class _Segment:
    rollout: CheckpointedRollout
    state: State
    steps: range

    def run_from(self, inputs: Sequence[Tensor]) -> tuple[State, Tensor]:
        """Run from `inputs`: the total so far, then the values of `_get_values`."""
        state = _replace_values(self.state, inputs[1:])
        return self.rollout.run_steps(state, inputs[0], self.steps)


def _get_values(state: State) -> list[Tensor]:
    return [state.position, state.velocity, *state.fields.values(), *state.parameters.values()]


def _replace_values(state: State, values: Sequence[Tensor]) -> State:
    position, velocity, *named_values = values
    fields = dict(zip(state.fields, named_values, strict=False))
    parameters = dict(zip(state.parameters, named_values[len(fields) :], strict=True))
    return replace(
        state, position=position, velocity=velocity, fields=fields, parameters=parameters
    )


class _Recomputation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, segment: _Segment, final_states: list[State], *inputs: Tensor) -> tuple:
        ctx.segment = segment
        ctx.save_for_backward(*inputs)
        state, total = segment.run_from([values.detach() for values in inputs])
        final_states.append(state)
        return tuple(values.clone() for values in (total, *_get_values(state)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple:
        inputs = [values.detach().requires_grad_() for values in ctx.saved_tensors]
        with torch.enable_grad():
            state, total = ctx.segment.run_from(inputs)
            outputs = zip((total, *_get_values(state)), gradients, strict=True)
            product = torch.stack([(values * gradient).sum() for values, gradient in outputs]).sum()
        return None, None, *torch.autograd.grad(product, inputs, allow_unused=True)
