"""The default model's block, fused into passes over nodes with no [edges, width] array.

x = LayerNorm(h)
m_i = sum_j relu((Wr x)_i + (Ws x)_j + A e_ij) * (B e_ij)
h += MLP([x, m])
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from simgnn.errors import require_package
from simgnn.kernels.cpu import gated_block as cpu_gated_block
from simgnn.kernels.cpu.gemm import NORM_EPSILON
from simgnn.kernels.cpu.partition import partition_nodes, partition_rows
from simgnn.kernels.dispatch import (
    EdgeIndices,
    allocate_tensor,
    get_edge_arrays,
    is_fusable,
    to_numpy,
)
from simgnn.kernels.edges import Edges
from simgnn.kernels.mlp import Aggregate, apply_linear, sum_messages

_TRITON_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # runs Triton kernels on a CPU
_NODE_COST = 6  # a node's MLP takes about as long as this many edges


def apply_gated_block(
    latent: Tensor,  # [nodes, width]
    edge_latent: Tensor,  # [edges, edge width]
    edges: Edges,
    node_projection: Tensor,  # [width + 1, 2 message]: [Wr, Ws], then a bias row
    edge_projection: Tensor,  # [edge width, 2 message]: [A, B]
    update_hidden: Tensor,  # [width + message + 1, hidden]
    update_output: Tensor,  # [hidden + 1, width]
    fused: bool = True,
    triton: bool = False,
    aggregate: Aggregate | None = None,
) -> Tensor:  # [nodes, width]
    fused, triton = fused and aggregate is None, triton and aggregate is None
    triton = triton and latent.dtype == torch.float32 and (latent.is_cuda or _TRITON_INTERPRETED)
    if fused and is_fusable(latent) and not triton:
        layers = node_projection, edge_projection, update_hidden, update_output
        return _FusedGatedBlock.apply(get_edge_arrays(edges), latent, edge_latent, *layers)
    senders, receivers = edges.senders.long(), edges.receivers.long()
    normalized = functional.layer_norm(latent, latent.shape[1:], eps=NORM_EPSILON)
    projected = apply_linear(normalized, node_projection)
    if triton:
        aggregated = _import_triton_messages().apply(
            projected, edge_latent, edge_projection, senders, receivers
        )
    else:
        receiver_terms, sender_terms = projected.chunk(2, dim=1)
        shift, gate = (edge_latent @ half for half in edge_projection.chunk(2, dim=1))
        pre_activation = (
            receiver_terms.index_select(0, receivers)
            + sender_terms.index_select(0, senders)
            + shift
        )
        messages = pre_activation.relu() * gate
        aggregated = (aggregate or sum_messages)(messages, receivers, len(latent))
    hidden = apply_linear(torch.cat([normalized, aggregated], 1), update_hidden).relu()
    return latent + apply_linear(hidden, update_output)


def is_compiled() -> bool:
    """Return whether the fused forward kernel is in this machine's numba cache."""
    return any(Path(cpu_gated_block.forward.stats.cache_path).glob("gated_block.forward-*.nbi"))


def _import_triton_messages() -> Any:
    with require_package("model.triton", "triton"):
        from simgnn.kernels.cuda.gated_block import GatedMessages
    return GatedMessages


class _FusedGatedBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, edge_arrays: EdgeIndices, latent: Tensor, edge_latent: Tensor, *layers: Tensor
    ) -> Tensor:
        node_projection, _, update_hidden, _ = layers
        node_count = len(latent)
        concatenated = allocate_tensor(latent, node_count, len(update_hidden) - 1)  # [x, m]
        scale = allocate_tensor(latent, node_count, 1)
        projected = allocate_tensor(latent, node_count, node_projection.shape[1])
        hidden = allocate_tensor(latent, node_count, update_hidden.shape[1])
        out = allocate_tensor(latent, *latent.shape)
        _, _, row_offsets = ctx.edge_arrays = edge_arrays
        ctx.work_bounds = partition_nodes(row_offsets, _NODE_COST)
        cpu_gated_block.forward(
            partition_rows(node_count), ctx.work_bounds, edge_arrays,
            to_numpy(latent), to_numpy(edge_latent), tuple(map(to_numpy, layers)),
            tuple(map(to_numpy, (concatenated, scale, projected, hidden))), out.numpy(),
        )  # fmt: skip
        ctx.save_for_backward(edge_latent, concatenated, scale, projected, hidden, *layers)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        edge_latent, *saved = ctx.saved_tensors
        activations, layers = saved[:4], saved[4:]
        thread_count, node_count = len(ctx.work_bounds) - 1, len(d_out)
        d_latent = allocate_tensor(d_out, *d_out.shape)
        d_edge_latent = allocate_tensor(edge_latent, *edge_latent.shape)
        d_projected = allocate_tensor(d_out, *activations[2].shape)
        # Each thread accumulates sender gradients into a private copy, to avoid data races.
        d_sender_terms = allocate_tensor(d_out, thread_count, node_count, d_projected.shape[1] // 2)
        d_layers = [layer.new_zeros(thread_count, *layer.shape) for layer in layers]
        cpu_gated_block.backward(
            np.arange(thread_count + 1) * node_count // thread_count, ctx.work_bounds,
            ctx.edge_arrays, to_numpy(d_out), to_numpy(edge_latent),
            to_numpy(layers[1]), tuple(to_numpy(layer.T) for layer in layers),
            tuple(map(to_numpy, activations)),
            d_latent.numpy(), d_edge_latent.numpy(), d_projected.numpy(), d_sender_terms.numpy(),
            tuple(map(to_numpy, d_layers)),
        )  # fmt: skip
        return None, d_latent, d_edge_latent, *(d_layer.sum(0) for d_layer in d_layers)
