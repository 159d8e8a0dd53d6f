"""Read the arrays that XDMF's DataItem elements describe."""

import ast
import math
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import h5py
import numpy as np

from simgnn.data import hdf5
from simgnn.errors import InputError
from simgnn.formats.assembly.raw_frame import check_header_count
from simgnn.formats.xdmf.document import XdmfDocument, get_keyword

_MAX_OPEN_FILES = 32
_MAX_NESTED_ITEMS = 256  # in one array; a cycle of references has no bound
_NUMBER_TYPES = {"float": "f", "int": "i", "uint": "u", "char": "i", "uchar": "u", "short": "i"}
_OPERATORS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    "JOIN": lambda *arrays: np.column_stack([array.ravel() for array in arrays]),
    "ABS": lambda array: np.abs(array),
    "SQRT": lambda array: np.sqrt(array),
}


def parse_shape(element: Element, *names: str) -> list[int]:
    """Return the sizes in the first of the attributes `names`, slowest axis first."""
    text = get_keyword(element, *names)
    if not re.fullmatch(r"(\s*\d{1,30}\b){0,8}", text):
        raise InputError(f"A {element.tag} has the invalid {names[0]} '{text}'.")
    return [int(size) for size in text.split()]


def check_item_size(item: Element) -> None:
    """Raise if the DataItem `item` is larger than a tensor on the largest mesh."""
    check_header_count("A DataItem", math.prod(parse_shape(item, "Dimensions")) // 9, "values")


class ArrayReader(ExitStack):
    """Reads DataItems, and keeps their HDF5 files open until it exits."""

    def __init__(self, document: XdmfDocument) -> None:
        super().__init__()
        self.document, self._files, self._item_count = document, dict[Path, h5py.Group](), 0

    def read_items(self, element: Element) -> list[np.ndarray]:
        """Return the arrays of the DataItems of `element`, which must have one."""
        arrays = []
        for item in self.document.get_children(element, "DataItem"):
            self._item_count = 0
            arrays.append(self._read_item(item))
        if not arrays:
            raise InputError(f"A {element.tag} has no DataItem.")
        return arrays

    def _read_item(self, item: Element) -> np.ndarray:
        shape, source = parse_shape(item, "Dimensions"), self._open_item(item)
        values = np.atleast_1d(source[()])
        if values.dtype.kind not in "biuf":
            raise InputError(f"A DataItem has the dtype {values.dtype}, which is not numeric.")
        if shape and values.size != math.prod(shape):
            name = getattr(source, "name", "A DataItem")
            raise InputError(f"{name} has {values.size} values, but is declared with size {shape}.")
        return values.astype(values.dtype.newbyteorder("="), copy=False).reshape(
            shape or values.shape
        )

    def _open_item(self, item: Element) -> Any:
        """Return an array, or an HDF5 dataset or a memory map that is read when it is indexed."""
        shape, kind = parse_shape(item, "Dimensions"), get_keyword(item, "ItemType", "Type")
        check_item_size(item)
        self._item_count += 1
        if self._item_count > _MAX_NESTED_ITEMS:
            raise InputError("A DataItem has a cycle of references.")
        children = self.document.get_children(item, "DataItem")
        if kind == "function":
            return _evaluate_function(item.get("Function", ""), [*map(self._read_item, children)])
        if kind == "hyperslab" and len(children) == 2:
            return self._read_hyperslab(*children)
        if children:
            raise InputError(f"A DataItem of ItemType '{kind}' is not supported.")
        storage = get_keyword(item, "Format", default="xml")
        if storage == "hdf":
            file, name = self.document.locate_heavy_data(item)
            return hdf5.get_dataset(self._open_file(file), name)
        number_type = get_keyword(item, "NumberType", "DataType", default="float")
        if storage not in ("xml", "binary") or number_type not in _NUMBER_TYPES:
            raise InputError(
                f"A DataItem of Format '{storage}' and type '{number_type}' is not supported."
            )
        code = _NUMBER_TYPES[number_type]
        if storage == "xml":
            values = np.array(self.document.read_text(item).replace(",", " ").split(), np.float64)
            return values if code == "f" or (values % 1).any() else values.astype(np.int64)
        size = {"char": "1", "uchar": "1", "short": "2"}.get(number_type) or item.get(
            "Precision", "4"
        )
        order = {"big": ">", "little": "<"}.get(get_keyword(item, "Endian"), "=")
        file = self.document.locate_heavy_data(item)[0]
        if not file.is_file():
            raise InputError(f"{file} does not exist.")
        if item.get("Compression", "Raw").lower() != "raw":
            raise InputError(f"{file} is compressed binary data, which is not supported.")
        dtype, offset = f"{order}{code}{int(size)}", sum(parse_shape(item, "Seek"))
        return np.memmap(file, dtype, "r", offset, tuple(shape) or None).view(np.ndarray)

    def _read_hyperslab(self, selection: Element, item: Element) -> np.ndarray:
        source, shape = self._open_item(item), parse_shape(item, "Dimensions")
        limits = self._read_item(selection).astype(np.int64).reshape(3, -1).T.tolist()
        # An appended dataset outgrows the shape in earlier steps, so only its rank is checked.
        if source.ndim != len(limits):
            source = source[()].reshape(shape)
        if any(start < 0 or stride < 1 or count < 1 for start, stride, count in limits):
            raise InputError(f"A HyperSlab has the invalid start, stride and count {limits}.")
        return source[tuple(slice(a, a + stride * count, stride) for a, stride, count in limits)]

    def _open_file(self, path: Path) -> h5py.Group:
        if path not in self._files:
            if len(self._files) >= _MAX_OPEN_FILES:
                self.close()
                self._files.clear()
            if not path.is_file():
                raise InputError(f"{path} does not exist.")
            self._files[path] = self.enter_context(h5py.File(path, "r"))
        return self._files[path]


def _evaluate_function(expression: str, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Interpret arithmetic and `_OPERATORS` on `arrays`, which are named `$0`, `$1` and so on."""
    variables = {f"_{index}": array for index, array in enumerate(arrays)}
    error = InputError(f"The DataItem Function '{expression[:80]}' is not supported.")

    def evaluate_node(node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if name in variables:
                return variables[name]
            case ast.Constant(int() | float() as number):
                return np.float64(number)
            case ast.BinOp(left, symbol, right) if type(symbol) in _OPERATORS:
                operands = [np.squeeze(evaluate_node(side)) for side in (left, right)]
                return _OPERATORS[type(symbol)](*operands)
            case ast.UnaryOp(symbol, operand) if type(symbol) in _OPERATORS:
                return _OPERATORS[type(symbol)](evaluate_node(operand))
            case ast.Call(ast.Name(name), arguments) if name.upper() in _OPERATORS:
                return _OPERATORS[name.upper()](*map(evaluate_node, arguments))
        raise error

    try:
        tree = ast.parse(expression.strip().replace("$", "_"), mode="eval")
        return np.asarray(evaluate_node(tree.body))
    except SyntaxError, RecursionError:
        raise error from None
