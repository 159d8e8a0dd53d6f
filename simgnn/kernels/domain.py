"""The boxes of a batch of graphs, as tensors, and the graph that each node belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from simgnn.geometry.box import BatchLayout, Box, apply_minimum_image


@dataclass(frozen=True, eq=False)
class Domain:
    """The nodes of each graph are contiguous. All graphs have the same periodic axes."""

    graph_index: Tensor  # [nodes] int64, ascending
    bounds: Tensor  # [graphs, dim, 2] float64 low and high; infinite where a side has no position
    walls: Tensor  # [graphs, dim, 2] bool
    periodic: Tensor  # [dim] bool
    # Known on the host, so that a step skips work without reading from the device.
    is_periodic: bool
    has_walls: bool

    @classmethod
    def from_boxes(cls, boxes: Sequence[Box], node_counts: Sequence[int]) -> Domain:
        walls, periodic = np.array([box.walls for box in boxes]), boxes[0].periodic
        return cls(
            torch.from_numpy(np.repeat(np.arange(len(boxes)), node_counts)),
            torch.from_numpy(np.array([box.bounds for box in boxes], np.float64)),
            torch.from_numpy(walls),
            torch.tensor(periodic),
            bool(periodic.any()),
            bool(walls.any()),
        )

    def to(self, device: torch.device) -> Domain:
        tensors = self.graph_index, self.bounds, self.walls, self.periodic
        graph_index, bounds, walls, periodic = (tensor.to(device) for tensor in tensors)
        return Domain(graph_index, bounds, walls, periodic, self.is_periodic, self.has_walls)

    @property
    def graph_count(self) -> int:
        return self.bounds.shape[0]

    @cached_property
    def node_offsets(self) -> Tensor:  # [graphs + 1] the first node of each graph
        graph_indices = torch.arange(self.graph_count + 1, device=self.graph_index.device)
        return torch.searchsorted(self.graph_index, graph_indices)

    @cached_property
    def node_counts(self) -> list[int]:
        if self.graph_count == 1:
            return [self.graph_index.shape[0]]
        return self.node_offsets.diff().cpu().tolist()

    @cached_property
    def period(self) -> Tensor:  # [graphs, dim]; 0 on an axis that is not periodic
        return torch.where(self.periodic, self.bounds[..., 1] - self.bounds[..., 0], 0.0)

    @cached_property
    def wall_planes(self) -> Tensor:  # [graphs, dim, 2]
        """The coordinate of each wall, and infinity on the other sides."""
        return self.mask_bounds(self.walls)

    @cached_property
    def layout(self) -> BatchLayout:
        """NumPy views for the CPU kernels."""
        return BatchLayout(self.graph_index.numpy(), self.node_offsets.numpy(), self.period.numpy())

    @cached_property
    def _frequency(self) -> Tensor:  # [graphs, dim]
        return torch.where(self.periodic, 1 / self.period, 0.0)

    def mask_bounds(self, mask: Tensor) -> Tensor:  # [..., dim, 1 or 2] bool -> [graphs, dim, 2]
        """Return `bounds`, with the sides outside `mask` moved to infinity."""
        unbounded = (2 * torch.arange(2, device=mask.device) - 1) * torch.inf
        return torch.where(mask, self.bounds, unbounded)

    def expand_to_nodes(self, values: Tensor, node_indices: Tensor | None = None) -> Tensor:
        """Repeat `values`, [graphs, ...], for each node, or for each of `node_indices`.

        A single graph's one row is returned as it is, to be broadcast.
        """
        if self.graph_count == 1:
            return values
        graph_index = self.graph_index if node_indices is None else self.graph_index[node_indices]
        return values.index_select(0, graph_index)

    def sum_by_graph(self, values: Tensor) -> Tensor:  # [nodes, ...] -> [graphs, ...]
        if self.graph_count == 1:
            return values.sum(0, keepdim=True)
        values = values.long() if values.dtype == torch.bool else values
        sums = values.new_zeros(self.graph_count, *values.shape[1:])
        return sums.index_add(0, self.graph_index, values)

    def mean_by_graph(self, values: Tensor, mask: Tensor) -> Tensor:  # each [nodes] -> [graphs]
        """Average `values` over the nodes in `mask`. A graph with none gets 0."""
        sums = self.sum_by_graph(torch.where(mask, values, 0).double())
        return sums / self.sum_by_graph(mask).clamp(min=1)

    def max_by_graph(self, values: Tensor) -> Tensor:  # [nodes, channels] -> [graphs, channels]
        if self.graph_count == 1:
            return values.amax(0, keepdim=True)
        maxima = values.new_zeros(self.graph_count, values.shape[1])
        index = self.graph_index[:, None].expand_as(values)
        return maxima.scatter_reduce(0, index, values, "amax", include_self=False)

    def compute_offset(
        self,
        end: Tensor,  # [..., rows, dim]
        start: Tensor,  # [..., rows, dim]
        node_indices: Tensor | None = None,  # [rows] a node of each row's graph; by default, itself
    ) -> Tensor:
        """Return `end - start`, by the minimum image on periodic axes."""
        if not self.is_periodic:
            return end - start
        period = self.expand_to_nodes(self.period, node_indices)
        frequency = self.expand_to_nodes(self._frequency, node_indices)
        return apply_minimum_image(end - start, period, frequency)

    def wrap_position(self, position: Tensor) -> Tensor:  # [nodes, dim]
        """Move `position` into its box on periodic axes."""
        if not self.is_periodic:
            return position
        low = self.expand_to_nodes(torch.where(self.periodic, self.bounds[..., 0], 0.0))
        image = ((position - low) * self.expand_to_nodes(self._frequency)).floor()
        return position - self.expand_to_nodes(self.period) * image

    def select_nodes(self, node_indices: Tensor) -> Domain:
        """Keep `node_indices`, which must leave the graphs in order, and all the boxes."""
        return replace(self, graph_index=self.graph_index[node_indices])
