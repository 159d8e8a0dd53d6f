"""Normalization and range compression of network inputs."""

import numpy as np
from torch import Tensor

from simgnn.jit import compile_kernel
from simgnn.kernels.dispatch import allocate_tensor, is_fusable, to_numpy

COMPRESSION_THRESHOLD = 2.0


def compress_range(values: Tensor) -> Tensor:
    """Compress `values`: nearly the identity when small, and like a square root when large.

    An impact is tens of standard deviations, and a gated message is a product of two functions of
    its edge. The compression keeps the response to an impact approximately linear.
    """
    return values * (1 + values.abs() / COMPRESSION_THRESHOLD).rsqrt()


def normalize_inputs(
    rows: Tensor,  # [rows, channels]
    mean: Tensor,  # [channels]
    scale: Tensor,  # [channels]
    fused: bool = True,
) -> Tensor:  # [rows, channels]
    """Return `compress_range((rows - mean) * scale)`."""
    if not (fused and is_fusable(rows)) or rows.requires_grad:
        return compress_range((rows - mean) * scale)
    out = allocate_tensor(rows, *rows.shape)
    # `mean` and `scale` are tiled to a multiple of the SIMD width.
    _normalize_values(
        to_numpy(rows).ravel(),
        *(np.tile(to_numpy(statistic), 64) for statistic in (mean, scale)),
        out.numpy().ravel(),
    )
    return out


@compile_kernel()
def _normalize_values(
    values: np.ndarray, mean: np.ndarray, scale: np.ndarray, out: np.ndarray
) -> None:
    one, inverse_threshold = values.dtype.type(1), values.dtype.type(1 / COMPRESSION_THRESHOLD)
    for start in range(0, len(values), len(mean)):
        chunk, out_chunk = values[start : start + len(mean)], out[start : start + len(mean)]
        for k in range(len(chunk)):
            scaled = (chunk[k] - mean[k]) * scale[k]
            out_chunk[k] = scaled / np.sqrt(one + abs(scaled) * inverse_threshold)
