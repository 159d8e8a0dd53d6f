"""The gated block's edge pass as a Triton kernel. `kernels.gated_block` has its reference.

Each program processes a few tiles of edges, and stores no [edges, width] intermediate. The node
layers are ordinary matrix products, which torch computes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

_TILE_EDGES, _TILES_PER_PROGRAM = 64, 4


class GatedMessages(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,  # [nodes, 2 message] float32
        edge_latent: Tensor,  # [edges, edge width]
        edge_projection: Tensor,  # [edge width, 2 message]
        senders: Tensor,  # [edges] int64
        receivers: Tensor,
    ) -> Tensor:  # [nodes, message]
        inputs = [
            tensor.contiguous()
            for tensor in (projected, edge_latent, edge_projection, senders, receivers)
        ]
        aggregated = projected.new_zeros(len(projected), projected.shape[1] // 2)
        _launch_kernel(inputs, aggregated, *inputs[:3], backward=False)
        ctx.save_for_backward(*inputs)
        return aggregated

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_aggregated: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [torch.zeros_like(tensor) for tensor in ctx.saved_tensors[:3]]
        _launch_kernel(ctx.saved_tensors, d_aggregated.contiguous(), *gradients, backward=True)
        return *gradients, None, None


def get_kernel_constants(edge_width: int, message_width: int, backward: bool) -> dict[str, int]:
    """Return the compile-time constants of `compute_messages`."""
    round_up = triton.next_power_of_2
    return {
        "EDGE_WIDTH": edge_width,
        "MESSAGE_WIDTH": message_width,
        "BLOCK_ROWS": round_up(edge_width),
        "BLOCK_COLUMNS": min(round_up(message_width), 64),
        "TILE_EDGES": _TILE_EDGES,
        "TILE_COUNT": _TILES_PER_PROGRAM,
        "BACKWARD": backward,
    }


def _launch_kernel(inputs: Any, *buffers: Tensor, backward: bool) -> None:
    (edge_count, edge_width), message_width = inputs[1].shape, inputs[0].shape[1] // 2
    constants = get_kernel_constants(edge_width, message_width, backward)
    if edge_count:
        grid = (
            triton.cdiv(edge_count, _TILE_EDGES * _TILES_PER_PROGRAM),
            triton.cdiv(message_width, constants["BLOCK_COLUMNS"]),
        )
        compute_messages[grid](*inputs, *buffers, edge_count, **constants)


@triton.jit
def compute_messages(  # type: ignore[no-untyped-def]  # Triton reads annotations as types
    projected,
    edge_latent,
    edge_projection,
    senders,
    receivers,
    aggregated,  # forward: the output; backward: its gradient
    d_projected,  # the three gradients are written only by the backward pass
    d_edge_latent,
    d_edge_projection,
    edge_count,
    EDGE_WIDTH: tl.constexpr,
    MESSAGE_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    TILE_EDGES: tl.constexpr,
    TILE_COUNT: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    k = tl.arange(0, BLOCK_ROWS)
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    weight_offsets = k[:, None] * 2 * MESSAGE_WIDTH + column
    weight_mask = (k[:, None] < EDGE_WIDTH) & (column < MESSAGE_WIDTH)
    shift_weights = tl.load(edge_projection + weight_offsets, weight_mask, 0.0)
    gate_weights = tl.load(edge_projection + weight_offsets + MESSAGE_WIDTH, weight_mask, 0.0)
    d_shift_weights, d_gate_weights = tl.zeros_like(shift_weights), tl.zeros_like(gate_weights)
    for tile in range(TILE_COUNT):
        edge = (
            (tl.program_id(0).to(tl.int64) * TILE_COUNT + tile) * TILE_EDGES
            + tl.arange(0, TILE_EDGES)
        )[:, None]
        output_mask = (edge < edge_count) & (column < MESSAGE_WIDTH)
        input_mask = (edge < edge_count) & (k[None, :] < EDGE_WIDTH)
        receiver = tl.load(receivers + edge, edge < edge_count, 0)
        receiver_offsets = receiver * 2 * MESSAGE_WIDTH + column
        sender_offsets = (
            tl.load(senders + edge, edge < edge_count, 0) * 2 * MESSAGE_WIDTH
            + MESSAGE_WIDTH
            + column
        )
        edge_tile = tl.load(edge_latent + edge * EDGE_WIDTH + k[None, :], input_mask, 0.0)
        pre_activation = tl.load(projected + receiver_offsets, output_mask, 0.0)
        pre_activation += tl.load(projected + sender_offsets, output_mask, 0.0)
        pre_activation += tl.dot(edge_tile, shift_weights, input_precision="ieee")
        gate = tl.dot(edge_tile, gate_weights, input_precision="ieee")
        activation = tl.where(pre_activation <= 0, 0.0, pre_activation)  # propagates NaN
        if BACKWARD:
            d_message = tl.load(aggregated + receiver * MESSAGE_WIDTH + column, output_mask, 0.0)
            d_pre_activation = tl.where(pre_activation <= 0, 0.0, d_message * gate)
            d_gate = d_message * activation
            tl.atomic_add(d_projected + receiver_offsets, d_pre_activation, output_mask, "relaxed")
            tl.atomic_add(d_projected + sender_offsets, d_pre_activation, output_mask, "relaxed")
            d_shift_weights += tl.dot(tl.trans(edge_tile), d_pre_activation, input_precision="ieee")
            d_gate_weights += tl.dot(tl.trans(edge_tile), d_gate, input_precision="ieee")
            d_edge_tile = tl.dot(d_pre_activation, tl.trans(shift_weights), input_precision="ieee")
            d_edge_tile += tl.dot(d_gate, tl.trans(gate_weights), input_precision="ieee")
            tl.atomic_add(
                d_edge_latent + edge * EDGE_WIDTH + k[None, :], d_edge_tile, input_mask, "relaxed"
            )
        else:
            tl.atomic_add(
                aggregated + receiver * MESSAGE_WIDTH + column,
                activation * gate,
                output_mask,
                "relaxed",
            )
    if BACKWARD:
        tl.atomic_add(d_edge_projection + weight_offsets, d_shift_weights, weight_mask, "relaxed")
        tl.atomic_add(
            d_edge_projection + weight_offsets + MESSAGE_WIDTH,
            d_gate_weights,
            weight_mask,
            "relaxed",
        )
