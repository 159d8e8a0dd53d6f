"""The minimum-image convention for compiled kernels. `box.py` has it for arrays and tensors."""

import numpy as np

from simgnn.jit import compile_kernel


@compile_kernel(inline="always")
def wrap_offset(offset: float, period: float) -> float:
    """Reduce `offset` to the nearest periodic image. `period` is 0 on an open axis."""
    if period and abs(offset) > period / 2:
        return offset - period * np.rint(offset / period)
    return offset
