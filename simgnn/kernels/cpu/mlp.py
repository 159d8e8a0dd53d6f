"""The kernels of `kernels.mlp`. Each runs all layers on one cache-resident tile at a time."""

from typing import NamedTuple

import numpy as np
from numba import prange

from simgnn.jit import compile_kernel
from simgnn.kernels.cpu.gemm import (
    ADD,
    BIAS,
    RELU,
    RELU_GRADIENT,
    SET,
    TILE_ROWS,
    add_bias_gradient,
    allocate_aligned,
    center_rows,
    copy_rows,
    matmul,
    normalize_rows,
    normalize_rows_backward,
    set_zero,
)
from simgnn.kernels.cpu.partition import fetch_and_increment, partition_guided
from simgnn.kernels.cpu.prefetch import clear_queue, create_queue, enqueue_half_rows, enqueue_rows
from simgnn.kernels.cpu.simd import (
    LANES,
    WIDE_LANES,
    accumulate_vector,
    broadcast_scalar,
    load_vector,
    store_vector,
)
from simgnn.kernels.cpu.sparse_gemm import PANEL_COLUMNS, sparse_matmul

# A weight gradient reduces over a tile's rows, in two panels of `sparse_matmul`. Panels of full
# height are fastest, unless they are wide enough to overflow the L1 cache.
_BACKWARD_TILE_ROWS = 126 if WIDE_LANES == LANES else TILE_ROWS


class MlpInputs(NamedTuple):
    """Unused arrays are empty. With `extra_inputs` or `projected`, `rows` is also a residual."""

    rows: np.ndarray  # [rows, inputs]
    extra_inputs: np.ndarray  # [rows, extra inputs] concatenated to `rows`
    projected: np.ndarray  # [nodes, 2 hidden], if the rows are edges
    norm: np.ndarray  # [2, outputs] gain and bias
    senders: np.ndarray  # [rows]
    receivers: np.ndarray  # [rows]
    activations: np.ndarray  # [layers, rows or 0, row stride] every layer's outputs


@compile_kernel(inner=True)
def get_matrix(values: np.ndarray, layout: np.ndarray, index: int) -> np.ndarray:
    """Return a view of matrix `index`. A row of `layout` is (offset, rows, columns, row stride)."""
    offset, row_count, row_stride = layout[index, 0], layout[index, 1], layout[index, 3]
    padded = values[offset : offset + row_count * row_stride].reshape(row_count, row_stride)
    return padded[:, : layout[index, 2]]


@compile_kernel(inner=True)
def _allocate_tiles(
    activations: np.ndarray, row_count: int
) -> np.ndarray:  # [layers, rows, row stride]
    layer_count, _, row_stride = activations.shape
    buffer = allocate_aligned(activations, layer_count * row_count, row_stride)
    return buffer.reshape(layer_count, row_count, row_stride)


@compile_kernel(inner=True)
def _enqueue_tile(queue: np.ndarray, inputs: MlpInputs, start: int, stop: int) -> None:
    clear_queue(queue)
    enqueue_rows(queue, inputs.rows, start, stop)
    enqueue_rows(queue, inputs.extra_inputs, start, stop)
    for layer_index in range(len(inputs.activations)):
        enqueue_rows(queue, inputs.activations[layer_index], start, stop)


@compile_kernel(inner=True)
def _enqueue_endpoints(
    queue: np.ndarray, inputs: MlpInputs, values: np.ndarray, start: int, stop: int
) -> None:
    enqueue_half_rows(queue, values, inputs.receivers[start:stop], np.int64(0))
    enqueue_half_rows(queue, values, inputs.senders[start:stop], np.int64(1))


