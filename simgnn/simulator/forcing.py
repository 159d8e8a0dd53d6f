"""Everything that is imposed on a step from outside."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simgnn.errors import InputError, make_unknown_name_error
from simgnn.features.state import State, move_to_device
from simgnn.metadata.schema import DatasetMetadata
from simgnn.simulator.compatibility import check_parameter_names


@dataclass(frozen=True, eq=False)
class ParticleEvents:
    """The particles that the data adds or removes in one frame."""

    entering: Tensor  # [nodes] bool
    removed: Tensor  # [nodes] bool; not those that left through an outlet
    position: Tensor  # [nodes, dim]; this and the next two are read where `entering`
    velocity: Tensor  # [nodes, dim] per frame
    fields: dict[str, Tensor]  # each [nodes, channels]

    to = move_to_device


@dataclass(frozen=True, eq=False)
class Forcing:
    """Values to impose on the next frame, with the nodes to impose them on.

    For `Stepper.step`, values may be numbers, arrays or tensors, with a row for every node or for
    each masked one. A missing mask selects the nodes on which the quantity is not predicted.
    Inside a step, all are tensors with a row for every node, and every value has its mask.
    """

    position: Any = None  # [nodes, dim]
    fields: dict[str, Any] = field(default_factory=dict)  # each [nodes, channels]
    parameters: dict[str, Any] = field(default_factory=dict)  # each [graphs, channels]
    position_mask: Any = None  # [nodes] bool
    field_masks: dict[str, Any] = field(default_factory=dict)  # each [nodes] bool
    events: ParticleEvents | None = None

    to = move_to_device

    def merge_overrides(self, overrides: Forcing) -> Forcing:
        """Combine two complete forcings. Where both impose a value, `overrides` wins."""
        position, position_mask = _overlay_values(
            self.position, self.position_mask, overrides.position, overrides.position_mask
        )
        values, masks = dict(self.fields), dict(self.field_masks)
        for name, new_values in overrides.fields.items():
            values[name], masks[name] = _overlay_values(
                values.get(name), masks.get(name), new_values, overrides.field_masks[name]
            )
        parameters = self.parameters | overrides.parameters
        return Forcing(position, values, parameters, position_mask, masks, self.events)


def _overlay_values(values: Any, mask: Any, new_values: Any, new_mask: Any) -> tuple[Any, Any]:
    if values is None or new_values is None:
        return (values, mask) if new_values is None else (new_values, new_mask)
    return torch.where(new_mask[:, None], new_values, values), mask | new_mask


def complete_forcing(
    forcing: Forcing | Mapping[str, Any], state: State, metadata: DatasetMetadata
) -> Forcing:
    """Validate a user's `forcing` against `state`, and convert it to the form that a step takes."""
    if isinstance(forcing, Mapping):
        keys = [attribute.name for attribute in fields(Forcing) if attribute.name != "events"]
        for key in forcing.keys() - keys:
            raise make_unknown_name_error("key of forcing", key, keys)
        forcing = Forcing(**forcing)
    if not isinstance(forcing, Forcing):
        raise InputError(
            f"forcing is a {type(forcing).__name__}, but must be a simgnn.Forcing or a dictionary."
        )
    for label in ("fields", "field_masks", "parameters"):
        if not isinstance(getattr(forcing, label), Mapping):
            raise InputError(f"forcing.{label} must be a dictionary by name.")
    result = Forcing()
    if forcing.position is not None:
        if metadata.mesh is not None and not metadata.mesh.deforms:
            raise InputError("forcing.position is set, but the run was trained on a static mesh.")
        mask = _convert_mask("position_mask", forcing.position_mask, ~state.free)
        position = _convert_values("position", forcing.position, mask, metadata.dim)
        result = replace(result, position=position, position_mask=mask)
    elif forcing.position_mask is not None:
        raise InputError("forcing.position_mask is set, but forcing.position has no values.")
    known_fields = metadata.get_fields("state", "input")
    for name in forcing.field_masks.keys() - forcing.fields.keys():
        raise InputError(f"forcing.field_masks has '{name}', but forcing.fields has no values.")
    for name, values in forcing.fields.items():
        if name not in known_fields:
            raise make_unknown_name_error("state or input field", name, known_fields)
        is_predicted = state.free_fields.get(name, torch.zeros_like(state.free))
        mask = _convert_mask(f"field_masks['{name}']", forcing.field_masks.get(name), ~is_predicted)
        width = known_fields[name].channels
        result.fields[name] = _convert_values(f"fields['{name}']", values, mask, width)
        result.field_masks[name] = mask
    all_graphs = state.free.new_ones(state.domain.graph_count)
    for name, values in forcing.parameters.items():
        check_parameter_names(metadata, [name])
        width = len(metadata.parameters[name].mean) if name in metadata.parameters else metadata.dim
        result.parameters[name] = _convert_values(
            f"parameters['{name}']", values, all_graphs, width
        )
    return result


def _convert_mask(label: str, mask: Any, default: Tensor) -> Tensor:  # [nodes] bool
    if mask is None:
        if not default.any():
            raise InputError(
                f"No node is prescribed for this forcing. Select the nodes with forcing.{label}."
            )
        return default
    mask = mask.cpu().numpy() if isinstance(mask, Tensor) else np.asarray(mask)
    if mask.dtype != bool or mask.shape != default.shape:
        raise InputError(
            f"forcing.{label} is {mask.dtype} of shape {mask.shape}, but must be bool of shape "
            f"({len(default)},)."
        )
    return torch.tensor(mask.copy()).to(default.device)


def _convert_values(label: str, values: Any, mask: Tensor, width: int) -> Tensor:  # [rows, width]
    try:
        tensor = values if isinstance(values, Tensor) else torch.tensor(np.array(values, float))
    except TypeError, ValueError:
        raise InputError(f"forcing.{label} must hold numbers, but is {values!r:.80}.") from None
    shape, tensor = tuple(tensor.shape), tensor.to(mask.device, torch.float64)
    row_count, masked_count = len(mask), int(mask.sum())
    if tensor.ndim < 2:
        tensor = tensor.reshape(-1, 1) if width == 1 or not tensor.ndim else tensor[None]
    has_valid_width = tensor.ndim == 2 and (tensor.shape[1] == width or not shape)
    if not has_valid_width or len(tensor) not in (1, masked_count, row_count):
        raise InputError(
            f"forcing.{label} has shape {shape}, but must have shape ({row_count}, {width}), "
            f"({masked_count}, {width}) or ({width},)."
        )
    rows = tensor[mask] if len(tensor) == row_count else tensor.expand(masked_count, -1)
    if not rows.isfinite().all():
        raise InputError(f"forcing.{label} holds NaN or infinity, but must be finite.")
    return rows.new_zeros(row_count, width).index_put((mask,), rows.expand(-1, width))
