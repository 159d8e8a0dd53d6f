"""Checks that a scenario can start, and that its forcing lasts as long as a rollout."""

from collections.abc import Sequence

import numpy as np

from simgnn.console import log
from simgnn.data.lazy_array import find_changing_nodes, iterate_chunks
from simgnn.errors import InputError
from simgnn.features.state import State
from simgnn.kernels.dispatch import to_numpy
from simgnn.simulator.coverage import (
    check_constant_fields,
    find_changed_constants,
    list_constant_fields,
)
from simgnn.simulator.forcing import Forcing
from simgnn.simulator.scenario import Scenario, ScenarioBatch


def check_initial_state(batch: ScenarioBatch, state: State, frames: Sequence[int]) -> None:
    """Refuse nodes that start outside the walls, and warn where the data changes held values."""
    metadata, position, free = batch.metadata, to_numpy(state.position), to_numpy(state.free)
    held_fields = {
        name: ~to_numpy(state.free_fields[name]) if name in state.free_fields else free | True
        for name in metadata.get_fields("state", "input")
        if name not in metadata.forcing_fields
    }
    for scenario, rows, frame in zip(batch.scenarios, batch.node_slices, frames, strict=True):
        _check_constants(scenario, frame)
        _check_inside_walls(scenario, position[rows].compress(free[rows], 0))
        trajectory, is_fixed = scenario.trajectory, ~(free[rows] | batch.is_kinematic[rows])
        held = {"nodes (data.prescribed_types)": (trajectory.position, is_fixed)}
        for name, mask in held_fields.items():
            held[f"values of '{name}' (fields.{name})"] = trajectory.fields[name], mask[rows]
        for label, (series, mask) in held.items():
            if mask.any() and (find_changing_nodes(series)[0] & mask).any():
                log.warning(
                    "Some %s never changed in training and are held, but change here.", label
                )


def check_forcing_ends(scenario: Scenario, last_frame: int, overrides: Forcing) -> None:
    """Refuse to reach `last_frame` if an imposed value is still changing where the data ends.

    Values that `overrides`, a single graph's forcing, replaces are exempt.
    """
    trajectory, metadata, final_frame = (
        scenario.trajectory,
        scenario.metadata,
        scenario.frame_count - 1,
    )
    is_kinematic = np.isin(trajectory.node_type, list(scenario.kinematic_types))
    if overrides.position is not None:
        is_kinematic &= ~to_numpy(overrides.position_mask)
    endings = {"The prescribed nodes' position": trajectory.position[-2:, is_kinematic]}
    for name in metadata.forcing_fields:
        rows = ~to_numpy(overrides.field_masks[name]) if name in overrides.fields else slice(None)
        endings[f"The input field '{name}'"] = trajectory.fields[name][-2:, rows]
    for name in metadata.parameters.keys() - overrides.parameters.keys():
        endings[f"The parameter '{name}'"] = scenario.parameters[name][-2:]
    for label, ending in endings.items():
        if (ending[0] != ending[-1]).any():
            raise InputError(
                f"{label} is still changing at frame {final_frame}, where the data ends. "
                f"Ask for fewer steps, or give a script: data that goes on to frame {last_frame}."
            )
    if trajectory.alive is not None:
        second_half = trajectory.alive[scenario.frame_count // 2 :]
        if (second_half[1:] & ~second_half[:-1]).any():
            log.warning("No particles enter after frame %d, where the data ends.", final_frame)


def _check_constants(scenario: Scenario, frame: int) -> None:
    """Refuse a field that has left its training constant by `frame`, and warn if it does later."""
    metadata, trajectory = scenario.metadata, scenario.trajectory
    check_constant_fields(metadata, trajectory, frame)
    for name in list_constant_fields(metadata, trajectory):
        chunks = iterate_chunks(trajectory.fields[name])
        if any(find_changed_constants(metadata, name, chunk).any() for chunk in chunks):
            log.warning("Some values of '%s' were constant in training, but change here.", name)


def _check_inside_walls(scenario: Scenario, position: np.ndarray) -> None:  # [free nodes, dim]
    metadata, box = scenario.metadata, scenario.box
    if not box.walls.any():
        return
    low, high = metadata.domain.get_limits(box, 2 * metadata.spacing).T
    for axis in np.flatnonzero(((position < low) | (position > high)).any(0)).tolist():
        raise InputError(
            f"Particles start beyond a wall on the {'xyz'[axis]} axis, whose bounds are "
            f"{box.bounds[axis].tolist()}. Give this scene's box as data.bounds."
        )
