"""The blocks that `model.processor` can name: built-in, PyTorch Geometric's, and user-defined.

A run stores only the name. It is looked up among the registered factories and the installed entry
points, and is never interpreted as an import path.
"""

from collections.abc import Callable
from importlib.metadata import entry_points

import torch
from torch import Tensor, nn

from simgnn.config import ModelSettings
from simgnn.errors import InputError, make_unknown_name_error
from simgnn.kernels.edges import Edges
from simgnn.nn.blocks import GatedBlock, InteractionBlock
from simgnn.nn.layers import ParameterFactory
from simgnn.nn.pyg_blocks import PygBlock

BlockFactory = Callable[[int, int], nn.Module]  # takes the width and the edge width

PYG_PROCESSORS = ("gcn", "sage", "gat", "gin")
BUILT_IN_PROCESSORS = ("gated", "interaction", "equivariant", *PYG_PROCESSORS)
_ENTRY_POINT_GROUP = "simgnn.processors"
_registered: dict[str, BlockFactory] = {}


def register_processor(name: str, factory: BlockFactory) -> None:
    """Register `name` for `model.processor`. `factory(width, edge_width)` creates one block.

    A block maps node latents [nodes, width], edge latents [edges, edge_width] and the senders and
    receivers [2, edges] to new node latents.
    """
    if name in BUILT_IN_PROCESSORS:
        raise InputError(f"'{name}' is a built-in processor. Choose another name.")
    _registered[name] = factory


def make_block(
    factory: ParameterFactory, settings: ModelSettings, edge_set_count: int
) -> nn.Module:
    name, sizes = settings.processor, (settings.width, settings.edge_width)
    if name in ("gated", "equivariant"):
        return GatedBlock(factory, *sizes)
    if name == "interaction":
        double_edge_latents = settings.edge_update == "doubled"
        return InteractionBlock(
            factory, sizes[0], edge_set_count, double_edge_latents, settings.mlp_layers
        )
    # Third-party modules initialize their weights from torch's global generator.
    with torch.random.fork_rng([]):
        torch.manual_seed(int(torch.randint(2**62, (), generator=factory.generator)))
        if name in PYG_PROCESSORS:
            return EdgeIndexAdapter(PygBlock(name, *sizes, settings.aggregation))
        return EdgeIndexAdapter(_find_block_factory(name)(*sizes))


def _find_block_factory(name: str) -> BlockFactory:
    installed = entry_points(group=_ENTRY_POINT_GROUP)
    if name in _registered or name in installed.names:
        return _registered.get(name) or installed[name].load()
    error = make_unknown_name_error(
        "processor", name, [*BUILT_IN_PROCESSORS, *_registered, *installed.names]
    )
    raise InputError(
        f"{error} A custom processor needs a call to simgnn.register_processor first, "
        f"or an entry point in the group {_ENTRY_POINT_GROUP}."
    )


class EdgeIndexAdapter(nn.Module):
    """Passes edges to `block` as PyTorch Geometric's `edge_index`, [2, edges]."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(
        self, nodes: Tensor, edge_latents: list[Tensor], edges: list[Edges]
    ) -> tuple[Tensor, list[Tensor]]:
        edge_index = torch.stack([edges[0].senders.long(), edges[0].receivers.long()])
        updated = self.block(nodes, edge_latents[0], edge_index)
        if getattr(updated, "shape", None) != nodes.shape:
            raise InputError(
                f"The processor block {type(self.block).__name__} must return a tensor of shape "
                f"{tuple(nodes.shape)}, the shape of its node latents."
            )
        return updated, edge_latents
