"""The kernels of `kernels.gated_block`, whose docstring defines the notation."""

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
    add_layer_gradient,
    allocate_aligned,
    copy_rows,
    matmul,
    normalize_rows,
    normalize_rows_backward,
    set_zero,
)
from simgnn.kernels.cpu.simd import (
    LANES,
    accumulate_vector,
    load_vector,
    store_vector,
    where_positive,
)

_EDGE_TILE_ROWS = 48


@compile_kernel(parallel=True)
def forward(
    node_bounds: np.ndarray,  # [threads + 1] partitions with equal node counts
    work_bounds: np.ndarray,  # [threads + 1] partitions with equal node and edge cost
    edges: tuple,
    latent: np.ndarray,
    edge_latent: np.ndarray,
    layers: tuple,
    activations: tuple,
    out: np.ndarray,
) -> None:
    for partition in prange(len(node_bounds) - 1):
        _project_nodes(
            node_bounds[partition], node_bounds[partition + 1], latent, layers[0], activations
        )
    for partition in prange(len(work_bounds) - 1):
        _update_nodes(
            work_bounds[partition],
            work_bounds[partition + 1],
            edges,
            latent,
            edge_latent,
            layers,
            activations,
            out,
        )


@compile_kernel(inner=True)
def _project_nodes(
    partition_start: int,
    partition_stop: int,
    latent: np.ndarray,
    node_projection: np.ndarray,
    activations: tuple,
) -> None:
    concatenated, scale, projected, _ = activations
    for start in range(partition_start, partition_stop, TILE_ROWS):
        stop = min(start + TILE_ROWS, partition_stop)
        normalized = concatenated[start:stop, : latent.shape[1]]
        normalize_rows(normalized, scale[start:stop], latent[start:stop])
        matmul(projected[start:stop], normalized, node_projection, BIAS)


@compile_kernel(inner=True)
def _update_nodes(
    partition_start: int,
    partition_stop: int,
    edges: tuple,
    latent: np.ndarray,
    edge_latent: np.ndarray,
    layers: tuple,
    activations: tuple,
    out: np.ndarray,
) -> None:
    senders, receivers, row_offsets = edges
    _, edge_projection, update_hidden, update_output = layers
    concatenated, _, projected, hidden = activations
    width, message_width = latent.shape[1], projected.shape[1] // 2
    edge_terms = allocate_aligned(latent, _EDGE_TILE_ROWS, 2 * message_width)  # [A e, B e]
    for start in range(partition_start, partition_stop, TILE_ROWS):
        stop = min(start + TILE_ROWS, partition_stop)
        set_zero(concatenated[start:stop, width:])
        for edge_start in range(row_offsets[start], row_offsets[stop], _EDGE_TILE_ROWS):
            edge_count = min(_EDGE_TILE_ROWS, row_offsets[stop] - edge_start)
            matmul(
                edge_terms, edge_latent[edge_start : edge_start + edge_count], edge_projection, SET
            )
            for row in range(edge_count):
                receiver, sender = receivers[edge_start + row], senders[edge_start + row]
                for column in range(0, message_width, LANES):
                    pre_activation = load_vector(edge_terms, row, column)
                    pre_activation += load_vector(projected, receiver, column)
                    pre_activation += load_vector(projected, sender, message_width + column)
                    gated = where_positive(pre_activation, pre_activation) * load_vector(
                        edge_terms, row, message_width + column
                    )
                    accumulate_vector(concatenated, receiver, width + column, gated)
        matmul(hidden[start:stop], concatenated[start:stop], update_hidden, BIAS | RELU)
        copy_rows(out[start:stop], latent[start:stop])
        matmul(out[start:stop], hidden[start:stop], update_output, BIAS | ADD)


@compile_kernel(parallel=True)
def backward(
    node_bounds: np.ndarray,
    work_bounds: np.ndarray,
    edges: tuple,
    d_out: np.ndarray,
    edge_latent: np.ndarray,
    edge_projection: np.ndarray,
    transposed: tuple,
    activations: tuple,
    d_latent: np.ndarray,
    d_edge_latent: np.ndarray,
    d_projected: np.ndarray,
    d_sender_terms: np.ndarray,  # [threads, nodes, message]
    d_layers: tuple,  # each [threads, ...]
) -> None:
    for partition in prange(len(work_bounds) - 1):
        _update_nodes_backward(
            work_bounds[partition], work_bounds[partition + 1], edges, d_out, edge_latent,
            edge_projection, transposed, activations,
            d_latent, d_edge_latent, d_projected, d_sender_terms[partition],
            d_layers[1][partition], d_layers[2][partition], d_layers[3][partition],
        )  # fmt: skip
    for partition in prange(len(node_bounds) - 1):
        _project_nodes_backward(
            node_bounds[partition], node_bounds[partition + 1], d_out, transposed[0], activations,
            d_latent, d_projected, d_sender_terms, d_layers[0][partition],
        )  # fmt: skip


