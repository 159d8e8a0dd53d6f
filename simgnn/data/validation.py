"""Validation of a trajectory's arrays, and their conversion to canonical shapes and dtypes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from simgnn.data.lazy_array import LazyArray
from simgnn.data.pairs import Pairs
from simgnn.errors import InputError
from simgnn.geometry.box import Box
from simgnn.geometry.cell_types import CELL_TYPES
from simgnn.schema import FrozenModel

if TYPE_CHECKING:
    from simgnn.data.trajectory import Trajectory


def validate_trajectory(trajectory: Trajectory) -> None:
    """Validate and canonicalize `trajectory` in place. Each validator relies on earlier ones."""
    for validator in (
        _validate_containers,
        _validate_series,
        _validate_box,
        _validate_node_arrays,
        _validate_cells,
        _validate_alive,
        _validate_outputs,
    ):
        for name, value in validator(trajectory).items():
            object.__setattr__(trajectory, name, value)


def _validate_containers(trajectory: Trajectory) -> dict[str, Any]:
    for name in ("fields", "parameters", "totals", "pairs"):
        values = getattr(trajectory, name)
        if not isinstance(values, Mapping) or not all(isinstance(key, str) for key in values):
            raise InputError(f"{name} is {values!r:.60}, but must be a dictionary by name.")
    if not all(isinstance(pairs, Pairs) for pairs in trajectory.pairs.values()):
        raise InputError("Each value of pairs must be a simgnn.Pairs.")
    if not isinstance(trajectory.declared, FrozenModel):
        raise InputError(f"declared is {trajectory.declared!r:.60}, but must be a simgnn.Declared.")
    return {}


def _validate_series(trajectory: Trajectory) -> dict[str, Any]:
    position = validate_array("position", trajectory.position, ("frame", "node"))
    if position.ndim != 3 or position.shape[2] not in (2, 3) or not position.size:
        raise _make_shape_error("position", position, "(frames, nodes, 2 or 3)")
    object.__setattr__(
        trajectory, "position", position if position.dtype.kind == "f" else position * 1.0
    )
    dt = validate_array("dt", trajectory.dt)
    if dt.size != 1 or dt.item() <= 0:
        raise InputError(f"dt, the time between frames, must be one positive number: got {dt}.")
    fields = {
        name: validate_array(f"field '{name}'", values, ("frame", "node"))
        for name, values in trajectory.fields.items()
    }
    fields = {
        name: _convert_booleans(array[..., None] if array.ndim == 2 else array)
        for name, array in fields.items()
    }
    frame_count = len(position)
    if frame_count == 1:
        frame_count = max((len(array) for array in fields.values() if array.ndim == 3), default=1)
    for name, values in fields.items():
        valid_shapes = (frame_count, trajectory.nodes), (1, trajectory.nodes)
        if values.ndim != 3 or not values.size or values.shape[:2] not in valid_shapes:
            expected = f"({frame_count} frames or 1, {trajectory.nodes} nodes, channels)"
            raise _make_shape_error(f"field '{name}'", values, expected)
    parameters = {
        name: _convert_booleans(validate_array(f"parameter '{name}'", array))
        for name, array in trajectory.parameters.items()
    }
    for name, values in parameters.items():
        if values.ndim > 2 or (values.ndim == 2 and len(values) not in (1, frame_count)):
            expected = f"a number, a vector or ({frame_count} frames, channels)"
            raise _make_shape_error(f"parameter '{name}'", values, expected)
    return {"dt": float(dt.item()), "fields": fields, "parameters": parameters}


def _convert_booleans(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) if values.dtype.kind == "b" else values


def _validate_outputs(trajectory: Trajectory) -> dict[str, Any]:
    totals, pairs = {}, {}
    for name, raw_values in trajectory.totals.items():
        values = _convert_booleans(validate_array(f"total '{name}'", raw_values, ("frame",)))
        totals[name] = values.reshape(-1, 1) if values.ndim < 2 else values
        if values.ndim > 2 or not values.size or len(totals[name]) not in (1, trajectory.frames):
            expected = f"a number or ({trajectory.frames} frames or 1, channels)"
            raise _make_shape_error(f"total '{name}'", values, expected)
    for name, pair_values in trajectory.pairs.items():
        index, values = (
            validate_array(f"pairs '{name}'", array)
            for array in (pair_values.index, pair_values.values)
        )
        pair_values = replace(pair_values, index=index, values=values)
        pairs[name] = pair_values.validate_indices(
            name, trajectory.frames, trajectory.nodes, trajectory.dim
        )
    names = [*trajectory.fields, *totals, *pairs]
    if duplicates := [name for name in (*totals, *pairs) if names.count(name) > 1]:
        raise InputError(f"'{duplicates[0]}' names more than one of the fields, totals and pairs.")
    return {"totals": totals, "pairs": pairs}


def _validate_box(trajectory: Trajectory) -> dict[str, Any]:
    box: dict[str, Any] = {}
    shapes = {
        "bounds": (trajectory.dim, 2),
        "periodic": (trajectory.dim,),
        "walls": (trajectory.dim, 2),
    }
    for name, shape in shapes.items():
        if getattr(trajectory, name) is not None:
            values = validate_array(name, getattr(trajectory, name), finite=False)
            if values.shape != shape:
                raise _make_shape_error(name, values, str(shape))
            box[name] = values.astype(np.float64 if name == "bounds" else bool)
    bounds = box.get("bounds", Box.open(trajectory.dim).bounds)
    if not (bounds[:, 0] < bounds[:, 1]).all():
        raise InputError(f"bounds must be (low, high) for each axis: got {bounds.tolist()}.")
    periodic = box.get("periodic", np.zeros(trajectory.dim, bool))[:, None]
    if ((periodic | box.get("walls", False)) & ~np.isfinite(bounds)).any():
        raise InputError("A periodic axis or a wall needs finite bounds.")
    if (periodic & box.get("walls", False)).any():
        raise InputError("An axis cannot both be periodic and have a wall.")
    return box


def _validate_node_arrays(trajectory: Trajectory) -> dict[str, Any]:
    arrays = {"node_type": np.zeros(trajectory.nodes, np.int64)}
    shapes = {
        "node_type": (trajectory.nodes,),
        "node_id": (trajectory.nodes,),
        "mass": (trajectory.nodes,),
        "rest_position": (trajectory.nodes, trajectory.dim),
    }
    if trajectory.cells is not None and np.shape(trajectory.rest)[1:] == (2,):
        shapes["rest_position"] = (trajectory.nodes, 2)
    for name, shape in shapes.items():
        if getattr(trajectory, name) is not None:
            values = validate_array(name, getattr(trajectory, name), ("node",))
            if values.shape not in (shape, (*shape, 1)):
                raise _make_shape_error(name, values, str(shape))
            arrays[name] = values.reshape(shape)
    if arrays["node_type"].dtype.kind == "f" and (arrays["node_type"] % 1).any():
        raise InputError("node_type must contain integers.")
    arrays["node_type"] = arrays["node_type"].astype(np.int64, copy=False)
    if "mass" in arrays and (arrays["mass"] <= 0).any():
        raise InputError(f"mass must be positive: got {arrays['mass'].min()}.")
    return arrays


def _validate_alive(trajectory: Trajectory) -> dict[str, Any]:
    if trajectory.alive is None:
        return {}
    alive = validate_array("alive", trajectory.alive)
    alive = np.asarray(alive, bool)
    if (
        alive.shape != (trajectory.frames, trajectory.nodes)
        or len(trajectory.position) != trajectory.frames
    ):
        raise _make_shape_error(
            "alive", alive, f"({trajectory.frames} frames, {trajectory.nodes} nodes)"
        )
    if trajectory.cells is not None and not alive.all():
        raise InputError("alive must be all true for a mesh: only particles can be inactive.")
    return {"alive": None if alive.all() else alive}


def _validate_cells(trajectory: Trajectory) -> dict[str, Any]:
    if trajectory.cells is None:
        return {}
    cells, types = validate_array("cells", trajectory.cells), trajectory.cell_types
    if cells.ndim != 2 or cells.dtype.kind not in "iu":
        raise _make_shape_error("cells", cells, "(cells, corners), containing node indices")
    if not cells.size:
        return {"cells": None, "cell_types": None}
    corner_counts: Any = cells.shape[1]
    if types is not None:
        types = validate_array("cell_types", types)
        if types.shape != cells.shape[:1]:
            raise _make_shape_error("cell_types", types, f"({len(cells)},)")
        supported_types = {
            type_code: cell_type
            for type_code, cell_type in CELL_TYPES.items()
            if cell_type.dim <= trajectory.dim
        }
        corner_counts = np.zeros(len(cells), int)
        for type_code, cell_type in supported_types.items():
            corner_counts[types == type_code] = cell_type.corner_count
        if not corner_counts.all() or corner_counts.max() > cells.shape[1]:
            names = ", ".join(
                f"{type_code} ({cell_type.name})"
                for type_code, cell_type in supported_types.items()
            )
            raise InputError(
                f"cell_types must match the cells' corner counts and be among: {names}."
            )
        types = types.astype(np.uint8, copy=False)
    elif cells.min() < 0:  # line cells in a mixed mesh require explicit cell_types
        corner_counts = np.maximum((cells >= 0).sum(1), 3)
    corner_mask = np.arange(cells.shape[1]) < np.reshape(corner_counts, (-1, 1))
    invalid = np.where(corner_mask, (cells < 0) | (cells >= trajectory.nodes), cells != -1)
    if invalid.any():
        cell_index = int(invalid.any(1).argmax())
        raise InputError(
            f"cells must contain node indices from 0 to {trajectory.nodes - 1}, then -1 for "
            f"padding: cell {cell_index} is {cells[cell_index].tolist()}."
        )
    return {"cells": cells, "cell_types": types}


def validate_array(
    name: str, values: Any, axes: tuple[str, ...] = (), finite: bool = True, start: int = 0
) -> np.ndarray:
    """Convert `values` to a numeric array in native byte order.

    If `finite` is true, NaN and infinity are rejected. The error locates the first one by the names
    in `axes`, with `start` added to the first axis's index.
    """
    if isinstance(values, LazyArray):  # validated when its frames are read
        return cast(np.ndarray, values)
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} has rows of unequal length.") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be numeric, but has dtype {array.dtype}.")
    if array.dtype.itemsize > 8:  # neither torch nor VTK has extended precision
        array = array.astype(np.float64)
    if finite and array.dtype.kind == "f" and not np.isfinite(array).all():
        first_index = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0]
        first_index[0] += start
        location = ", ".join(
            f"{axis} {index}" for axis, index in zip(axes, first_index, strict=False)
        )
        suffix = f", first at {location}" if location else ""
        raise InputError(f"{name} contains NaN or infinity{suffix}.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _make_shape_error(name: str, values: np.ndarray, expected: str) -> InputError:
    return InputError(f"{name} has shape {values.shape}, but must be {expected}.")
