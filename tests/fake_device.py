"""A fake accelerator for machines without one. Importing this module registers it.

Its tensors store their values on the host, but like GPU tensors they have no NumPy view and cannot
be mixed with host tensors. `COPY_SIZES` records the element count of each copy to or from the host.
`SCALAR_READS` records each operator that returns a Python scalar, as `item()` and `bool()` do.
"""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("fakedevice")
DEVICE, CPU, aten = torch.device("fakedevice", 0), torch.device("cpu"), torch.ops.aten
COPY_SIZES, SCALAR_READS = [], []


class FakeDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = host.shape, host.stride(), host.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=DEVICE)
        tensor.host = host
        return tensor

    data = property(torch.Tensor.detach, lambda self, other: setattr(self, "host", other.host))

    def __repr__(self):
        return f"FakeDeviceTensor({self.host})"

    # torch implements the next two for GPU tensors, but not for subclasses.
    def __format__(self, format_spec):
        return format(self.item(), format_spec) if self.ndim == 0 else repr(self)

    def numpy(self, *, force=False):
        return self.detach().cpu().numpy() if force else super().numpy()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return run_on_host(function, *args, **(kwargs or {}))


def map_leaves(function, value):
    """Apply `function` within lists and tuples. torch's pytree takes longer than most operators."""
    if isinstance(value, list | tuple):
        return [map_leaves(function, item) for item in value]
    return function(value)


def run_on_host(function, *args, **kwargs):
    host_tensors = []

    def unwrap_tensor(leaf):
        if type(leaf) is torch.Tensor and leaf.ndim:
            host_tensors.append(leaf)
        return leaf.host if isinstance(leaf, FakeDeviceTensor) else leaf

    def wrap_tensor(leaf):
        return FakeDeviceTensor(leaf) if torch.is_tensor(leaf) and not copies_to_host else leaf

    host_args = map_leaves(unwrap_tensor, args)
    host_kwargs = {name: map_leaves(unwrap_tensor, value) for name, value in kwargs.items()}
    copies_to_host = kwargs.get("device") == CPU
    if function is aten.copy_.default or function is aten._to_copy.default:
        COPY_SIZES.extend([args[0].numel()] * bool(host_tensors or copies_to_host))
    elif host_tensors:
        raise RuntimeError(f"{function} received both host and device tensors")
    if kwargs.get("device") is not None:
        host_kwargs["device"] = CPU
    result = function(*host_args, **host_kwargs)
    if isinstance(result, bool | int | float | complex):
        SCALAR_READS.append(function)
    if "out" in kwargs:
        return FakeDeviceTensor(result)
    if function._schema.is_mutable:
        return args[0]
    wrapped = map_leaves(wrap_tensor, result)
    return tuple(wrapped) if isinstance(result, tuple) else wrapped


LIBRARY = torch.library.Library("aten", "IMPL")
for factory in (
    aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step,
    aten.arange.start, aten.arange.default, aten.eye.default,
):  # fmt: skip
    LIBRARY.impl(
        factory,
        lambda *args, factory=factory, **kwargs: run_on_host(factory, *args, **kwargs),
        "PrivateUse1",
    )
