"""The encode-process-decode network."""

from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from simgnn.config import ModelSettings
from simgnn.data.statistics import RunningMoments
from simgnn.kernels.dispatch import to_numpy
from simgnn.kernels.edges import Edges, merge_edge_sets
from simgnn.nn.graph import Graph, GraphSpec
from simgnn.nn.layers import MLP, InputNormalizer, ParameterFactory
from simgnn.nn.long_range import GridUNet, SliceAttention
from simgnn.nn.processors import make_block
from simgnn.nn.stored_keys import StoredKeyModule

NODES_KEY = "nodes"
_EMBEDDING_WIDTH = 16  # of the node type embedding in GNS


class EncodeProcessDecode(StoredKeyModule):
    """Maps a graph to [nodes, outputs]."""

    stored_keys: ClassVar[dict[str, str]] = {"normalizers": "scales"}

    def __init__(self, spec: GraphSpec, settings: ModelSettings, seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        factory = ParameterFactory(generator, settings.fused, settings.triton, settings.aggregation)
        width, is_interaction = settings.width, settings.processor == "interaction"
        hidden_sizes = [width] * (settings.mlp_layers - 1 if is_interaction else 1)
        edge_sizes = (
            [*hidden_sizes, width]
            if is_interaction
            else [2 * settings.edge_width, settings.edge_width]
        )
        uses_embedding = is_interaction and not spec.normalize_inputs
        self.embedding = (
            factory.create_matrix(spec.node_type_count, _EMBEDDING_WIDTH)
            if uses_embedding
            else None
        )
        node_input_width = spec.node_inputs + (
            _EMBEDDING_WIDTH if uses_embedding else spec.node_type_count
        )
        input_widths = (
            {NODES_KEY: node_input_width} | spec.edge_inputs if spec.normalize_inputs else {}
        )
        compress = settings.features == "relative"
        self.normalizers = nn.ModuleDict(
            {
                name: InputNormalizer(input_width, compress, factory.fused)
                for name, input_width in input_widths.items()
            }
        )
        self.node_encoder = MLP(
            factory, [node_input_width, *hidden_sizes, width], norm=is_interaction
        )
        self.edge_encoders = nn.ModuleDict({
            name: MLP(factory, [input_width, *edge_sizes], norm=is_interaction)
            for name, input_width in spec.edge_inputs.items()
        })  # fmt: skip
        self.blocks = nn.ModuleList(
            make_block(factory, settings, len(spec.edge_inputs)) for _ in range(settings.blocks)
        )
        self.merges_edge_sets, self.dropout = not is_interaction, settings.dropout
        self.long_range: nn.Module | None = None  # takes (node latents, graph)
        if settings.uses_grid:
            grid_sizes = settings.grid_width, settings.grid_levels, spec.dim
            self.long_range = GridUNet(factory, width, *grid_sizes)
        elif settings.long_range == "attention":
            self.long_range = SliceAttention(factory, width, settings.slices)
        gain = 1.0 if is_interaction else 0.1
        self.decoder = MLP(factory, [width, *hidden_sizes, sum(spec.outputs)], gain=gain)
        edge_decoder_sizes = [2 * width + edge_sizes[-1], width, width, sum(spec.edge_outputs)]
        self.edge_decoder = (
            MLP(factory, edge_decoder_sizes, gain=gain) if spec.edge_outputs else None
        )

    def forward(self, graph: Graph) -> Tensor:  # [nodes, outputs]
        return self.compute_outputs(graph)[0]

    def compute_outputs(self, graph: Graph) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the node outputs, and each edge set's outputs, [edges, edge outputs], if any."""
        nodes, encoded_edges = self._encode_inputs(graph)
        edge_latents = list(encoded_edges.values())
        edges = [edge_set.edges for edge_set in graph.edge_sets.values()]
        if self.merges_edge_sets:  # the sets have separate encoders but share the blocks
            edge_latents, merged_edges = self._merge_edge_sets(graph, edge_latents)
            edges = [merged_edges]
        for index, block in enumerate(self.blocks):
            nodes, edge_latents = self._apply_block(index, block, nodes, edge_latents, edges, graph)
        final_latents = (
            encoded_edges
            if self.merges_edge_sets
            else dict(zip(encoded_edges, edge_latents, strict=True))
        )
        return self.decoder(nodes), self._decode_edges(nodes, final_latents, graph)

    def fit_normalizers(self, graphs: Iterable[Graph]) -> None:
        """Fit the input normalizers, if this network has any, to `graphs`."""
        normalizers = {
            name: module
            for name, module in self.normalizers.items()
            if isinstance(module, InputNormalizer)
        }
        moments = {
            name: RunningMoments(len(normalizer.mean)) for name, normalizer in normalizers.items()
        }
        for graph in graphs if normalizers else ():
            for name, values in self._collect_inputs(graph).items():
                moments[name].add_values(to_numpy(values))
        for name, normalizer in normalizers.items():
            normalizer.fit(moments[name].get_moments())

    def _collect_inputs(self, graph: Graph) -> dict[str, Tensor]:
        node_types = (
            graph.node_type_one_hot
            if self.embedding is None
            else graph.node_type_one_hot @ self.embedding
        )
        edge_inputs = {name: edge_set.features for name, edge_set in graph.edge_sets.items()}
        return {NODES_KEY: torch.cat([graph.nodes, node_types], 1)} | edge_inputs

    def _encode_inputs(self, graph: Graph) -> tuple[Tensor, dict[str, Tensor]]:
        inputs = self._collect_inputs(graph)
        inputs |= {name: normalizer(inputs[name]) for name, normalizer in self.normalizers.items()}
        edge_latents = {name: self.edge_encoders[name](inputs[name]) for name in graph.edge_sets}
        return self.node_encoder(inputs[NODES_KEY]), edge_latents

    @staticmethod
    def _merge_edge_sets(graph: Graph, *values: list[Tensor]) -> tuple[list[Tensor], Edges]:
        """Merge the edge sets, and each per-set list in `values`, in the merged edge order."""
        edges = [edge_set.edges for edge_set in graph.edge_sets.values()]
        if len(edges) == 1:
            return [tensors[0] for tensors in values], edges[0]
        merged_edges, order = merge_edge_sets(edges)
        return [torch.cat(tensors).index_select(0, order) for tensors in values], merged_edges

    def _apply_block(
        self,
        index: int,
        block: nn.Module,
        nodes: Tensor,
        edge_latents: list[Tensor],
        edges: list[Edges],
        graph: Graph,
    ) -> tuple[Tensor, list[Tensor]]:
        """Apply `block` with dropout. The long-range module runs before the middle block."""
        if self.long_range is not None and index == len(self.blocks) // 2:
            nodes = self.long_range(nodes, graph)
        updated, edge_latents = block(nodes, edge_latents, edges)
        if self.dropout and self.training:
            updated = nodes + functional.dropout(updated - nodes, self.dropout)
        return updated, edge_latents

    def _decode_edges(
        self, nodes: Tensor, edge_latents: dict[str, Tensor], graph: Graph
    ) -> dict[str, Tensor]:
        if self.edge_decoder is None:
            return {}
        outputs, normalized = {}, functional.layer_norm(nodes, nodes.shape[1:])
        for name, edge_set in graph.edge_sets.items():
            endpoints = (
                indices.long() for indices in (edge_set.edges.receivers, edge_set.edges.senders)
            )
            decoder_inputs = [
                *(normalized.index_select(0, indices) for indices in endpoints),
                edge_latents[name],
            ]
            outputs[name] = self.edge_decoder(torch.cat(decoder_inputs, 1))
        return outputs
