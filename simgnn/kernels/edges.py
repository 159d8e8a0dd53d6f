"""Directed edges as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from simgnn.geometry.edges import EdgeArrays


@dataclass(frozen=True, eq=False)
class Edges:
    """Edges sorted by receiver. An edge's vector is the sender's value minus the receiver's."""

    senders: Tensor  # [edges] int32
    receivers: Tensor  # [edges] int32, ascending
    row_offsets: Tensor  # [nodes + 1] int64: the first edge that each node receives

    @classmethod
    def from_arrays(cls, arrays: EdgeArrays) -> Edges:
        """Wrap the output of a CPU kernel, without copying it."""
        columns = arrays.senders, arrays.receivers, arrays.row_offsets
        edges = cls(*map(torch.from_numpy, columns))
        vars(edges)["arrays"] = arrays
        return edges

    @classmethod
    def from_pairs(cls, senders: Tensor, receivers: Tensor, node_count: int) -> Edges:
        receivers, order = receivers.int().sort(stable=True)
        node_indices = torch.arange(node_count + 1, dtype=torch.int32, device=senders.device)
        return cls(senders.int()[order], receivers, torch.searchsorted(receivers, node_indices))

    @cached_property
    def arrays(self) -> EdgeArrays:
        """NumPy views for the CPU kernels."""
        return EdgeArrays(self.senders.numpy(), self.receivers.numpy(), self.row_offsets.numpy())

    @property
    def node_count(self) -> int:
        return self.row_offsets.shape[0] - 1

    def __len__(self) -> int:
        return self.senders.shape[0]

    def to(self, device: torch.device) -> Edges:
        if self.senders.device == device:
            return self
        return Edges(*(ids.to(device) for ids in (self.senders, self.receivers, self.row_offsets)))

    def select_edges(self, mask: Tensor) -> Edges:  # [edges] bool
        return Edges.from_pairs(self.senders[mask], self.receivers[mask], self.node_count)

    def select_nodes(self, mask: Tensor) -> Edges:  # [nodes] bool
        """Renumber the edges without the nodes outside `mask`, which must have no edges."""
        new_index = mask.cumsum(0, dtype=torch.int32) - 1
        return Edges(
            new_index.index_select(0, self.senders),
            new_index.index_select(0, self.receivers),
            torch.cat([self.row_offsets[:-1][mask], self.row_offsets[-1:]]),
        )


def merge_edge_sets(edge_sets: Sequence[Edges]) -> tuple[Edges, Tensor]:
    """Merge sets of edges on the same nodes, without sorting.

    Also returns each merged edge's index, [edges], in the concatenation of the sets.
    """
    degrees = torch.stack([edges.row_offsets.diff() for edges in edge_sets], 1)  # [nodes, sets]
    run_starts = degrees.flatten().cumsum(0).view_as(degrees) - degrees
    destinations = [
        torch.arange(len(edges), device=degrees.device)
        + (run_starts[:, index] - edges.row_offsets[:-1]).index_select(0, edges.receivers)
        for index, edges in enumerate(edge_sets)
    ]
    destination = torch.cat(destinations)
    source = torch.arange(len(destination), device=destination.device)
    order = torch.empty_like(source).scatter_(0, destination, source)
    merged = Edges(
        torch.cat([edges.senders for edges in edge_sets]).index_select(0, order),
        torch.cat([edges.receivers for edges in edge_sets]).index_select(0, order),
        torch.stack([edges.row_offsets for edges in edge_sets]).sum(0),
    )
    return merged, order
