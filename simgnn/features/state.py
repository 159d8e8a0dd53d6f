"""The state of a batch of graphs, and a model's prediction for it.

Values are float64 tensors in the user's units. The nodes of all graphs are concatenated.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from simgnn.kernels.domain import Domain
from simgnn.kernels.mesh_batch import MeshBatch

_NODE_ATTRIBUTES = (
    "position", "fields", "node_type", "free", "free_fields", "mass", "rest_position", "alive",
    "core",
)  # fmt: skip
_GRAPH_ATTRIBUTES = ("parameters", "grid_origin", "gravity")


def map_tensors(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to `value`, or to each value of a dictionary. None stays None."""
    if isinstance(value, dict):
        return {name: function(tensor) for name, tensor in value.items()}
    return None if value is None else function(value)


def move_to_device[Record](record: Record, device: torch.device) -> Record:
    """Copy a dataclass whose attributes all have a `to` method, or are dictionaries of such."""
    attributes = vars(record).items()
    moved = {name: map_tensors(value, lambda item: item.to(device)) for name, value in attributes}
    return type(record)(**moved)


@dataclass(frozen=True, eq=False)
class AuxiliaryOutputs:
    """Predictions that are not fed back into the next step."""

    totals: dict[str, Tensor] = field(default_factory=dict)  # each [graphs, channels]
    pairs: dict[str, Tensor] = field(default_factory=dict)  # each [edges, channels]
    endpoints: Tensor | None = None  # [edges, 2] receiver and sender, if there are `pairs`

    to = move_to_device


@dataclass(frozen=True, eq=False)
class Prediction:
    """A model's output for the next frame. Its values on prescribed nodes are meaningless."""

    acceleration: Tensor  # [nodes, dim] per frame squared
    fields: dict[str, Tensor]  # each [nodes, channels]: the next values
    auxiliary_outputs: AuxiliaryOutputs | None = None


@dataclass(frozen=True, eq=False)
class State:
    """One frame of a simulation, with what the next step needs."""

    position: Tensor  # [nodes, dim]
    velocity: Tensor  # [history, nodes, dim] displacement per frame, oldest first
    fields: dict[str, Tensor]  # each [nodes, channels]
    parameters: dict[str, Tensor]  # each [graphs, channels]
    node_type: Tensor  # [nodes]
    free: Tensor  # [nodes] bool: the nodes whose motion is predicted
    free_fields: dict[str, Tensor]  # each [nodes] bool: the nodes on which a field is predicted
    domain: Domain
    grid_origin: Tensor  # [graphs, dim] a corner of the long-range grids, fixed in a rollout
    gravity: Tensor | None = None  # [graphs, dim] per frame squared, if free bodies follow it
    mass: Tensor | None = None  # [nodes]
    rest_position: Tensor | None = None  # [nodes, dim]
    alive: Tensor | None = None  # [nodes] bool; inactive nodes do not interact or move
    core: Tensor | None = None  # [nodes] bool, in a training patch: the nodes outside its halo
    mesh: MeshBatch | None = None
    auxiliary_outputs: AuxiliaryOutputs | None = None  # of the step that produced this state

    def to(self, device: torch.device) -> State:
        return self if self.position.device == device else move_to_device(self, device)

    @property
    def moving(self) -> Tensor:  # [nodes] bool
        """The nodes that are both free and active."""
        return self.free if self.alive is None else self.free & self.alive

    def select_nodes(self, node_indices: Tensor, mesh: MeshBatch | None) -> State:
        """Keep `node_indices`, which must leave the graphs in order. `mesh` must match them."""
        return replace(
            self,
            **self._select_rows(_NODE_ATTRIBUTES, node_indices),
            velocity=self.velocity.index_select(1, node_indices),
            domain=self.domain.select_nodes(node_indices),
            mesh=mesh,
            auxiliary_outputs=None,
        )

    def select_graphs(self, graph_indices: list[int]) -> State:
        """Keep `graph_indices`, which must be ascending."""
        domain, mesh = self.domain, self.mesh
        graphs = torch.tensor(graph_indices).to(self.position.device)
        node_indices = torch.isin(domain.graph_index, graphs).nonzero()[:, 0]
        if mesh is not None:
            mesh = MeshBatch([mesh.meshes[index] for index in graph_indices], mesh.device)
        domain = replace(
            domain,
            graph_index=torch.searchsorted(graphs, domain.graph_index[node_indices]),
            bounds=domain.bounds[graphs],
            walls=domain.walls[graphs],
        )
        state = self.select_nodes(node_indices, mesh)
        return replace(state, **self._select_rows(_GRAPH_ATTRIBUTES, graphs), domain=domain)

    def _select_rows(self, names: tuple[str, ...], indices: Tensor) -> dict[str, Any]:
        return {
            name: map_tensors(getattr(self, name), lambda rows: rows.index_select(0, indices))
            for name in names
        }
