"""A ReLU MLP fused over tiles of rows, and the edge and node updates of GNS and MeshGraphNets.

A layer is one matrix, [inputs + 1, outputs], whose last row is the bias. The backward pass
recomputes the activations, unless they are small relative to the machine's memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from simgnn.jit import get_thread_count
from simgnn.kernels.cpu import mlp as cpu_mlp
from simgnn.kernels.cpu.gemm import NORM_EPSILON
from simgnn.kernels.cpu.partition import partition_rows
from simgnn.kernels.cpu.simd import LANES
from simgnn.kernels.dispatch import (
    EdgeIndices,
    allocate_array,
    allocate_tensor,
    get_edge_arrays,
    is_fusable,
    to_numpy,
)
from simgnn.kernels.edges import Edges

_MAX_SAVED_ACTIVATION_BYTES = (
    psutil.virtual_memory().total // 128
)  # a network has 10 to 30 such MLPs
_NO_EDGES = (np.empty(0, np.int32), np.empty(0, np.int32), np.zeros(1, np.int64))


# Takes messages [edges, width], their receivers and the node count. Only the sum is fused.
Aggregate = Callable[[Tensor, Tensor, int], Tensor]


def sum_messages(messages: Tensor, receivers: Tensor, node_count: int) -> Tensor:  # [nodes, width]
    return messages.new_zeros(node_count, messages.shape[1]).index_add(0, receivers, messages)


def apply_linear(rows: Tensor, layer: Tensor) -> Tensor:  # [rows, inputs] -> [rows, outputs]
    return torch.addmm(layer[-1], rows, layer[:-1])


def apply_mlp(
    rows: Tensor,  # [rows, inputs]
    layers: Sequence[Tensor],  # hidden widths are multiples of 16
    norm: Tensor | None = None,  # [2, outputs] gain and bias of a final LayerNorm
    fused: bool = True,
) -> Tensor:  # [rows, outputs]
    if not (fused and is_fusable(rows)):
        return _apply_remaining_layers(apply_linear(rows, layers[0]), layers, norm)
    output_width = layers[-1].shape[1]
    if output_width % LANES == 0:
        return _FusedMlp.apply(_NO_EDGES, False, rows, None, None, norm, *layers)[0]
    if norm is not None:
        raise ValueError(
            f"A fused MLP with `norm` needs an output width that is a multiple of {LANES}, "
            f"but layers[-1] has {output_width} columns."
        )
    padded = functional.pad(layers[-1], (0, -output_width % LANES))
    return apply_mlp(rows, [*layers[:-1], padded])[:, :output_width]


def update_edges(
    latent: Tensor,  # [edges, width]
    projected: Tensor,  # [nodes, 2 hidden]: first-layer terms as receiver, then as sender
    edges: Edges,
    layers: Sequence[Tensor],
    norm: Tensor,  # [2, width]
    fused: bool = True,
    overwrite: bool = False,  # allows in-place output; `latent` then has no gradient
    aggregate: Aggregate | None = None,
) -> tuple[Tensor, Tensor]:  # [edges, width], [nodes, width]
    """Return `latent` plus each edge's message, and the messages aggregated at each receiver."""
    if fused and is_fusable(latent) and aggregate is None:
        return _FusedMlp.apply(
            get_edge_arrays(edges), overwrite, latent, None, projected, norm, *layers
        )
    senders, receivers = edges.senders.long(), edges.receivers.long()
    receiver_terms, sender_terms = projected.chunk(2, dim=1)
    endpoint_terms = receiver_terms.index_select(0, receivers) + sender_terms.index_select(
        0, senders
    )
    message = _apply_remaining_layers(
        apply_linear(latent, layers[0]) + endpoint_terms, layers, norm
    )
    return latent + message, (aggregate or sum_messages)(message, receivers, len(projected))


def update_nodes(
    latent: Tensor,  # [nodes, width]
    aggregated: Tensor,  # [nodes, a multiple of 16]
    layers: Sequence[Tensor],
    norm: Tensor,  # [2, width]
    fused: bool = True,
) -> Tensor:  # [nodes, width]
    """Return `latent` plus the MLP of `latent` concatenated with `aggregated`."""
    if fused and is_fusable(latent):
        return _FusedMlp.apply(_NO_EDGES, False, latent, aggregated, None, norm, *layers)[0]
    return latent + apply_mlp(torch.cat([latent, aggregated], 1), layers, norm, fused=False)


def _apply_remaining_layers(
    values: Tensor, layers: Sequence[Tensor], norm: Tensor | None
) -> Tensor:
    for layer in layers[1:]:
        values = apply_linear(values.relu(), layer)
    if norm is None:
        return values
    return functional.layer_norm(values, values.shape[1:], norm[0], norm[1], NORM_EPSILON)


