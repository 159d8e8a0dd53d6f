"""A network's input: dimensionless features on nodes and edges, without positions."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from simgnn.kernels.edges import Edges
from simgnn.kernels.grid import Level


@dataclass(frozen=True)
class GraphSpec:
    """The input and output widths that a network is built for."""

    dim: int
    node_inputs: int
    node_type_count: int
    edge_inputs: dict[str, int]  # by edge set
    outputs: tuple[int, ...]  # each output's channel count
    edge_outputs: tuple[int, ...] = ()
    normalize_inputs: bool = False  # the network standardizes its inputs, node types included
    node_vectors: int = 0  # for an equivariant network: the count of trailing vector inputs
    edge_vectors: int = 0


@dataclass(frozen=True, eq=False)
class EdgeSet:
    edges: Edges
    features: Tensor  # [edges, edge inputs]


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: Tensor  # [nodes, node inputs]
    node_type_one_hot: Tensor  # [nodes, node types]
    edge_sets: dict[str, EdgeSet]
    levels: Sequence[Level] = ()  # finest first
    node_counts: Sequence[int] = ()  # in a batch: each graph's node count

    @property
    def edge_count(self) -> int:
        return sum(len(edge_set.edges) for edge_set in self.edge_sets.values())
