"""Load pickles of primitive values and NumPy arrays without calling any function they reference.

Each global on the allowlist resolves to a stub that only records its arguments, and the arrays are
then built from their bytes. NumPy's own unpickling does not validate its input sufficiently.
"""

import io
import math
import pickle
import pickletools
import re
from typing import IO, Any, cast

import numpy as np

from simgnn.errors import InputError

_MAX_DEPTH = 20
_MIN_SKIPPED_BYTES = 2**20
_ALLOWED_DTYPE = re.compile(r"[biuf][1248]|[SU]\d{1,4}|O[48]")


class _RecordedCall:
    arguments: tuple = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _make_stub_class(name: str) -> type:
    """Create a new class for each lookup, so that a pickle's mutations of it do not persist."""
    return type(name, (_RecordedCall,), {})


_ALLOWED_GLOBALS = {
    ("numpy.core.multiarray", "_reconstruct"): "array",
    ("numpy.core.multiarray", "scalar"): "scalar",
    ("numpy.core.numeric", "_frombuffer"): "buffer",
    ("numpy", "ndarray"): "ignored",
    ("numpy", "dtype"): "dtype",
    ("_codecs", "encode"): "bytes",
    ("__builtin__", "bytes"): "bytes",
    # CB-Geo stores its loss as a tensor, which is not used.
    ("torch._utils", "_rebuild_tensor_v2"): "ignored",
    ("torch.storage", "_load_from_bytes"): "ignored",
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        stub_name = _ALLOWED_GLOBALS.get((module.replace("._core", ".core"), name))
        if stub_name is None:
            raise InputError(
                f"The pickle references {module[:80]}.{name[:80]}, but only primitive values and "
                "NumPy arrays are allowed."
            )
        return _make_stub_class(stub_name)


class _SkippingReader:
    """A file wrapper that seeks past large reads, for a pass that needs only their length."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self.file, self.size, self.readline = file, size, file.readline

    def read(self, count: int) -> bytes:
        if count < _MIN_SKIPPED_BYTES:
            return self.file.read(count)
        if count > self.size - self.file.tell():
            return b""
        self.file.seek(count, io.SEEK_CUR)
        return bytes(count)  # zero pages are not allocated until written


def load_pickle(file: IO[bytes]) -> Any:
    size = file.seek(0, io.SEEK_END)
    try:
        file.seek(0)
        reader = cast(IO[bytes], _SkippingReader(file, size))
        # Check each declared length and memo index against `size` before it is used to allocate.
        for code, argument, _ in pickletools.genops(reader):
            is_size_argument = code.name.endswith("PUT") or code.name == "FRAME"
            if is_size_argument and not 0 <= (argument or 0) <= size:
                raise ValueError(f"{code.name} {argument} is out of range")
        file.seek(0)
        stub_tree = _RestrictedUnpickler(file, encoding="latin1").load()
        return _ValueBuilder(size).build_value(stub_tree, 0)
    except InputError:
        raise
    except Exception as error:  # the pickle module does not document its exception types
        raise InputError(f"The pickle is corrupt: {str(error)[:200]}.") from None


class _ValueBuilder:
    def __init__(self, size: int) -> None:
        # Shared references could otherwise expand exponentially.
        self.remaining_value_count = 16 * size + 1000

    def build_value(self, value: Any, depth: int) -> Any:
        self.remaining_value_count -= 1
        if depth > _MAX_DEPTH or self.remaining_value_count < 0:
            raise ValueError("it is nested too deeply or is self-referential")
        if isinstance(value, list | tuple):
            return [self.build_value(item, depth + 1) for item in value]
        if isinstance(value, dict):
            return {str(key): self.build_value(item, depth + 1) for key, item in value.items()}
        if not isinstance(value, _RecordedCall):
            return None if isinstance(value, type) else value
        stub_name = type(value).__name__
        if stub_name == "scalar":
            return self._build_array(
                value.arguments[1], value.arguments[0], (), False, depth
            ).item()
        if stub_name == "buffer":
            buffer, dtype, shape, order = value.arguments[:4]
            return self._build_array(buffer, dtype, shape, order == "F", depth)
        if stub_name == "array":
            shape, dtype, is_fortran_order, buffer = value.state[-4:]
            return self._build_array(buffer, dtype, shape, is_fortran_order, depth)
        return None

    def _build_array(
        self, buffer: Any, dtype: Any, shape: Any, is_fortran_order: bool, depth: int
    ) -> np.ndarray:
        code, order = dtype.arguments[0], dtype.state[1]
        if not _ALLOWED_DTYPE.fullmatch(code) or order not in ("<", ">", "|", "="):
            raise InputError(f"The pickle has an array of the unsupported dtype {str(code)[:40]}.")
        if code.startswith("O"):
            values = np.fromiter(
                (self.build_value(item, depth + 1) for item in list(buffer)), object
            )
        else:
            buffer = (buffer.arguments or ("",))[0] if isinstance(buffer, _RecordedCall) else buffer
            values = np.frombuffer(
                buffer.encode("latin1") if isinstance(buffer, str) else buffer, order + code
            )
        self.remaining_value_count -= values.size
        if values.size != math.prod(shape):
            raise ValueError("an array's shape does not match its data")
        return values.reshape(shape, order="F" if is_fortran_order else "C").copy()