class _FusedMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        edge_arrays: EdgeIndices,
        overwrite: bool,
        rows: Tensor,
        extra_inputs: Tensor | None,
        projected: Tensor | None,
        norm: Tensor | None,
        *layers: Tensor,
    ) -> tuple[Tensor, Tensor]:
        senders, receivers, _ = edge_arrays
        arrays = _to_input_arrays(rows, extra_inputs, projected, norm)
        width, dtype = layers[-1].shape[1], arrays[0].dtype
        out = arrays[0] if overwrite else allocate_array(dtype, len(rows), width)
        aggregated = allocate_array(dtype, len(arrays[2]), width)
        # The padding spreads a column over the cache sets, and stores each row's LayerNorm scale.
        layer_count, row_stride = len(layers), max(layer.shape[1] for layer in layers) + LANES
        fits_in_memory = (
            layer_count * len(rows) * row_stride * rows.element_size() < _MAX_SAVED_ACTIVATION_BYTES
        )
        save_activations = (
            fits_in_memory
            and (layer_count > 2 or len(senders) > 0)
            and not overwrite
            and any(ctx.needs_input_grad)
        )
        ctx.endpoints = senders, receivers
        activations = allocate_array(
            dtype, layer_count, len(rows) if save_activations else 0, row_stride
        )
        inputs = cpu_mlp.MlpInputs(*arrays, senders, receivers, activations)
        cpu_mlp.forward(get_thread_count(), inputs, _pack_matrices(layers), out, aggregated)
        ctx.save_for_backward(
            torch.from_numpy(activations), rows, extra_inputs, projected, norm, *layers
        )
        return torch.from_numpy(out), torch.from_numpy(aggregated)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_aggregated: Tensor) -> tuple[Tensor | None, ...]:
        activations, rows, extra_inputs, projected, norm, *layers = ctx.saved_tensors
        senders, receivers = ctx.endpoints
        arrays = _to_input_arrays(rows, extra_inputs, projected, norm)
        inputs = cpu_mlp.MlpInputs(*arrays, senders, receivers, activations.numpy())
        (row_count, column_count), bounds = rows.shape, partition_rows(len(rows))
        thread_count, (values, layout) = len(bounds) - 1, _pack_matrices(layers)
        transposed = [layer[:-1].T for layer in layers]
        transposed[0] = functional.pad(transposed[0], (0, -column_count % LANES))
        d_rows = allocate_tensor(
            rows, row_count if ctx.needs_input_grad[2] else 0, column_count + -column_count % LANES
        )
        d_extra_inputs = allocate_tensor(rows, *inputs.extra_inputs.shape)
        # Each thread accumulates into a private copy, to avoid data races.
        d_projected, d_norm, d_values = (
            allocate_tensor(rows, thread_count, *array.shape).zero_()
            for array in (inputs.projected, inputs.norm, values)
        )
        cpu_mlp.backward(
            bounds, inputs, (values, layout), _pack_matrices(transposed), to_numpy(d_out),
            to_numpy(d_aggregated), d_rows.numpy(), d_extra_inputs.numpy(), d_projected.numpy(),
            d_values.numpy(), d_norm.numpy(),
        )  # fmt: skip
        d_values = d_values.sum(0)
        return (
            None,
            None,
            d_rows[:, :column_count] if ctx.needs_input_grad[2] else None,
            None if extra_inputs is None else d_extra_inputs,
            None if projected is None else d_projected.sum(0),
            None if norm is None else d_norm.sum(0),
            *(cpu_mlp.get_matrix.py_func(d_values, layout, index) for index in range(len(layers))),
        )


def _to_input_arrays(rows: Tensor, *optional_inputs: Tensor | None) -> tuple[Any, Any, Any, Any]:
    """Convert the inputs to arrays. The kernels take an empty array for an absent input."""
    row_array = to_numpy(rows)
    empty = np.empty((0, 0), row_array.dtype)
    extra_inputs, projected, norm = (
        empty if tensor is None else to_numpy(tensor) for tensor in optional_inputs
    )
    return row_array, extra_inputs, projected, norm


def _pack_matrices(matrices: Sequence[Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """Pack `matrices` into one array, and return it with the layout for `cpu_mlp.get_matrix`."""
    entries, offset = [], 0
    for row_count, column_count in (matrix.shape for matrix in matrices):
        entries.append(
            (offset, row_count, column_count, column_count | LANES)
        )  # an odd number of cache lines
        offset += row_count * (column_count | LANES)
    arrays = [matrix.numpy(force=True) for matrix in matrices]
    values, layout = allocate_array(arrays[0].dtype, offset), np.array(entries)
    for index, matrix in enumerate(arrays):
        cpu_mlp.get_matrix.py_func(values, layout, index)[:] = matrix
    return values, layout
