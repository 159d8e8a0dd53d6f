"""Long-range modules. Pressure crosses a fluid in one frame, farther than a few hops reach."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from simgnn.kernels.grid import apply_grid_unet
from simgnn.nn.graph import Graph
from simgnn.nn.layers import MLP, ParameterFactory
from simgnn.nn.stored_keys import StoredKeyModule


class GridUNet(StoredKeyModule):
    """Adds the output of a U-Net on `graph.levels` to the node latents. See `kernels.grid`."""

    stored_keys: ClassVar[dict[str, str]] = {
        "input_projection": "enter",
        "output_projection": "leave",
    }

    def __init__(
        self, factory: ParameterFactory, width: int, channel_count: int, level_count: int, dim: int
    ) -> None:
        super().__init__()
        self.fused = factory.fused
        self.input_projection = MLP(factory, [width, channel_count])
        self.output_projection = MLP(factory, [channel_count, width], gain=0.5)
        filters = [
            factory.create_matrix(3**dim * channel_count, channel_count).data
            for _ in range(2 * level_count - 1)
        ]
        self.filters = nn.Parameter(torch.stack(filters))

    def forward(self, nodes: Tensor, graph: Graph) -> Tensor:  # [nodes, width], in and out
        grid_output = apply_grid_unet(
            self.input_projection(nodes), graph.levels, self.filters, self.fused
        )
        return nodes + self.output_projection(grid_output)


class SliceAttention(StoredKeyModule):
    """Transolver's attention (Wu et al. 2024, arXiv 2402.02366), linear in the node count.

    Nodes are softly assigned to a few slices, the slices attend to each other, and the result
    returns to the nodes with the same weights. Each graph in a batch has separate slices.
    """

    stored_keys: ClassVar[dict[str, str]] = {
        "input_projection": "enter",
        "output_projection": "leave",
        "qkv_projection": "attend",
    }

    def __init__(self, factory: ParameterFactory, width: int, slice_count: int) -> None:
        super().__init__()
        self.split_sizes = [slice_count, width]
        self.input_projection = MLP(factory, [width, width, slice_count + width])
        self.qkv_projection = MLP(factory, [width, 3 * width])
        self.output_projection = MLP(factory, [width, width], gain=0.5)

    def forward(self, nodes: Tensor, graph: Graph) -> Tensor:  # [nodes, width], in and out
        projected = self.input_projection(functional.layer_norm(nodes, nodes.shape[1:]))
        graph_outputs = []
        for graph_nodes in projected.split(list(graph.node_counts or [len(nodes)])):
            scores, values = graph_nodes.split(self.split_sizes, 1)
            assignment = (2 * scores).softmax(1)
            slices = assignment.T @ values / (assignment.sum(0)[:, None] + 1e-5)
            attended = functional.scaled_dot_product_attention(
                *self.qkv_projection(slices).chunk(3, 1)
            )
            graph_outputs.append(assignment @ (attended + slices))
        return nodes + self.output_projection(torch.cat(graph_outputs))
