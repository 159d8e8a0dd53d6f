"""Metadata inferred from the training data. A rollout needs only this and the weights."""

import base64
import zlib
from typing import Any

import numpy as np
from pydantic import Field

from simgnn.config import Role
from simgnn.data.periodicity import get_wrapped_axes
from simgnn.data.statistics import Moments
from simgnn.data.trajectory import Trajectory
from simgnn.errors import InputError
from simgnn.geometry.box import Box
from simgnn.schema import FrozenModel

CONSTANT_REASON = "a constant"  # a value of `FieldMetadata.reason`
GRAVITY = "gravity"  # the parameter that sets an equivariant model's gravity, in the user's units


class FieldMetadata(FrozenModel):
    """The role and statistics of a node field."""

    role: Role
    reason: str
    """Why `role` was assigned."""
    values: Moments
    """Moments over all nodes and frames."""
    change: Moments
    """Moments of the frame-to-frame difference, on the nodes where the field is predicted."""
    prescribed_types: list[int]
    """Node types on which the field is constant in time, and therefore held."""
    prescribed_values: dict[int, list[float]] | None = None
    """An output's value on each of `prescribed_types`. If None, it is read from the data."""
    constant_channels: list[int] = []  # noqa: RUF012 (pydantic copies defaults)
    """Channels that are not predicted: a state's that never change, and an output's constants."""

    @property
    def channels(self) -> int:
        return len(self.values.mean)

    @property
    def rounding_error(self) -> np.ndarray:  # [channels]
        """A bound on the rounding errors in a constant channel."""
        values = self.values
        return 1e-6 * np.abs(values.mean) + 1e-9 * np.subtract(values.high, values.low).max()


class DomainMetadata(FrozenModel):
    """The box of the training data. Each list but `periodic` is [dim, 2]: lower, upper side."""

    bounds: list[list[float | None]]
    periodic: list[bool]
    walls: list[list[bool]]
    inset: list[list[float]]
    """Offset from the source's bounds to its walls, where the walls were inferred."""
    overshoot: list[list[float]]
    """Maximum penetration of each wall by particles of the training data."""
    period_tolerance: float = 0.0
    """Uncertainty of the periodic axes' bounds, where they were inferred."""

    def get_box(self, trajectory: Trajectory) -> Box:
        """Return the box of `trajectory`, with unspecified entries from the training data."""
        periodic, wrapped_axes = np.array(self.periodic), get_wrapped_axes(trajectory)
        # An inferred box lacks the periodic axes that no particle has crossed.
        source_periodic = trajectory.box.periodic | (periodic & bool(wrapped_axes))
        if trajectory.periodic is not None and (source_periodic != periodic).any():
            raise InputError(
                f"The data has periodic axes {trajectory.periodic.tolist()}, but the training data "
                f"has {self.periodic}. If they should be equal, set data.periodic and data.bounds."
            )
        default_bounds = np.array(self.bounds, dtype=np.float64)  # None becomes NaN
        default_bounds = np.where(np.isnan(default_bounds), [-np.inf, np.inf], default_bounds)
        bounds = trajectory.box.bounds + (self.inset if trajectory.walls is None else 0.0)
        for axis, (*_, tolerance) in wrapped_axes.items():
            error = np.abs(bounds[axis] - default_bounds[axis]).max()
            if tolerance and error <= tolerance + self.period_tolerance:
                bounds[axis] = default_bounds[axis]
        walls = np.array(self.walls) if trajectory.walls is None else trajectory.walls
        bounds = np.where(np.isfinite(bounds), bounds, default_bounds)
        return Box(bounds, periodic, walls & ~periodic[:, None])

    def get_limits(self, box: Box, margin: float = 0.0) -> np.ndarray:  # [dim, 2]
        """Return the position limits: each wall of `box` moved out by `overshoot` + `margin`."""
        offset = (np.array(self.overshoot) + margin) * [-1, 1]
        return np.where(box.walls, box.bounds + offset, [-np.inf, np.inf])


class SphMomentStatistics(FrozenModel):
    """Normalization of the kernel sums of `geometry.sph_moments`."""

    cutoff: float = Field(alias="reach")
    count: list[float]
    """Mean sum of the kernel weights, for each power."""
    density_variation: float = Field(alias="unevenness")
    """Coefficient of variation of the widest kernel's weight sum."""
    whitening: list[list[list[float]]]
    """[4, powers, powers], for weight sums, radial velocities, offsets and relative velocities."""


class MeshMetadata(FrozenModel):
    rest_dim: int
    deforms: bool
    """Whether any node moves, freely or as prescribed."""
    contact: bool
    """Whether there are contact edges."""
    shapes: list[str]
    """Names of the cell types."""
    unused_nodes: int
    """Number of nodes that belong to no cell, over the sampled meshes."""
    collapsed_cells: int
    """Number of cells that repeat a node, over the sampled meshes."""
    strain: tuple[float, float] | None = None
    """Minimum and maximum edge strain, if the mesh is a nearly inextensible sheet."""
    advection_field: str | None = None
    """The state or input field that advects the state fields, if the mesh is static."""


