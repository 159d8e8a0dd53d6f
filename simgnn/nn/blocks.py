"""Message-passing blocks. Each maps node and edge latents to new ones."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from simgnn.kernels.edges import Edges
from simgnn.kernels.gated_block import apply_gated_block
from simgnn.kernels.mlp import apply_mlp, update_edges, update_nodes
from simgnn.nn.aggregation import Aggregation
from simgnn.nn.layers import MLP, ParameterFactory
from simgnn.nn.stored_keys import StoredKeyModule


class GatedBlock(StoredKeyModule):
    """The default block. It does not update the edge latents. See `kernels.gated_block`."""

    stored_keys: ClassVar[dict[str, str]] = {
        "node_projection": "project",
        "edge_projection": "geometry",
        "update_hidden": "expand",
        "update_output": "contract",
    }

    def __init__(self, factory: ParameterFactory, width: int, edge_width: int) -> None:
        super().__init__()
        self.kernel_flags = factory.fused, factory.triton
        self.node_projection = factory.create_layer(width, 2 * width, 0.7)
        self.edge_projection = factory.create_matrix(edge_width, 2 * width)
        self.update_hidden = factory.create_layer(2 * width, width)
        self.update_output = factory.create_layer(width, width, 0.5)
        self.aggregate = Aggregation.create_optional(factory, width)
        with torch.no_grad():
            self.edge_projection[:, width:] *= 0.5  # a node sums about ten gated messages

    def forward(
        self, nodes: Tensor, edge_latents: list[Tensor], edges: list[Edges]
    ) -> tuple[Tensor, list[Tensor]]:
        """Update `nodes`, [nodes, width], from one set of `edge_latents`, [edges, edge width]."""
        layers = self.node_projection, self.edge_projection, self.update_hidden, self.update_output
        nodes = apply_gated_block(
            nodes, edge_latents[0], edges[0], *layers, *self.kernel_flags, self.aggregate
        )
        return nodes, edge_latents


class _EdgeUpdate(StoredKeyModule):
    """One edge set's MLP.

    Its first layer is split by input, so that each node is projected once instead of once per
    edge. The result is mathematically the same.
    """

    stored_keys: ClassVar[dict[str, str]] = {"endpoint_projection": "ends"}

    def __init__(self, factory: ParameterFactory, width: int, layer_count: int) -> None:
        super().__init__()
        # The receiver's columns, then the sender's.
        self.endpoint_projection = factory.create_matrix(width, 2 * width, 3**-0.5)
        self.edge = MLP(factory, [width] * (layer_count + 1), norm=True)
        self.aggregate = Aggregation.create_optional(factory, width)
        with torch.no_grad():
            self.edge.layers[0].mul_(3**-0.5)  # the unsplit layer has three times the fan-in

    def compute_messages(
        self, nodes: Tensor, edge_latent: Tensor, edges: Edges
    ) -> tuple[Tensor, Tensor]:
        """Return the new edge latent, [edges, width], and aggregated messages, [nodes, width]."""
        if not len(edges):
            return edge_latent, torch.zeros_like(nodes)
        fused, overwrite = self.edge.fused, not torch.is_grad_enabled()
        projected = apply_mlp(
            nodes, [nn.functional.pad(self.endpoint_projection, (0, 0, 0, 1))], fused=fused
        )
        assert self.edge.norm is not None
        layers = list(self.edge.layers)
        return update_edges(
            edge_latent, projected, edges, layers, self.edge.norm, fused, overwrite, self.aggregate
        )


class InteractionBlock(_EdgeUpdate):
    """The block of GNS and MeshGraphNets: an MLP and a sum for each edge set, then a node MLP."""

    stored_keys = _EdgeUpdate.stored_keys | {"extra_edge_sets": "others"}

    def __init__(
        self,
        factory: ParameterFactory,
        width: int,
        edge_set_count: int = 1,
        double_edge_latents: bool = False,
        layer_count: int = 3,
    ) -> None:
        """With `double_edge_latents`, an edge adds its own latent instead of its message."""
        super().__init__(factory, width, layer_count)
        self.double_edge_latents = double_edge_latents
        self.node = MLP(factory, [(1 + edge_set_count) * width, *[width] * layer_count], norm=True)
        self.extra_edge_sets = nn.ModuleList(
            _EdgeUpdate(factory, width, layer_count) for _ in range(edge_set_count - 1)
        )

    def forward(
        self, nodes: Tensor, edge_latents: list[Tensor], edges: list[Edges]
    ) -> tuple[Tensor, list[Tensor]]:
        """Update `nodes`, [nodes, width], and each edge set's latents, [edges, width].

        Under `no_grad`, the tensors in `edge_latents` are overwritten.
        """
        doubled_latents = (
            [2 * latent for latent in edge_latents] if self.double_edge_latents else None
        )
        edge_updates = [
            self,
            *(module for module in self.extra_edge_sets if isinstance(module, _EdgeUpdate)),
        ]
        results = [
            edge_update.compute_messages(nodes, latent, set_edges)
            for edge_update, latent, set_edges in zip(
                edge_updates, edge_latents, edges, strict=True
            )
        ]
        new_latents, aggregates = zip(*results, strict=True)
        aggregated = torch.cat(aggregates, 1) if self.extra_edge_sets else aggregates[0]
        assert self.node.norm is not None
        nodes = update_nodes(
            nodes, aggregated, list(self.node.layers), self.node.norm, self.node.fused
        )
        return nodes, doubled_latents or list(new_latents)
