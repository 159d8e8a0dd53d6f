"""The frames of one simulation, in the source's units and precision."""

from __future__ import annotations  # inspect.signature must not resolve TYPE_CHECKING imports

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import PositiveFloat

from simgnn.config import DataKind
from simgnn.data.lazy_array import (
    LazyArray,
    is_constant,
    select_nodes,
    slice_frames,
    split_frame_range,
)
from simgnn.data.pairs import Pairs
from simgnn.data.validation import validate_trajectory
from simgnn.geometry.box import Box
from simgnn.geometry.cell_types import CELL_TYPES, infer_cell_types
from simgnn.notebook import render_html
from simgnn.printable import escape_unprintable
from simgnn.schema import FrozenModel

if TYPE_CHECKING:
    from simgnn.geometry.mesh import Mesh

# Type names in a TOML case that refer to a run's only free type and only prescribed type.
MATERIAL, OBSTACLE = "material", "obstacle"
NODE_ARRAYS = ("node_type", "node_id", "mass", "rest_position")
STATIC_ARRAYS = (*NODE_ARRAYS, "cells", "cell_types")  # arrays without a frame axis


class Declared(FrozenModel):
    """Physics metadata declared by a source. Omitted values are inferred from the data."""

    radius: PositiveFloat | None = None
    """The connectivity radius that the source recommends."""
    spacing: PositiveFloat | None = None
    """The distance between neighbouring particles at rest."""
    prescribed_types: tuple[int, ...] = ()
    """Kinematic node types, whose motion is prescribed, such as walls and pistons."""
    mirror_axes: tuple[int, ...] | None = None
    """Axes whose reflection leaves the physics unchanged."""
    swap_axes: tuple[int, ...] = ()
    """Axes whose permutation leaves the physics unchanged."""
    type_names: dict[int, str] = {}  # noqa: RUF012 (pydantic copies defaults)
    """The display name of each node type."""
    derived: tuple[str, ...] = ()
    """Fields that the solver recomputes at each step. By default they are ignored."""
    outside_force: bool = False
    """Whether an external force depends on particle position."""
    flat: tuple[Literal[0, 1, 2], float] | None = None
    """The source's axis that was dropped to make the data 2D, and the coordinate on it."""
    timed: bool = True
    """False for a single frame whose source specifies no time step."""
    notes: tuple[str, ...] = ()
    """Messages from the reader about what it inferred or omitted."""
    sketched: bool = False
    """Only frame 0 is data; later frames are prescribed motion. Node types are matched by name."""
    beyond: dict[str, int] = {}  # noqa: RUF012
    """In a rollout: the frame at which each quantity left the training data's range."""
    predicted: tuple[str, ...] = ()
    """In a rollout: the predicted series, as `position` or `fields/NAME`. Outputs come last."""

    def with_notes(self, *notes: str) -> Declared:
        notes = (*self.notes, *map(escape_unprintable, notes))  # they may quote any file name
        return self.model_copy(update={"notes": tuple(dict.fromkeys(notes))})


