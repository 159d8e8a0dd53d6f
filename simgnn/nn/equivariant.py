"""A network that is exactly equivariant to rotations and reflections, after PaiNN (Schütt 2021).

Each node has vector channels in addition to its scalar latent. Vectors are only combined linearly
and scaled, and the scalar layers receive only their dot products.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from simgnn.config import ModelSettings
from simgnn.kernels.edges import Edges
from simgnn.kernels.normalization import compress_range
from simgnn.nn.graph import Graph, GraphSpec
from simgnn.nn.layers import MLP, ParameterFactory
from simgnn.nn.network import NODES_KEY, EncodeProcessDecode
from simgnn.nn.stored_keys import StoredKeyModule

_VECTOR_COUNT = 16  # per node


def _split_vectors(values: Tensor, vector_count: int, dim: int) -> tuple[Tensor, Tensor]:
    """Split `values` into scalars, [rows, scalars], and trailing vectors, [rows, dim, vectors]."""
    scalars, components = values.split(
        [values.shape[1] - vector_count * dim, vector_count * dim], 1
    )
    return scalars, components.unflatten(1, (vector_count, dim)).mT


def _compute_invariants(values: Tensor, vector_count: int, dim: int) -> Tensor:  # [rows, inputs]
    scalars, vectors = _split_vectors(values, vector_count, dim)
    products = [(vectors[..., k:] * vectors[..., k, None]).sum(1) for k in range(vector_count)]
    return torch.cat([scalars, compress_range(torch.cat(products, 1))], 1)


class _VectorBlock(StoredKeyModule):
    stored_keys: ClassVar[dict[str, str]] = {
        "endpoint_projection": "ends",
        "edge_projection": "geometry",
        "edge_vector_projection": "carry",
        "vector_projection": "mix",
    }

    def __init__(
        self, factory: ParameterFactory, width: int, edge_width: int, edge_vector_count: int
    ) -> None:
        super().__init__()
        self.endpoint_projection = MLP(factory, [width, 2 * _VECTOR_COUNT])
        self.edge_projection = MLP(factory, [edge_width, 2 * _VECTOR_COUNT])
        self.edge_vector_projection = factory.create_matrix(edge_vector_count, _VECTOR_COUNT)
        self.vector_projection = factory.create_matrix(_VECTOR_COUNT, 2 * _VECTOR_COUNT)
        self.update = MLP(factory, [width + _VECTOR_COUNT, width, width + _VECTOR_COUNT], gain=0.3)

    def forward(
        self,
        nodes: Tensor,  # [nodes, width]
        vectors: Tensor,  # [nodes, dim, vectors]
        edge_latent: Tensor,  # [edges, edge width]
        edge_vectors: Tensor,  # [edges, dim, edge vectors]
        edges: Edges,
    ) -> tuple[Tensor, Tensor]:
        senders, receivers = edges.senders.long(), edges.receivers.long()
        normalized = functional.layer_norm(nodes, nodes.shape[1:])
        receiver_terms, sender_terms = self.endpoint_projection(normalized).chunk(2, 1)
        shift, gate = self.edge_projection(edge_latent).chunk(2, 1)
        pre_activation = (
            receiver_terms.index_select(0, receivers)
            + sender_terms.index_select(0, senders)
            + shift
        )
        messages = (0.3 * pre_activation.relu() * gate)[:, None] * (
            edge_vectors @ self.edge_vector_projection
        )
        vectors = vectors.flatten(1).index_add(0, receivers, messages.flatten(1)).view_as(vectors)
        # Bound the vectors, or their products with the latents grow unstably in a rollout.
        vectors = vectors * (1 + vectors.square().mean((1, 2), keepdim=True)).rsqrt()
        left, right = (vectors @ self.vector_projection).chunk(2, 2)
        delta = self.update(torch.cat([normalized, compress_range((left * right).sum(1))], 1))
        nodes = nodes + delta[:, _VECTOR_COUNT:]
        return nodes, vectors + delta[:, None, :_VECTOR_COUNT].tanh() * left


class EquivariantNetwork(EncodeProcessDecode):
    stored_keys = EncodeProcessDecode.stored_keys | {
        "input_projection": "enter",
        "edge_output_projection": "spread",
        "vector_blocks": "turning",
    }

    def __init__(self, spec: GraphSpec, settings: ModelSettings, seed: int = 0) -> None:
        def count_invariants(input_width: int, vector_count: int) -> int:
            return input_width - vector_count * spec.dim + vector_count * (vector_count + 1) // 2

        def count_decoder_outputs(outputs: tuple[int, ...]) -> int:
            return sum(_VECTOR_COUNT if size == spec.dim else size for size in outputs)

        invariant_spec = GraphSpec(
            spec.dim,
            count_invariants(spec.node_inputs, spec.node_vectors),
            spec.node_type_count,
            {
                name: count_invariants(size, spec.edge_vectors)
                for name, size in spec.edge_inputs.items()
            },
            (count_decoder_outputs(spec.outputs),),
            (count_decoder_outputs(spec.edge_outputs),) if spec.edge_outputs else (),
            spec.normalize_inputs,
        )
        super().__init__(invariant_spec, settings, seed)
        self.spec = spec
        factory = ParameterFactory(torch.Generator().manual_seed(seed + 1), settings.fused)
        self.input_projection = factory.create_matrix(spec.node_vectors, _VECTOR_COUNT)
        self.edge_output_projection = factory.create_matrix(spec.edge_vectors, _VECTOR_COUNT)
        block_sizes = settings.width, settings.edge_width, spec.edge_vectors
        self.vector_blocks = nn.ModuleList(
            _VectorBlock(factory, *block_sizes) for _ in range(settings.blocks)
        )

    def compute_outputs(self, graph: Graph) -> tuple[Tensor, dict[str, Tensor]]:
        spec, (nodes, encoded_edges) = self.spec, self._encode_inputs(graph)
        vectors = (
            _split_vectors(graph.nodes, spec.node_vectors, spec.dim)[1] @ self.input_projection
        )
        set_vectors = [
            _split_vectors(edge_set.features, spec.edge_vectors, spec.dim)[1]
            for edge_set in graph.edge_sets.values()
        ]
        (edge_latent, edge_vectors), edges = self._merge_edge_sets(
            graph, list(encoded_edges.values()), set_vectors
        )
        for index, (block, vector_block) in enumerate(
            zip(self.blocks, self.vector_blocks, strict=True)
        ):
            nodes = self._apply_block(index, block, nodes, [edge_latent], [edges], graph)[0]
            nodes, vectors = vector_block(nodes, vectors, edge_latent, edge_vectors, edges)
        edge_outputs = {
            name: self._assemble_outputs(
                values, input_vectors @ self.edge_output_projection, spec.edge_outputs
            )
            for (name, values), input_vectors in zip(
                self._decode_edges(nodes, encoded_edges, graph).items(), set_vectors, strict=False
            )
        }
        return self._assemble_outputs(self.decoder(nodes), vectors, spec.outputs), edge_outputs

    def _assemble_outputs(self, values: Tensor, vectors: Tensor, sizes: tuple[int, ...]) -> Tensor:
        """Assemble the outputs. One with `dim` channels is a weighted sum of `vectors`."""
        dim = self.spec.dim
        chunks = values.split([_VECTOR_COUNT if size == dim else size for size in sizes], 1)
        outputs = [
            (vectors * chunk[:, None]).sum(2) / _VECTOR_COUNT**0.5 if size == dim else chunk
            for chunk, size in zip(chunks, sizes, strict=True)
        ]
        return torch.cat(outputs, 1)

    def _collect_inputs(self, graph: Graph) -> dict[str, Tensor]:
        spec = self.spec
        node_invariants = _compute_invariants(graph.nodes, spec.node_vectors, spec.dim)
        return {NODES_KEY: torch.cat([node_invariants, graph.node_type_one_hot], 1)} | {
            name: _compute_invariants(edge_set.features, spec.edge_vectors, spec.dim)
            for name, edge_set in graph.edge_sets.items()
        }
