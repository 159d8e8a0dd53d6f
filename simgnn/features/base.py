"""`Feature`, one named block of input columns, and the context that it is computed from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from simgnn.features.config import FeatureConfig
from simgnn.features.state import State
from simgnn.kernels.edges import Edges
from simgnn.kernels.mesh_batch import MeshBatch

NODES = "nodes"
EDGE_SETS = ("radius", "mesh", "contact")
# How a feature transforms under rotation. The equivariant processor omits the axis-dependent ones.
Transformation = Literal["axis-dependent", "scalar", "vector"]


@dataclass(frozen=True)
class Feature:
    """A node feature is `compute(context)`, and an edge feature `compute(context, edge_set)`.

    Either returns [rows, width], free of units. A width of 0 means that it does not apply.
    """

    name: str  # stored with each run that uses it
    get_width: Callable[[FeatureConfig], int]
    compute: Callable[..., Tensor]
    targets: tuple[str, ...] = (NODES,)  # NODES, or some of EDGE_SETS
    transformation: Transformation = "axis-dependent"


def define_feature(
    name: str,
    get_width: Callable[[FeatureConfig], int],
    targets: tuple[str, ...] = (NODES,),
    transformation: Transformation = "axis-dependent",
) -> Callable[[Callable[..., Tensor]], Feature]:
    """Make a Feature of the decorated function."""
    return lambda compute: Feature(name, get_width, compute, targets, transformation)


@dataclass(frozen=True, eq=False)
class EdgeGeometry:
    """One edge set, with the positions and the length that its offsets are measured by."""

    edges: Edges
    position: Tensor  # [nodes, dim]
    length_scale: float


@dataclass(eq=False)
class FeatureContext:
    """One step's inputs for all features, and the intermediate results that several share."""

    config: FeatureConfig
    state: State
    position: Tensor  # [nodes, dim] `state.position`, advanced by `graph.ahead` of a frame
    edge_sets: dict[str, EdgeGeometry]
    in_graph: Tensor | None  # [nodes] bool; None if no node is pruned
    dtype: torch.dtype  # of the network
    _results: dict[Any, Any] = field(default_factory=dict)

    @property
    def mesh(self) -> MeshBatch:
        assert self.state.mesh is not None
        return self.state.mesh

    @cached_property
    def normalized_fields(self) -> list[Tensor]:  # each [nodes, channels]
        normalizers, fields = self.config.fields, self.state.fields
        return [normalizers[name].normalize(fields[name]) for name in self.config.input_fields]

    @cached_property
    def normalized_parameters(self) -> list[Tensor]:  # each [nodes, channels]
        return [
            self.expand_to_nodes(normalizer.normalize(self.state.parameters[name]))
            for name, normalizer in self.config.parameters.items()
        ]

    @cached_property
    def scaled_velocity(self) -> Tensor:  # [history, nodes, dim] in deviations of the acceleration
        return self.state.velocity[: self.config.history] / self.config.acceleration.std

    @property
    def edge_velocities(self) -> list[Tensor]:  # each [nodes, dim]
        count = self.config.edge_history
        return list(self.scaled_velocity[-count:].unbind()) if count else []

    @cached_property
    def differenced_values(self) -> Tensor:  # [nodes, difference width]
        """The node values whose differences are inputs on edges."""
        if not self.config.difference_width:
            return self.position[:, :0]
        columns = [*self.edge_velocities, *self.normalized_fields]
        if self.state.rest_position is not None:
            columns.append(self.state.rest_position / self.config.metadata.radius)
        return concatenate_columns(columns)

    def expand_to_nodes(self, values: Tensor) -> Tensor:  # [graphs, channels] -> [nodes, channels]
        return self.state.domain.expand_to_nodes(values).expand(self.position.shape[0], -1)

    def compute_once[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(self, *arguments)`, which is evaluated once in a step."""
        key = (function, *arguments)
        if key not in self._results:
            self._results[key] = function(self, *arguments)
        return self._results[key]


def concatenate_columns(columns: Sequence[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat(list(columns), 1)
