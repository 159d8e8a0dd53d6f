"""SOAP (Vyas et al. 2024, arXiv 2409.11321): Adam in the eigenbasis of each matrix's gradients.

Matrices of one shape are stacked and updated together. Otherwise a network this small spends as
much time in the optimizer's many small operations as in its backward pass.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from simgnn.distributed import get_process_group
from simgnn.errors import InputError

_MAX_PRECONDITIONED_SIZE = 500  # rotating a longer axis costs more time than it saves
_VERSION_1_MAX_PRECONDITIONED_SIZE = 200
_EPSILON = 1e-8
_BASIS_UPDATE_INTERVAL = 20  # steps


class Soap(torch.optim.Optimizer):
    """SOAP with decoupled weight decay, or AdamW if `precondition` is false.

    `max_gradient_norm` limits the norm of all gradients together; 0 disables clipping. Move the
    parameters to their device first, since they become views of the optimizer's stacked tensors.
    """

    def __init__(
        self,
        parameters: ParamsT,
        learning_rate: float,
        weight_decay: float = 0.0,
        max_gradient_norm: float = 0.0,
        precondition: bool = True,
    ) -> None:
        self.max_gradient_norm, self.precondition = max_gradient_norm, precondition
        self.step_count = 0
        self.stacks: list[_ParameterStack] = []
        betas = (0.95, 0.99) if precondition else (0.9, 0.999)
        defaults = {"lr": learning_rate, "betas": betas, "weight_decay": weight_decay}
        super().__init__(parameters, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # The base method is not called: it imports torch._dynamo, which takes over a second.
        group = self.defaults | param_group
        parameters = group["params"]
        group["params"] = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self.param_groups.append(group)
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.requires_grad:
                by_shape[parameter.shape].append(parameter)
        self.stacks += [
            _ParameterStack(members, group, self.precondition) for members in by_shape.values()
        ]
        # With one buffer for all gradients, the norm and the clipping are one operation each.
        sizes = [stack.weights.numel() for stack in self.stacks]
        self.flat_gradient = group["params"][0].new_empty(sum(sizes))
        for stack, chunk in zip(self.stacks, self.flat_gradient.split(sizes), strict=True):
            stack.gradient = chunk.view_as(stack.weights)

    @torch.no_grad()
    def step(self) -> Tensor:  # type: ignore[override]
        """Sum the gradients over all processes, apply them and clear them.

        Return their norm before clipping, on their device. Nothing is read back to the host, so
        the caller must check the norm: if it is not finite, the weights and state are invalid.
        """
        for stack in self.stacks:
            stack.collect_gradients()
        if get_process_group().size > 1:
            self.flat_gradient.copy_(all_reduce_gradients([self.flat_gradient])[0])
        norm = self.flat_gradient.dot(self.flat_gradient).sqrt()
        if self.max_gradient_norm:
            self.flat_gradient *= (self.max_gradient_norm / norm).clamp_(max=1)
        # The eigenbases change quickly early in training.
        interval = 4 if self.step_count < 5 * _BASIS_UPDATE_INTERVAL else _BASIS_UPDATE_INTERVAL
        for stack in self.stacks:
            stack.update_weights(self.step_count)
            if self.step_count % 2 == 0:  # the bases need only a subsample of the gradients
                stack.update_covariances(decay=stack.group["betas"][1] ** 2)
            if self.step_count % interval == 0:
                stack.update_bases(exact=self.step_count == 0)
        self.step_count += 1
        return norm

    def state_dict(self) -> dict[str, Any]:
        """Return `step` and each stack's tensors, in a flat dictionary that suits safetensors."""
        return {"step": self.step_count} | {
            f"{index}.{name}": values
            for index, stack in enumerate(self.stacks)
            for name, values in stack.state.items()
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the state. Raise InputError if a key is missing or has the wrong shape."""
        if "step" not in state_dict:
            raise InputError("The optimizer state has no key 'step'.")
        self.step_count = state_dict["step"]
        for index, stack in enumerate(self.stacks):
            stack.load_state(state_dict, prefix=f"{index}.")


def all_reduce_gradients(gradients: list[Tensor]) -> list[Tensor]:
    """Sum `gradients` over all processes, in one message."""
    if get_process_group().size == 1:
        return gradients
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    summed = get_process_group().all_reduce_async(flat)()
    chunks = summed.split([gradient.numel() for gradient in gradients])
    return [chunk.view_as(gradient) for chunk, gradient in zip(chunks, gradients, strict=True)]


class _ParameterStack:
    """Parameters of one shape, which become views of `weights`: [matrices, rows, columns]."""

    gradient: Tensor  # shaped like `weights`; a view of `Soap.flat_gradient`

    def __init__(
        self, parameters: list[nn.Parameter], group: dict[str, Any], precondition: bool
    ) -> None:
        stacked = torch.stack([parameter.data for parameter in parameters])
        for parameter, view in zip(parameters, stacked, strict=True):
            parameter.data = view
        self.parameters, self.group = parameters, group
        self.weights = stacked.view(-1, *(1, 1, *parameters[0].shape)[-2:])
        self.preconditioned_axes = [
            axis
            for axis in (1, 2)
            if precondition and self.weights.shape[axis] <= _MAX_PRECONDITIONED_SIZE
        ]
        # Both moments are stored in the eigenbasis. The keys are part of the checkpoint format.
        self.state = {name: torch.zeros_like(self.weights) for name in ("momentum", "variance")}
        for axis in self.preconditioned_axes:
            self.state |= self._create_preconditioner(axis)

    def _create_preconditioner(self, axis: int) -> dict[str, Tensor]:
        """Return the initial state of `axis`: an identity basis and a zero covariance."""
        identity = torch.eye(self.weights.shape[axis]).to(self.weights)
        basis = identity.repeat(len(self.weights), 1, 1)
        return {f"basis{axis}": basis, f"covariance{axis}": torch.zeros_like(basis)}

    def load_state(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        saved = {
            name: state_dict[prefix + name] for name in self.state if prefix + name in state_dict
        }
        for axis in self.preconditioned_axes:
            # Format version 1 did not precondition these axes, so it saved neither of their
            # tensors. Its moments are in the identity basis.
            if self.weights.shape[axis] > _VERSION_1_MAX_PRECONDITIONED_SIZE:
                initial_state = self._create_preconditioner(axis)
                if saved.keys().isdisjoint(initial_state):
                    saved |= initial_state
        for name, values in self.state.items():
            if name not in saved:
                raise InputError(f"The optimizer state has no key '{prefix}{name}'.")
            if saved[name].shape != values.shape:
                raise InputError(
                    f"The optimizer state '{prefix}{name}' has shape {list(saved[name].shape)}, "
                    f"but must have {list(values.shape)}."
                )
            values.copy_(saved[name])

    def collect_gradients(self) -> None:
        """Copy each parameter's `grad` into `gradient`, and clear it."""
        gradients = []
        for parameter in self.parameters:
            gradient, parameter.grad = parameter.grad, None
            gradients.append(torch.zeros_like(parameter) if gradient is None else gradient)
        torch.stack(gradients, out=self.gradient.view(len(gradients), *gradients[0].shape))

    def change_basis(self, values: Tensor, inverse: bool = False) -> Tensor:
        """Rotate `values` into the eigenbasis, or out of it if `inverse`."""
        for axis in self.preconditioned_axes:
            basis = self.state[f"basis{axis}"]
            if axis == 1:
                values = torch.bmm(basis if inverse else basis.mT, values)
            else:
                values = torch.bmm(values, basis.mT if inverse else basis)
        return values

    def update_weights(self, step_index: int) -> None:
        """Take one AdamW step in the eigenbasis."""
        learning_rate, (beta1, beta2) = self.group["lr"], self.group["betas"]
        rotated = self.change_basis(self.gradient)
        momentum = self.state["momentum"].lerp_(rotated, 1 - beta1)
        buffer = rotated * rotated  # reused for each intermediate result
        variance = self.state["variance"].lerp_(buffer, 1 - beta2)
        bias_correction = (1 - beta2 ** (step_index + 1)) ** 0.5
        denominator = torch.sqrt(variance, out=buffer).add_(_EPSILON * bias_correction)
        update = torch.div(momentum, denominator, out=buffer)
        # A basis update can rotate momentum into a direction that has had no gradient, such as a
        # dead unit's, whose variance is near zero. Clamp to the bound that holds in plain Adam.
        max_update = (1 - beta1) / ((1 - beta2) * (1 - beta1**2 / beta2)) ** 0.5
        update.clamp_(-max_update, max_update)
        if weight_decay := self.group["weight_decay"]:
            self.weights.add_(self.weights, alpha=-learning_rate * weight_decay)
        step_size = learning_rate * bias_correction / (1 - beta1 ** (step_index + 1))
        self.weights.add_(self.change_basis(update, inverse=True), alpha=-step_size)

    def update_covariances(self, decay: float) -> None:
        gradient = self.gradient
        for axis in self.preconditioned_axes:
            factors = (gradient, gradient.mT) if axis == 1 else (gradient.mT, gradient)
            self.state[f"covariance{axis}"].baddbmm_(*factors, beta=decay, alpha=1 - decay)

    def update_bases(self, exact: bool) -> None:
        """Run an eigendecomposition if `exact`, and otherwise one step of orthogonal iteration."""
        momentum = self.change_basis(self.state["momentum"], inverse=True)
        variance = self.state["variance"]
        for axis in self.preconditioned_axes:
            basis, covariance = self.state[f"basis{axis}"], self.state[f"covariance{axis}"]
            if exact:
                # eigh raises on non-finite input, which `step` reports through the norm instead.
                # On a GPU its status check synchronizes, but only in a run's first step.
                finite_covariance = covariance.double().nan_to_num(0, 0, 0)
                basis.copy_(torch.linalg.eigh(finite_covariance)[1].flip(2))
                squares = basis.square()
                variance = squares.mT @ variance if axis == 1 else variance @ squares
                continue
            product = covariance @ basis
            order = (basis * product).sum(1).argsort(dim=1, descending=True, stable=True)
            variance = variance.take_along_dim(order.unsqueeze(3 - axis), axis)
            basis.copy_(torch.linalg.qr(product.take_along_dim(order[:, None], 2))[0])
        self.state["momentum"], self.state["variance"] = self.change_basis(momentum), variance