@compile_kernel(inner=True)
def _update_nodes_backward(
    partition_start: int,
    partition_stop: int,
    edges: tuple,
    d_out: np.ndarray,
    edge_latent: np.ndarray,
    edge_projection: np.ndarray,
    transposed: tuple,
    activations: tuple,
    d_normalized: np.ndarray,  # [nodes, width] output: the gradient of x through the MLP
    d_edge_latent: np.ndarray,
    d_projected: np.ndarray,  # [nodes, 2 message] output: the receiver half
    d_sender_terms: np.ndarray,  # [nodes, message]
    d_edge_projection: np.ndarray,
    d_update_hidden: np.ndarray,
    d_update_output: np.ndarray,
) -> None:
    senders, receivers, row_offsets = edges
    _, edge_projection_t, update_hidden_t, update_output_t = transposed
    concatenated, _, projected, hidden = activations
    width, message_width = d_out.shape[1], projected.shape[1] // 2
    edge_terms = allocate_aligned(d_out, _EDGE_TILE_ROWS, 2 * message_width)
    d_hidden = allocate_aligned(d_out, TILE_ROWS, hidden.shape[1])
    d_aggregated = allocate_aligned(d_out, TILE_ROWS, message_width)
    set_zero(d_sender_terms)
    for start in range(partition_start, partition_stop, TILE_ROWS):
        stop = min(start + TILE_ROWS, partition_stop)
        d_hidden_tile = d_hidden[: stop - start]
        add_layer_gradient(d_update_output, hidden[start:stop], d_out[start:stop])
        copy_rows(d_hidden_tile, hidden[start:stop])
        matmul(d_hidden_tile, d_out[start:stop], update_output_t, RELU_GRADIENT)
        add_layer_gradient(d_update_hidden, concatenated[start:stop], d_hidden_tile)
        matmul(d_normalized[start:stop], d_hidden_tile, update_hidden_t, SET)
        matmul(d_aggregated, d_hidden_tile, update_hidden_t[:, width:], SET)
        set_zero(d_projected[start:stop, :message_width])
        for edge_start in range(row_offsets[start], row_offsets[stop], _EDGE_TILE_ROWS):
            edge_count = min(_EDGE_TILE_ROWS, row_offsets[stop] - edge_start)
            inputs = edge_latent[edge_start : edge_start + edge_count]
            matmul(edge_terms, inputs, edge_projection, SET)
            for row in range(edge_count):  # each term is overwritten by its gradient
                receiver, sender = receivers[edge_start + row], senders[edge_start + row]
                for column in range(0, message_width, LANES):
                    pre_activation = load_vector(edge_terms, row, column)
                    pre_activation += load_vector(projected, receiver, column)
                    pre_activation += load_vector(projected, sender, message_width + column)
                    d_gated = where_positive(
                        pre_activation, load_vector(d_aggregated, receiver - start, column)
                    )
                    d_pre_activation = d_gated * load_vector(
                        edge_terms, row, message_width + column
                    )
                    store_vector(edge_terms, row, column, d_pre_activation)
                    store_vector(edge_terms, row, message_width + column, d_gated * pre_activation)
                    accumulate_vector(d_projected, receiver, column, d_pre_activation)
                    accumulate_vector(d_sender_terms, sender, column, d_pre_activation)
            matmul(d_edge_projection, inputs.T, edge_terms, ADD)
            matmul(
                d_edge_latent[edge_start : edge_start + edge_count],
                edge_terms[:edge_count],
                edge_projection_t,
                SET,
            )


@compile_kernel(inner=True)
def _project_nodes_backward(
    partition_start: int,
    partition_stop: int,
    d_out: np.ndarray,
    node_projection_t: np.ndarray,
    activations: tuple,
    d_latent: np.ndarray,
    d_projected: np.ndarray,
    d_sender_terms: np.ndarray,
    d_node_projection: np.ndarray,
) -> None:
    concatenated, scale, _, _ = activations
    width, message_width = d_out.shape[1], d_sender_terms.shape[2]
    for start in range(partition_start, partition_stop, TILE_ROWS):
        stop = min(start + TILE_ROWS, partition_stop)
        copy_rows(d_projected[start:stop, message_width:], d_sender_terms[0, start:stop])
        for partition in range(1, len(d_sender_terms)):
            d_partial = d_sender_terms[partition]
            for node in range(start, stop):
                for column in range(0, message_width, LANES):
                    accumulate_vector(
                        d_projected,
                        node,
                        message_width + column,
                        load_vector(d_partial, node, column),
                    )
        normalized = concatenated[start:stop, :width]
        add_layer_gradient(d_node_projection, normalized, d_projected[start:stop])
        matmul(d_latent[start:stop], d_projected[start:stop], node_projection_t, ADD)
        normalize_rows_backward(d_latent[start:stop], scale[start:stop], normalized)
        for node in range(start, stop):
            for column in range(0, width, LANES):
                accumulate_vector(d_latent, node, column, load_vector(d_out, node, column))