@dataclass(frozen=True, eq=False, repr=False)
class Trajectory:
    """Positions and node fields at uniform time steps. The constructor validates every array."""

    position: np.ndarray  # [frames, nodes, dim]; one frame if the nodes are static
    dt: float = 1.0  # time between frames
    node_type: np.ndarray = None  # type: ignore[assignment]  # [nodes] integers; 0 if omitted
    fields: dict[str, np.ndarray] = field(default_factory=dict)  # [frames or 1, nodes, channels]
    parameters: dict[str, np.ndarray] = field(default_factory=dict)  # [], [C] or [frames, C]
    bounds: np.ndarray | None = None  # [dim, 2] lower and upper bounds
    periodic: np.ndarray | None = None  # [dim] bool
    walls: np.ndarray | None = None  # [dim, 2] bool; None if the source does not declare walls
    mass: np.ndarray | None = None  # [nodes]; equal if omitted
    rest_position: np.ndarray | None = None  # [nodes, dim], or [nodes, 2] for a sheet in 3D
    cells: np.ndarray | None = None  # [cells, max corners] node indices, padded with -1
    declared: Declared = field(default_factory=Declared)
    first_predicted: int | None = None  # in a rollout: earlier frames are copied from the input
    reference: Trajectory | None = None  # in a rollout: the available ground truth frames
    cell_types: np.ndarray | None = None  # [cells] VTK type codes; inferred if omitted
    alive: np.ndarray | None = None  # [frames, nodes] bool active mask, for open boundaries
    node_id: np.ndarray | None = None  # [nodes] the source's identifiers
    totals: dict[str, np.ndarray] = field(default_factory=dict)  # [frames or 1, C], such as drag
    pairs: dict[str, Pairs] = field(default_factory=dict)

    def __post_init__(self) -> None:
        validate_trajectory(self)

    @property
    def frames(self) -> int:
        return max(len(series) for series in (self.position, *self.fields.values()))

    @property
    def nodes(self) -> int:
        return self.position.shape[1]

    @property
    def dim(self) -> int:
        return self.position.shape[2]

    @property
    def box(self) -> Box:
        """The domain as declared by the source, with only its declared walls."""
        unbounded = Box.open(self.dim)
        return Box(
            unbounded.bounds if self.bounds is None else self.bounds,
            unbounded.periodic if self.periodic is None else self.periodic,
            unbounded.walls if self.walls is None else self.walls,
        )

    @property
    def kind(self) -> DataKind:
        if self.cells is None:
            return "particles"
        if is_constant(self.position):
            return "still mesh"
        is_solid = max(CELL_TYPES[kind].dim for kind in np.unique(self.shapes).tolist()) == self.dim
        return "moving solid" if is_solid else "moving sheet"

    @property
    def rest(self) -> np.ndarray:  # [nodes, rest dim]
        """The rest positions, or else the first frame's."""
        return self.position[0] if self.rest_position is None else self.rest_position

    @property
    def shapes(self) -> np.ndarray:  # [cells]
        """The cell types, declared or inferred from the corners. Requires `cells`."""
        assert self.cells is not None
        return (
            infer_cell_types(self.cells, self.rest) if self.cell_types is None else self.cell_types
        )

    def build_mesh(self) -> Mesh:
        """Build the mesh in its rest configuration. Requires `cells`."""
        from simgnn.geometry.mesh import Mesh  # imported lazily because it loads numba

        assert self.cells is not None
        rest = self.rest
        box = self.box if rest.shape[1] == self.dim else Box.open(rest.shape[1])
        return Mesh(rest.astype(np.float64), self.cells, self.shapes, box)

    def window(self, start: int, stop: int | None = None) -> Trajectory:
        """Return a view of frames `start` to `stop - 1`, without rollout attributes."""
        is_deforming = self.cells is not None and len(self.position) > 1
        return replace(
            self,
            position=slice_frames(self.position, start, stop),
            rest_position=self.rest.copy() if is_deforming else self.rest_position,
            fields={
                name: slice_frames(values, start, stop) for name, values in self.fields.items()
            },
            parameters={
                name: slice_frames(values, start, stop) if values.ndim == 2 else values
                for name, values in self.parameters.items()
            },
            alive=None if self.alive is None else slice_frames(self.alive, start, stop),
            totals={
                name: slice_frames(values, start, stop) for name, values in self.totals.items()
            },
            pairs={name: pairs.window(start, stop) for name, pairs in self.pairs.items()},
            first_predicted=None,
            reference=None,
        )

    def load_frames(self) -> Trajectory:
        """Return this trajectory with all lazy arrays loaded into memory."""
        if not any(
            isinstance(series, LazyArray) for series in (self.position, *self.fields.values())
        ):
            return self
        fields = {name: values[:] for name, values in self.fields.items()}
        return replace(self, position=self.position[:], fields=fields)

    def iterate_chunks(self) -> Iterator[Trajectory]:
        """Yield in-memory windows that overlap by 2 frames, so each acceleration occurs once."""
        values_per_frame = max(series[0].size for series in (self.position, *self.fields.values()))
        for start, stop in split_frame_range(
            self.frames, values_per_frame, overlap=2, min_stride=4
        ):
            yield self.window(start, stop).load_frames()

    def select_nodes(self, node_mask: np.ndarray) -> Trajectory:  # [nodes] bool
        """Return the nodes in `node_mask` and the cells within them, without rollout attributes."""
        trajectory = self.window(0)
        static_arrays: dict[str, Any] = {name: getattr(trajectory, name) for name in NODE_ARRAYS}
        static_arrays = {
            name: values[node_mask] for name, values in static_arrays.items() if values is not None
        }
        if self.cells is not None:  # the appended entry handles the padding index -1
            cell_mask = np.append(node_mask, True)[self.cells].all(1)
            static_arrays["cells"] = np.append(np.cumsum(node_mask) - 1, -1)[self.cells[cell_mask]]
            static_arrays["cell_types"] = self.shapes[cell_mask]
        return replace(
            trajectory,
            position=select_nodes(self.position, node_mask),
            fields={name: select_nodes(values, node_mask) for name, values in self.fields.items()},
            alive=None if self.alive is None else self.alive.compress(node_mask, 1),
            pairs={name: pairs.select_nodes(node_mask) for name, pairs in self.pairs.items()},
            **static_arrays,
        )

    def with_notes(self, *notes: str) -> Trajectory:
        return replace(self, declared=self.declared.with_notes(*notes))

    def with_declared(self, **changes: Any) -> Trajectory:
        return replace(self, declared=self.declared.model_copy(update=changes))

    def _repr_html_(self) -> str:
        return render_html("trajectory", self)

    def __repr__(self) -> str:
        return (
            f"Trajectory({self.frames} frames, {self.nodes} nodes, {self.dim}D, dt={self.dt:g}, "
            f"fields={list(self.fields)}, parameters={list(self.parameters)})"
        )
