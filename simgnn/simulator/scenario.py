"""The only conversion from NumPy trajectories to the tensors of `State` and `Forcing`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from simgnn.data.lazy_array import read_frames_clamped
from simgnn.data.mesh_cache import compute_mesh_key, get_or_build_mesh
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.features.state import State
from simgnn.geometry.mesh import Mesh
from simgnn.kernels.domain import Domain
from simgnn.kernels.mesh_batch import MeshBatch
from simgnn.metadata.fixed_nodes import NEVER, find_first_motion, find_fixed_nodes
from simgnn.metadata.schema import GRAVITY, DatasetMetadata
from simgnn.simulator.forcing import Forcing, ParticleEvents

DEFAULT_START_FRAME = 6  # of a scored rollout, where the data has that many frames
_CPU = torch.device("cpu")


class Scenario:
    """A trajectory that has passed `check_compatible`, with its box, gravity and mesh."""

    def __init__(
        self,
        metadata: DatasetMetadata,
        trajectory: Trajectory,
        velocity: Tensor | None = None,  # [dim] or [nodes, dim] per unit of time, for free nodes
        is_fixed: np.ndarray | None = None,  # [nodes] bool, in training: those that never move
    ) -> None:
        self.metadata, self.trajectory, self.velocity = metadata, trajectory, velocity
        self.is_fixed = is_fixed
        self.node_count, self.frame_count = trajectory.nodes, trajectory.frames
        if velocity is not None:
            _check_velocity(velocity, self.node_count, metadata.dim)
        self.box = metadata.domain.get_box(trajectory)
        self.gravity = None if metadata.gravity is None else np.array(metadata.gravity)
        gravity = np.atleast_2d(trajectory.parameters.get(GRAVITY, 0.0))[0]
        if metadata.accepts_gravity and len(gravity) == metadata.dim:
            self.gravity = gravity * metadata.dt**2
        # The types whose motion follows the data. Other prescribed ones stay where they start.
        self.kinematic_types = {*metadata.kinematic_types, *trajectory.declared.prescribed_types}
        self.parameters = {
            name: np.atleast_2d(trajectory.parameters[name]) for name in metadata.parameters
        }  # each [frames or 1, channels]
        self.mesh_key = None if trajectory.cells is None else compute_mesh_key(trajectory)

    @property
    def mesh(self) -> Mesh | None:
        if self.mesh_key is None:
            return None
        return get_or_build_mesh(self.mesh_key, self.trajectory.build_mesh)

    @cached_property
    def _first_motion(self) -> np.ndarray:  # [nodes]
        return find_first_motion(self.trajectory.position)

    def find_fixed_nodes(self, frame: int) -> np.ndarray:  # [nodes] bool
        """Mark the fixed nodes of the partly fixed types, as the frames up to `frame` show them."""
        data = self.trajectory
        may_be_fixed = np.isin(data.node_type[:], self.metadata.partly_fixed_types)
        if self.is_fixed is not None:
            return self.is_fixed & may_be_fixed
        may_be_fixed &= ~np.isin(data.node_type, list(self.kinematic_types))
        is_stationary = may_be_fixed & (self._first_motion > frame)
        is_stationary &= self.read_alive(frame) & self.read_alive(max(0, frame - 1))
        first_motion = int(self._first_motion[may_be_fixed].min(initial=NEVER))
        return find_fixed_nodes(
            self.metadata, self.box, _read_frame(data.position, frame), is_stationary,
            max(0, frame + 1 - first_motion),
        )  # fmt: skip

    def to_displacement(self, velocity: Tensor) -> Tensor:  # [..., dim]
        """Return the displacement into a frame with `velocity`: that of half a frame earlier."""
        displacement = velocity * self.trajectory.dt
        if self.gravity is None:
            return displacement
        return displacement - torch.from_numpy(self.gravity / 2)

    def read_initial_velocity(self) -> Tensor:  # [nodes, dim] per frame
        """Return the displacement into frame 0, from the velocity field or from rest."""
        dim = self.metadata.dim
        velocity = np.zeros((self.node_count, dim))
        values = self.trajectory.fields.get(self.metadata.initial_velocity_field)
        if values is not None and values.shape[2] >= dim:
            velocity += values[0, :, :dim]
        return self.to_displacement(torch.from_numpy(velocity))

    def read_entry_velocity(self, frame: int) -> np.ndarray:  # [nodes, dim] per frame
        """Return the first displacement of the particles that enter at `frame`."""
        trajectory = self.trajectory
        # Only a field that was seen to equal the motion is trusted here.
        values = trajectory.fields.get(self.metadata.velocity_field or "")
        if values is None:
            position = read_frames_clamped(trajectory.position, range(frame, frame + 2))
            return self.box.compute_displacements(position)[0]
        return _read_frame(values, frame)[:, : trajectory.dim].astype(np.float64) * trajectory.dt

    def read_alive(self, frame: int) -> np.ndarray:  # [nodes] bool
        alive = self.trajectory.alive
        return np.ones(self.node_count, bool) if alive is None else _read_frame(alive, frame)


@dataclass(frozen=True, eq=False)
class Frame:
    """The data's values at one frame of each scenario."""

    position: Tensor  # [nodes, dim]
    fields: dict[str, Tensor]  # each [nodes, channels]


