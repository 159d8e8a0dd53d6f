"""Choosing the device that a model runs on."""

import torch

from simgnn.distributed import get_process_group
from simgnn.errors import InputError


def resolve_device(name: str) -> torch.device:
    """`auto` is a CUDA device if there is one. Apple's GPUs lack float64, which positions need."""
    get_process_group()  # assigns each process its GPU
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, dtype=torch.float64, device=name)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise InputError(f"The device '{name}' is not available: {reason}") from None
    return probe.device