class FixedNodeMetadata(FrozenModel):
    """What distinguishes the fixed nodes of `partly_fixed_types` from free ones at rest."""

    encoded_positions: str
    """Positions at which every training trajectory has a fixed node."""
    is_invariant: bool
    """Whether no training trajectory has another fixed node."""
    max_neighbor_count: int
    """The most fixed nodes around a fixed node, which measures the walls' thickness."""
    max_delay: int
    """The most frames by which a free node started to move after the first one."""

    @staticmethod
    def encode_positions(positions: np.ndarray) -> str:  # [points, dim]
        return base64.b64encode(zlib.compress(positions.astype("<f8").tobytes())).decode()

    def decode_positions(self, dim: int) -> np.ndarray:  # [points, dim]
        data = zlib.decompress(base64.b64decode(self.encoded_positions))
        return np.frombuffer(data, "<f8").reshape(-1, dim)


class Outlet(FrozenModel):
    """An axis-aligned plane beyond which particles are removed."""

    axis: int
    sign: int
    """Sign of the outward normal along `axis`."""
    offset: float = Field(alias="place")
    cutoff: float = Field(alias="reach")
    """A particle removed within this distance of the plane left through this outlet."""

    def compute_depth(self, position: Any) -> Any:  # an array or tensor, [nodes, dim] -> [nodes]
        return self.sign * (position[:, self.axis] - self.offset)


class DatasetMetadata(FrozenModel):
    """Velocities and accelerations are per frame: position differences, not divided by `dt`."""

    dim: int
    dt: float
    max_frame_count: int = Field(alias="frames")
    """Frame count of the longest trajectory."""
    radius: float
    spacing: float
    mean_neighbor_count: float = Field(alias="neighbours")
    """Mean number of neighbors within `radius`."""
    isolated_fraction: float = Field(alias="isolated")
    """Fraction of free particles with no neighbor."""
    domain: DomainMetadata = Field(alias="sides")
    node_types: list[int]
    prescribed_types: list[int]
    kinematic_types: list[int] = Field(alias="scripted_types")
    """The declared `prescribed_types`, which may move. The others were inferred as stationary."""
    partly_fixed_types: list[int]
    """Types that have both fixed and free nodes."""
    velocity: Moments
    acceleration: Moments
    gravity: list[float] | None
    """Acceleration of the bodies without contact, if it is the same for all of them."""
    mirror_axes: list[int]
    swap_axes: list[int]
    fields: dict[str, FieldMetadata]
    velocity_field: str | None
    """The field that duplicates the velocity. It initializes a rollout from a single frame."""
    parameters: dict[str, Moments]
    forcing_fields: list[str] = Field(alias="scripted_fields")
    """The declared input fields, which may vary in time. The others were inferred as constant."""
    rest_positions: bool
    sph_moments: SphMomentStatistics | None = Field(default=None, alias="surroundings")
    clearance: float | None = None
    """Minimum distance from free particles to obstacles, in spacings, if obstacles are solid."""
    mesh: MeshMetadata | None = None
    type_names: dict[int, str] = {}  # noqa: RUF012 (pydantic copies defaults)
    uses_absolute_position: bool = Field(default=False, alias="placed")
    """Whether absolute position is a model input, for a position-dependent external force."""
    has_particle_events: bool = Field(default=False, alias="turnover")
    """Whether particles are inserted or removed."""
    outlets: list[Outlet] = []  # noqa: RUF012 (pydantic copies defaults)
    totals: dict[str, Moments] = {}  # noqa: RUF012
    """Moments of the global outputs."""
    pairs: dict[str, Moments] = {}  # noqa: RUF012
    """Moments of the edge outputs, over the pairs that the data lists."""
    mean_node_count: float = Field(default=1.0, alias="nodes")
    """Mean node count of a trajectory."""
    neighbor_count_range: tuple[float, float] | None = Field(default=None, alias="crowding")
    """Minimum and maximum of the mean neighbor count over the sampled particle frames."""
    equivariant: bool = Field(default=False, alias="turns")
    """Whether the model is equivariant, so that a scene may override gravity."""
    diameter: int | None = None
    """The most edges on a shortest path, if every sampled graph is small and connected."""
    fixed_nodes: FixedNodeMetadata | None = None
    element_size_range: tuple[float, float] | None = None
    """Range over the trajectories of the median edge length, or of the particle spacing."""

    @property
    def accepts_gravity(self) -> bool:
        """Whether a case's `gravity` parameter replaces the inferred gravity."""
        return self.equivariant and self.gravity is not None

    @property
    def predicts_motion(self) -> bool:
        """Whether any motion is predicted."""
        return not set(self.node_types) <= set(self.prescribed_types)

    @property
    def initial_velocity_field(self) -> str:
        """The field that gives the velocity of initial and inserted particles, if present."""
        return self.velocity_field or "velocity"

    def get_fields(self, *roles: Role) -> dict[str, FieldMetadata]:
        return {name: field for name, field in self.fields.items() if field.role in roles}

    def get_covered_range(self, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
        """Return the training range. A vector's includes its images under the symmetries."""
        low, high = np.array(moments.low), np.array(moments.high)
        if len(low) != self.dim:
            return low, high
        magnitude = np.maximum(-low, high)
        if self.equivariant:
            norm = np.full_like(magnitude, np.linalg.norm(magnitude))
            return -norm, norm
        if axes := self.swap_axes:
            low[axes], high[axes] = low[axes].min(), high[axes].max()
            magnitude[axes] = magnitude[axes].max()
        is_mirrored = np.isin(range(self.dim), self.mirror_axes)
        return np.where(is_mirrored, -magnitude, low), np.where(is_mirrored, magnitude, high)
