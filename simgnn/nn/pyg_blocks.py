"""PyTorch Geometric's layers as blocks, each with the edge latents in a form that it accepts."""

from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from simgnn.errors import require_package
from simgnn.nn.stored_keys import StoredKeyModule

_HEAD_COUNT = 4


def _import_pyg_layers() -> ModuleType:
    """Import `torch_geometric.nn`, which calls the removed `torch.jit.script` on two classes."""
    needs_stub = not hasattr(torch.jit, "script")
    if needs_stub:
        vars(torch.jit)["script"] = lambda definition: definition
    try:
        from torch_geometric import nn as layers
    finally:
        if needs_stub:
            del vars(torch.jit)["script"]
    return layers


class PygBlock(StoredKeyModule):
    """`h += Linear(ReLU(Layer(LayerNorm(h))))`.

    GCN takes a learned weight for each edge. GraphSAGE has no edge inputs, so it aggregates each
    neighbor's latent plus a projected edge latent. GAT is GATv2 and GIN is GINE, which have them.
    """

    stored_keys: ClassVar[dict[str, str]] = {
        "output_projection": "leave",
        "edge_projection": "geometry",
    }

    def __init__(self, family: str, width: int, edge_width: int, aggregation: str | None) -> None:
        super().__init__()
        with require_package(f"model.processor={family}", "torch-geometric"):
            layers = _import_pyg_layers()

        aggregator: Any = aggregation or ("mean" if family == "sage" else "sum")
        if aggregator == "attention":  # GAT's sum is already attention-weighted
            aggregator = (
                "sum" if family == "gat" else layers.AttentionalAggregation(nn.Linear(width, 1))
            )
        self.family, self.output_projection = family, nn.Linear(width, width)
        if family == "gcn":
            self.edge_projection = nn.Linear(edge_width, 1)
            self.layer = layers.GCNConv(width, width, aggr=aggregator)
        elif family == "sage":
            self.edge_projection = nn.Linear(edge_width, width)
            self.layer = layers.SAGEConv((width, width), width, aggregator, project=True)
        elif family == "gat":
            sizes = width, width // _HEAD_COUNT, _HEAD_COUNT
            self.layer = layers.GATv2Conv(
                *sizes, edge_dim=edge_width, residual=True, aggr=aggregator
            )
        else:
            mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
            self.layer = layers.GINEConv(mlp, train_eps=True, edge_dim=edge_width, aggr=aggregator)

    def forward(
        self,
        nodes: Tensor,  # [nodes, width]
        edge_latent: Tensor,  # [edges, edge width]
        edge_index: Tensor,  # [2, edges] senders, then receivers
    ) -> Tensor:  # [nodes, width]
        normalized = functional.layer_norm(nodes, nodes.shape[1:])
        if self.family == "gcn":
            layer_output = self.layer(
                normalized, edge_index, functional.softplus(self.edge_projection(edge_latent))[:, 0]
            )
        elif self.family == "sage":
            messages = normalized.index_select(0, edge_index[0]) + self.edge_projection(edge_latent)
            bipartite_index = torch.stack(
                [torch.arange(len(messages), device=messages.device), edge_index[1]]
            )
            layer_output = self.layer((messages, normalized), bipartite_index)
        else:
            layer_output = self.layer(normalized, edge_index, edge_latent)
        return nodes + self.output_projection(layer_output.relu())