class ScenarioBatch:
    """Scenarios as one batch of graphs. Each method takes one frame index per scenario.

    Tensors are on the CPU unless stated. Past the data's end, its last values hold.
    """

    def __init__(self, scenarios: Sequence[Scenario]) -> None:
        self.scenarios, self.metadata = scenarios, scenarios[0].metadata
        self.trajectories = [scenario.trajectory for scenario in scenarios]
        node_counts = [scenario.node_count for scenario in scenarios]
        self.domain = Domain.from_boxes([scenario.box for scenario in scenarios], node_counts)
        self.node_slices = [slice(*ends) for ends in pairwise(accumulate(node_counts, initial=0))]
        self.node_type = np.concatenate([data.node_type[:] for data in self.trajectories])
        self.has_events = any(data.alive is not None for data in self.trajectories)
        self.field_names = [
            name
            for name in self.metadata.get_fields("state", "input", "output")
            if all(name in data.fields for data in self.trajectories)
        ]
        self._constant_forcing: Forcing | None = None

    @cached_property
    def is_kinematic(self) -> np.ndarray:  # [nodes] bool
        mask = self._match_types(self.metadata.kinematic_types)
        for scenario, rows in zip(self.scenarios, self.node_slices, strict=True):
            if len(scenario.kinematic_types) > len(self.metadata.kinematic_types):
                mask[rows] = np.isin(self.node_type[rows], list(scenario.kinematic_types))
        return mask

    def load_frame(self, frames: Sequence[int]) -> Frame:
        position = _gather_frames([data.position for data in self.trajectories], frames)
        return Frame(position, self._load_fields(self.field_names, frames))

    def load_alive(self, frames: Sequence[int]) -> Tensor:  # [nodes] bool
        pairs = zip(self.scenarios, frames, strict=True)
        masks = [scenario.read_alive(max(0, frame)) for scenario, frame in pairs]
        return torch.from_numpy(np.concatenate(masks))

    def load_state(self, frames: Sequence[int], history: int) -> State:
        """Return the state at `frames`, with `history` velocities. It reads no later frame.

        The exception is the first displacement of a particle that enters at `frames`.
        """
        metadata, domain = self.metadata, self.domain
        windows = [
            _read_window(data.position, frame, history)
            for data, frame in zip(self.trajectories, frames, strict=True)
        ]
        window = torch.from_numpy(np.concatenate(windows, 1, dtype=np.float64))
        position, free = window[-1].clone(), self._find_free_nodes(frames)
        velocity = self._complete_velocity(
            domain.compute_offset(window[1:], window[:-1]), free, frames
        )
        has_alive = self.has_events or metadata.outlets
        # The grids are tied to the scene, so that the origin of coordinates does not matter.
        corners = np.minimum.reduceat(position.numpy(), [rows.start for rows in self.node_slices])
        has_low_side = domain.periodic | domain.walls[..., 0]
        meshes = [mesh for scenario in self.scenarios if (mesh := scenario.mesh) is not None]
        return State(
            position=position,
            velocity=velocity,
            fields=self._load_initial_fields(frames),
            parameters=self._load_parameters(frames),
            node_type=torch.from_numpy(self.node_type),
            free=free,
            free_fields={
                name: torch.from_numpy(~self._match_types(field.prescribed_types))
                for name, field in metadata.get_fields("state", "output").items()
            },
            domain=domain,
            grid_origin=torch.where(has_low_side, domain.bounds[..., 0], torch.from_numpy(corners)),
            gravity=None
            if metadata.gravity is None
            else torch.from_numpy(np.array([scenario.gravity for scenario in self.scenarios])),
            mass=self._load_mass(),
            rest_position=self._load_rest_position(),
            alive=self.load_alive(frames) if has_alive else None,
            mesh=MeshBatch(meshes) if meshes else None,
        )

    def load_forcing(self, frames: Sequence[int], device: torch.device = _CPU) -> Forcing:
        """Return, on `device`, what the data imposes at `frames`: only what was declared as given.

        What was merely never seen to change is held, so that no free body gets its true path.
        """
        if self._constant_forcing is not None:
            return self._constant_forcing
        fields = self._load_fields(self.metadata.forcing_fields, frames)
        masks = {name: torch.ones(len(self.node_type), dtype=torch.bool) for name in fields}
        forcing = Forcing(None, fields, self._load_parameters(frames), None, masks)
        if self.is_kinematic.any():
            position = _gather_frames([data.position for data in self.trajectories], frames)
            mask = torch.from_numpy(self.is_kinematic)
            forcing = replace(forcing, position=position, position_mask=mask)
        if self.has_events:
            forcing = replace(forcing, events=self._load_events(frames))
        forcing = forcing.to(device)
        if self._has_constant_forcing:
            self._constant_forcing = forcing
        return forcing

    @cached_property
    def _has_constant_forcing(self) -> bool:
        series = [values for s in self.scenarios for values in s.parameters.values()]
        for data in self.trajectories:
            series += [data.fields[name] for name in self.metadata.forcing_fields]
        is_constant = all(len(values) == 1 for values in series)
        return is_constant and not (self.has_events or self.is_kinematic.any())

    def _match_types(self, node_types: list[int]) -> np.ndarray:  # [nodes] bool
        mask = np.zeros(len(self.node_type), bool)
        for node_type in node_types:  # for a few types, several times faster than np.isin
            mask |= self.node_type == node_type
        return mask

    def _find_free_nodes(self, frames: Sequence[int]) -> Tensor:  # [nodes] bool
        free = ~(self._match_types(self.metadata.prescribed_types) | self.is_kinematic)
        if self.metadata.partly_fixed_types:
            pairs = zip(self.scenarios, frames, strict=True)
            free &= ~np.concatenate([scenario.find_fixed_nodes(frame) for scenario, frame in pairs])
        return torch.from_numpy(free)

    def _complete_velocity(self, velocity: Tensor, free: Tensor, frames: Sequence[int]) -> Tensor:
        """Fill in `velocity`, [history, nodes, dim], where the data has no earlier frames."""
        history = len(velocity)
        for scenario, rows, frame in zip(self.scenarios, self.node_slices, frames, strict=True):
            known_count = min(frame, scenario.frame_count - 1)
            if known_count == 0 and self.metadata.predicts_motion:
                velocity[:, rows] = scenario.read_initial_velocity() * free[rows, None]
            elif 0 < known_count < history:
                velocity[:-known_count, rows] = velocity[-known_count, rows]
        if self.has_events:
            # Before it entered, a particle is assumed to have moved as it first did.
            alive, later = self.load_alive(frames), self._load_entry_velocity(frames)
            for lag in range(1, history + 1):
                is_new = alive & ~self.load_alive([frame - lag for frame in frames])
                velocity[-lag] = later = torch.where(is_new[:, None], later, velocity[-lag])
        overrides = [
            scenario.to_displacement(scenario.velocity.cpu().double()).expand(
                scenario.node_count, -1
            )
            for scenario in self.scenarios
            if scenario.velocity is not None
        ]
        return torch.where(free[:, None], torch.cat(overrides), velocity) if overrides else velocity

    def _load_initial_fields(self, frames: Sequence[int]) -> dict[str, Tensor]:
        """Load the fields at `frames`. An output starts from its training values instead."""
        fields = {}
        for name, field in self.metadata.get_fields("state", "input", "output").items():
            if field.prescribed_values is not None:
                values = np.tile(field.values.mean, (len(self.node_type), 1))
                for node_type, type_values in field.prescribed_values.items():
                    values[self.node_type == node_type] = type_values
                fields[name] = torch.from_numpy(values)
            elif name in self.field_names:
                fields |= self._load_fields([name], frames)
        return fields

    def _load_fields(self, names: Sequence[str], frames: Sequence[int]) -> dict[str, Tensor]:
        return {
            name: _gather_frames([data.fields[name] for data in self.trajectories], frames)
            for name in names
        }

    def _load_parameters(self, frames: Sequence[int]) -> dict[str, Tensor]:
        return {
            name: _gather_frames([s.parameters[name] for s in self.scenarios], frames).view(
                len(frames), -1
            )
            for name in self.metadata.parameters
        }

    def _load_mass(self) -> Tensor | None:
        if all(data.mass is None for data in self.trajectories):
            return None
        masses = [np.ones(d.nodes) if d.mass is None else d.mass[:] for d in self.trajectories]
        return torch.from_numpy(np.concatenate(masses, dtype=np.float64))

    def _load_rest_position(self) -> Tensor | None:
        if not self.metadata.rest_positions:
            return None
        positions = [data.rest[:] for data in self.trajectories]
        return torch.from_numpy(np.concatenate(positions, dtype=np.float64))

    def _load_entry_velocity(self, frames: Sequence[int]) -> Tensor:
        pairs = zip(self.scenarios, frames, strict=True)
        return torch.from_numpy(np.concatenate([s.read_entry_velocity(f) for s, f in pairs]))

    def _load_events(self, frames: Sequence[int]) -> ParticleEvents:
        alive, was_alive = self.load_alive(frames), self.load_alive([f - 1 for f in frames])
        frame, removed = self.load_frame(frames), was_alive & ~alive
        for outlet in self.metadata.outlets:
            removed &= outlet.compute_depth(frame.position) < -outlet.cutoff
        velocity = self._load_entry_velocity(frames)
        fields = {name: frame.fields[name] for name in self.metadata.get_fields("state", "input")}
        return ParticleEvents(alive & ~was_alive, removed, frame.position, velocity, fields)


def _check_velocity(velocity: Tensor, node_count: int, dim: int) -> None:
    if velocity.shape not in ((dim,), (node_count, dim)):
        raise InputError(
            f"velocity has shape {tuple(velocity.shape)}, but must be ({dim},) or "
            f"({node_count}, {dim})."
        )
    if not velocity.isfinite().all():
        raise InputError("velocity holds NaN or infinity, but must be finite.")


def _read_frame(series: np.ndarray, frame: int) -> np.ndarray:
    return series[min(frame, len(series) - 1)]


def _gather_frames(series: Sequence[np.ndarray], frames: Sequence[int]) -> Tensor:
    """Concatenate one frame of each series, as a float64 copy."""
    rows = [_read_frame(values, frame) for values, frame in zip(series, frames, strict=True)]
    return torch.from_numpy(np.concatenate(rows, dtype=np.float64))


def _read_window(position: np.ndarray, frame: int, history: int) -> np.ndarray:
    """Return `history + 1` frames that end at `frame`, with frame 0 for those before it."""
    frame = min(frame, len(position) - 1)
    window = position[max(0, frame - history) : frame + 1]
    return window if frame >= history else window[np.arange(frame - history, frame + 1).clip(0)]