@compile_kernel(inner=True)
def _run_layers(
    start: int,
    inputs: MlpInputs,
    packed: tuple,
    outputs: np.ndarray,  # [layers, rows, row stride], possibly without the last layers
    last_output: np.ndarray,  # [rows, outputs] replaces `outputs` for the last layer
    queue: np.ndarray,
) -> None:
    rows, extra_inputs, projected, _, senders, receivers, _ = inputs
    (values, layout), row_count = packed, outputs.shape[1]
    for layer_index in range(len(outputs)):
        out, mode, layer = last_output, BIAS, get_matrix(values, layout, layer_index)
        if layer_index + 1 < len(layout):
            out, mode = outputs[layer_index, :, : layout[layer_index, 2]], BIAS | RELU
        if layer_index:
            sparse_matmul(
                out, outputs[layer_index - 1, :, : layout[layer_index - 1, 2]], layer, mode, queue
            )
            continue
        if len(extra_inputs):
            mode = mode & ~BIAS | ADD
            matmul(out, extra_inputs[start : start + row_count], layer[rows.shape[1] :], BIAS)
        if len(projected):
            mode |= ADD
            for row in range(row_count):
                receiver, sender = receivers[start + row], senders[start + row]
                for column in range(0, out.shape[1], LANES):
                    sender_term = load_vector(projected, sender, out.shape[1] + column)
                    store_vector(
                        out, row, column, load_vector(projected, receiver, column) + sender_term
                    )
        matmul(out, rows[start : start + row_count], layer, mode)


@compile_kernel(parallel=True)
def forward(
    thread_count: int, inputs: MlpInputs, packed: tuple, out: np.ndarray, aggregated: np.ndarray
) -> None:
    counter, bounds = np.zeros(1, np.int64), _partition_forward(thread_count, inputs, aggregated)
    for _ in prange(thread_count):
        _forward_partitions(counter, bounds, inputs, packed, out, aggregated)


@compile_kernel(inner=True)
def _partition_forward(thread_count: int, inputs: MlpInputs, aggregated: np.ndarray) -> np.ndarray:
    """Return partition bounds that keep all of a node's edges in one partition.

    Also zero the rows of `aggregated` after the last receiver, which no partition covers.
    """
    bounds = partition_guided(len(inputs.rows), TILE_ROWS, thread_count)
    receivers = inputs.receivers
    for partition in range(1, len(bounds) - 1 if len(aggregated) else 0):
        while (
            bounds[partition] and receivers[bounds[partition] - 1] == receivers[bounds[partition]]
        ):
            bounds[partition] -= 1
    set_zero(aggregated[receivers[-1] + 1 if len(receivers) else 0 :])
    return bounds


@compile_kernel(inner=True)
def _forward_partitions(
    counter: np.ndarray,
    bounds: np.ndarray,
    inputs: MlpInputs,
    packed: tuple,
    out: np.ndarray,
    aggregated: np.ndarray,
) -> None:
    rows, extra_inputs, projected, norm, _, receivers, activations = inputs
    tile = _allocate_tiles(activations, TILE_ROWS)
    width = out.shape[1]
    queue = create_queue()
    has_residual = len(aggregated) + len(extra_inputs) > 0
    has_epilogue, partition = has_residual or len(norm) > 0, fetch_and_increment(counter)
    while partition < len(bounds) - 1:
        for start in range(bounds[partition], bounds[partition + 1], TILE_ROWS):
            stop = min(start + TILE_ROWS, bounds[partition + 1])
            _enqueue_tile(queue, inputs, stop, min(stop + TILE_ROWS, bounds[partition + 1]))
            _enqueue_endpoints(
                queue, inputs, projected, stop, min(stop + TILE_ROWS, bounds[partition + 1])
            )
            if out.ctypes.data != rows.ctypes.data:
                enqueue_rows(queue, out, start, stop)
            # The nodes whose first edge is in this tile, and edgeless nodes between them.
            node_start = receivers[start - 1] + 1 if start and len(aggregated) else 0
            node_stop = receivers[stop - 1] + 1 if len(aggregated) else 0
            enqueue_rows(queue, aggregated, node_start, node_stop)
            outputs = (
                activations[:, start:stop] if activations.shape[1] else tile[:, : stop - start]
            )
            last_output = outputs[-1, :, :width] if has_epilogue else out[start:stop, :width]
            _run_layers(start, inputs, packed, outputs, last_output, queue)
            set_zero(aggregated[node_start:node_stop])
            if len(norm):
                center_rows(last_output, outputs[-1, :, width:], last_output)
            for row in range(stop - start if has_epilogue else 0):
                receiver = receivers[start + row] if len(aggregated) else 0
                factor = broadcast_scalar(out, outputs[-1, row, width] if len(norm) else 1)
                for column in range(0, width, LANES):
                    value = load_vector(last_output, row, column) * factor
                    if activations.shape[1]:
                        store_vector(last_output, row, column, value)
                    if len(norm):
                        value = value * load_vector(norm, 0, column) + load_vector(norm, 1, column)
                    if len(aggregated):
                        accumulate_vector(aggregated, receiver, column, value)
                    if has_residual:
                        value += load_vector(rows, start + row, column)
                    store_vector(out, start + row, column, value)
        partition = fetch_and_increment(counter)


