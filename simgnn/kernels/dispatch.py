"""The one choice between numba kernels and torch. Tensors become NumPy views only below it."""

import ctypes
import math

import numpy as np
import torch
from torch import Tensor

from simgnn.kernels.cpu.gemm import CACHE_LINE_BYTES
from simgnn.kernels.edges import Edges

EdgeIndices = tuple[np.ndarray, np.ndarray, np.ndarray]

_DTYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}


def has_cpu_kernel(tensor: Tensor) -> bool:
    """Return whether searches on `tensor` run in numba. They have no gradients to lose."""
    return tensor.is_cpu


def is_fusable(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in _DTYPES


def should_fuse_forward(fused: bool, *inputs: Tensor) -> bool:
    """Return whether to run a forward-only CPU kernel instead of its torch reference."""
    return fused and inputs[0].is_cpu and not any(tensor.requires_grad for tensor in inputs)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Return a contiguous array: a view of `tensor` if possible, and otherwise a copy."""
    return np.ascontiguousarray(tensor.numpy(force=True))


def allocate_tensor(like: Tensor, *shape: int) -> Tensor:
    """Return an uninitialized tensor in the dtype of `like`, aligned to a cache line.

    NumPy allocates it. glibc cannot reuse a just-freed block for one of torch's aligned allocations
    of the same size, so those keep landing in uncached memory. NumPy also requests huge pages.
    """
    return torch.from_numpy(allocate_array(_DTYPES[like.dtype], *shape))


def allocate_array(dtype: np.dtype, *shape: int) -> np.ndarray:
    buffer = np.empty(dtype.itemsize * math.prod(shape) + CACHE_LINE_BYTES, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))  # faster than `buffer.ctypes`
    return np.ndarray(shape, dtype, buffer, -address % CACHE_LINE_BYTES)


def get_edge_arrays(edges: Edges) -> EdgeIndices:
    """Return the senders, receivers and row offsets of `edges`, as the CPU kernels take them."""
    arrays = edges.arrays
    return arrays.senders, arrays.receivers, arrays.row_offsets