@compile_kernel(parallel=True)
def backward(
    bounds: np.ndarray,
    inputs: MlpInputs,
    packed: tuple,
    transposed: tuple,
    d_out: np.ndarray,
    d_aggregated: np.ndarray,
    d_rows: np.ndarray,
    d_extra_inputs: np.ndarray,
    d_projected: np.ndarray,
    d_packed: np.ndarray,
    d_norm: np.ndarray,
) -> None:
    for partition in prange(len(bounds) - 1):
        _backward_partition(
            bounds[partition], bounds[partition + 1], inputs, packed, transposed, d_out,
            d_aggregated, d_rows, d_extra_inputs, d_projected[partition], d_packed[partition],
            d_norm[partition],
        )  # fmt: skip


@compile_kernel(inner=True)
def _backward_partition(
    partition_start: int,
    partition_stop: int,
    inputs: MlpInputs,
    packed: tuple,
    transposed: tuple,
    d_out: np.ndarray,
    d_aggregated: np.ndarray,
    d_rows: np.ndarray,  # empty if `rows` needs no gradient
    d_extra_inputs: np.ndarray,
    d_projected: np.ndarray,
    d_packed: np.ndarray,
    d_norm: np.ndarray,
) -> None:
    rows, extra_inputs, projected, norm, senders, receivers, activations = inputs
    layout, width, queue = packed[1], d_out.shape[1], create_queue()
    layer_count = len(layout)
    outputs = _allocate_tiles(activations, _BACKWARD_TILE_ROWS)
    first_layer_index = np.int64(0)
    # In the first layer the sparse operand is the gradient, so that product is transposed.
    d_first_layer = get_matrix(d_packed, layout, first_layer_index)
    is_transposed = layer_count > 1 and rows.shape[1] % PANEL_COLUMNS == 0
    d_first_transposed = allocate_aligned(
        rows, d_first_layer.shape[1] * is_transposed, len(d_first_layer) - 1
    )
    d_first_transposed[:] = 0
    max_input_width = max(rows.shape[1], extra_inputs.shape[1]) if is_transposed else 0
    scratch = allocate_aligned(rows, _BACKWARD_TILE_ROWS, max(width, max_input_width) | LANES)
    for start in range(partition_start, partition_stop, _BACKWARD_TILE_ROWS):
        stop = min(start + _BACKWARD_TILE_ROWS, partition_stop)
        row_count, next_stop = stop - start, min(stop + _BACKWARD_TILE_ROWS, partition_stop)
        _enqueue_tile(queue, inputs, stop, next_stop)
        enqueue_rows(queue, d_out, stop, next_stop)
        enqueue_rows(queue, d_rows, start, stop)
        _enqueue_endpoints(queue, inputs, d_projected, start, stop)
        last_activations = (
            activations[-1, start:stop] if activations.shape[1] else outputs[-1, :row_count]
        )
        last_output = last_activations[:, :width]
        scale = last_activations[:, width:]
        gradient = scratch[:row_count, :width]
        if activations.shape[1]:
            for layer_index in range(layer_count - 1):
                copy_rows(outputs[layer_index, :row_count], activations[layer_index, start:])
        else:
            _enqueue_endpoints(queue, inputs, projected, stop, next_stop)
            recomputed = outputs[: layer_count if len(norm) else layer_count - 1, :row_count]
            _run_layers(start, inputs, packed, recomputed, last_output, queue)
            if len(norm):
                normalize_rows(last_output, scale, last_output)
        for row in range(row_count):
            for column in range(0, width, LANES):
                value = load_vector(d_out, start + row, column)
                if len(projected):
                    value += load_vector(d_aggregated, receivers[start + row], column)
                if len(norm):
                    accumulate_vector(
                        d_norm, 0, column, value * load_vector(last_output, row, column)
                    )
                    accumulate_vector(d_norm, 1, column, value)
                    value = value * load_vector(norm, 0, column)
                store_vector(gradient, row, column, value)
        if len(norm):
            normalize_rows_backward(gradient, scale, last_output)
        # Each layer's input is overwritten by its gradient.
        for layer_index in range(layer_count - 1, 0, -1):
            source = outputs[layer_index - 1, :row_count, : layout[layer_index - 1, 2]]
            d_layer = get_matrix(d_packed, layout, layer_index)
            sparse_matmul(d_layer, source.T, gradient, ADD, queue)
            add_bias_gradient(d_layer, gradient)
            layer = get_matrix(transposed[0], transposed[1], layer_index)
            _multiply_matrices(
                source, gradient, layer, RELU_GRADIENT, layer_index + 1 < layer_count, queue
            )
            gradient = source
        add_bias_gradient(d_first_layer, gradient)
        layer = get_matrix(transposed[0], transposed[1], first_layer_index)
        for input_index in range(2 if len(extra_inputs) else 1):
            operand, d_operand = (extra_inputs, d_extra_inputs) if input_index else (rows, d_rows)
            input_offset, mode = input_index * rows.shape[1], SET
            if is_transposed:
                d_weights = d_first_transposed[:, input_offset : input_offset + operand.shape[1]]
                # The row stride of `scratch` is an odd number of cache lines.
                copy_rows(scratch[:row_count, : operand.shape[1]], operand[start:stop])
                sparse_matmul(d_weights, gradient.T, scratch, ADD, queue)
            else:
                matmul(d_first_layer[input_offset:], operand[start:stop].T, gradient, ADD)
            if len(d_operand):
                if not input_index and (len(projected) or len(extra_inputs)):
                    mode = ADD
                    copy_rows(d_operand[start:stop], d_out[start:stop])
                _multiply_matrices(
                    d_operand[start:stop],
                    gradient,
                    layer[:, input_offset:],
                    mode,
                    layer_count > 1,
                    queue,
                )
        if len(projected):
            for row in range(row_count):
                receiver, sender = receivers[start + row], senders[start + row]
                for column in range(0, gradient.shape[1], LANES):
                    value = load_vector(gradient, row, column)
                    accumulate_vector(d_projected, receiver, column, value)
                    accumulate_vector(d_projected, sender, gradient.shape[1] + column, value)
    for column in range(len(d_first_transposed)):
        for row in range(d_first_transposed.shape[1]):
            d_first_layer[row, column] += d_first_transposed[column, row]


@compile_kernel(inner=True, any_layout=True)
def _multiply_matrices(
    out: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    mode: int,
    is_sparse: bool,
    queue: np.ndarray,
) -> None:
    if is_sparse:
        sparse_matmul(out, left, right, mode, queue)
    else:
        matmul(out, left, right, mode)
