"""VTK data sets as NumPy arrays, with their cells still in VTK's types."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyvista
from scipy import sparse

from simgnn.errors import InputError, make_unknown_name_error
from simgnn.formats.assembly.columns import find_name
from simgnn.formats.vtk.index import strip_numbers
from simgnn.formats.vtk.topology import POINT_CELL_TYPES

DEGREES = "vtkHigherOrderDegrees"  # the key in `Block.cell_data` of each cell's polynomial degrees
# Of the arrays that VTK's filters add, and those that mark ghosts.
INTERNAL_PREFIXES = ("vtk", "original_ids", "avtGhost", "ghostRank")
_TIME_NAMES = ("timevalue", "time")  # in field data
_GENERIC_NAME = re.compile(r"(block|piece|part|partition|rank|proc\w*|data ?set)?", re.IGNORECASE)


@dataclass(frozen=True)
class Ragged:
    """Rows of indices that differ in length, such as the nodes of each cell."""

    sizes: np.ndarray  # [rows]
    values: np.ndarray  # [sum of sizes]

    @classmethod
    def create_empty(cls, row_count: int = 0) -> Ragged:
        return cls(np.zeros(row_count, np.int64), np.zeros(0, np.int64))

    @classmethod
    def from_vtk(cls, cell_array: Any) -> Ragged:
        arrays = cell_array.GetOffsetsArray(), cell_array.GetConnectivityArray()
        offsets, values = (np.array(pyvista.convert_array(a), np.int64) for a in arrays)
        return cls(np.diff(offsets), values)

    @classmethod
    def concatenate_tables(cls, tables: Sequence[Ragged], counts: Sequence[int]) -> Ragged:
        """Join `tables`, whose values index consecutive ranges of lengths `counts`."""
        starts = np.cumsum([0, *counts[:-1]])
        values = [table.values + start for table, start in zip(tables, starts, strict=True)]
        return cls(np.concatenate([table.sizes for table in tables]), np.concatenate(values))

    @property
    def offsets(self) -> np.ndarray:  # [rows + 1]
        return np.append(0, np.cumsum(self.sizes))

    def select_rows(self, mask: np.ndarray) -> Ragged:  # [rows] bool
        return Ragged(self.sizes[mask], self.values[mask.repeat(self.sizes)])

    def map_values(self, table: np.ndarray) -> Ragged:
        return Ragged(self.sizes, table[self.values])

    def to_matrix(self, column_count: int) -> sparse.csr_array:  # [rows, columns] incidence
        shape = len(self.sizes), column_count
        return sparse.csr_array((np.ones(len(self.values)), self.values, self.offsets), shape)

    def to_vtk(self) -> Any:
        return pyvista.CellArray.from_arrays(self.offsets, self.values, deep=True)


@dataclass(frozen=True, eq=False)
class Block:
    """One data set of a frame. Particles have no cells."""

    points: np.ndarray  # [nodes, 3]
    cells: Ragged = field(default_factory=Ragged.create_empty)
    types: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))  # [cells] VTK's
    point_data: dict[str, np.ndarray] = field(default_factory=dict)  # each [nodes, ...]
    cell_data: dict[str, np.ndarray] = field(default_factory=dict)  # each [cells, ...]
    path: tuple[str, ...] = ()  # the names of the enclosing blocks, and its own
    time: float | None = None
    notes: tuple[str, ...] = ()
    faces: Ragged = field(default_factory=Ragged.create_empty)  # the nodes of the polyhedra's faces
    cell_faces: Ragged | None = None  # each cell's rows of `faces`
    has_seams: bool = False  # it is made of pieces that each have a copy of the nodes they share

    @property
    def name(self) -> str:
        """The part that the block belongs to. Names that differ only in numbers are one part."""
        names = (strip_numbers(name) for name in self.path[::-1])
        return next((name for name in names if not _GENERIC_NAME.fullmatch(name)), "")

    @property
    def array_names(self) -> frozenset[str]:
        """The names of the solver's arrays."""
        names = (*self.point_data, *self.cell_data)
        return frozenset(name for name in names if not name.startswith(INTERNAL_PREFIXES))

    @property
    def dim(self) -> int:
        return max((pyvista.CellType(k).dimension for k in np.unique(self.types)), default=0)

    def select_cells(self, mask: np.ndarray) -> Block:  # [cells] bool
        if mask.all():
            return self
        return replace(
            self,
            cells=self.cells.select_rows(mask),
            types=self.types[mask],
            cell_data={name: values[mask] for name, values in self.cell_data.items()},
            cell_faces=self.cell_faces and self.cell_faces.select_rows(mask),
        )

    def build_grid(self) -> pyvista.UnstructuredGrid:
        """Return the points and cells, without the arrays."""
        grid: Any = pyvista.UnstructuredGrid()
        grid.points = self.points
        arrays = pyvista.convert_array(self.types.astype(np.uint8), deep=True), self.cells.to_vtk()
        if self.cell_faces is None:
            grid.SetCells(*arrays)
        else:
            grid.SetPolyhedralCells(*arrays, self.cell_faces.to_vtk(), self.faces.to_vtk())
        if DEGREES in self.cell_data:
            degrees = pyvista.convert_array(self.cell_data[DEGREES], DEGREES, deep=True)
            grid.GetCellData().SetHigherOrderDegrees(degrees)
        return grid


def normalize_block(label: str, block: Block) -> Block:
    """Validate `block`, and remove its vertex cells. Particles take the data of their cells."""
    node_count, cells = len(block.points), block.cells
    for table, count in ((cells, node_count), (block.faces, node_count)):
        if (table.sizes < 0).any() or table.sizes.sum() != len(table.values):
            raise InputError(f"{label} has cell offsets that do not match its connectivity.")
        if len(table.values) and not 0 <= table.values.min() <= table.values.max() < count:
            raise InputError(f"{label} has a cell with a node index outside 0 to {count - 1}.")
    for arrays, count, unit in (
        ({"cell types": block.types} | block.cell_data, len(cells.sizes), "cells"),
        (block.point_data, node_count, "nodes"),
    ):
        for name, values in arrays.items():
            if len(values) != count:
                raise InputError(
                    f"{label} has {count} {unit}, but {len(values)} values of '{name}'."
                )
    is_vertex = np.isin(block.types, POINT_CELL_TYPES)
    if not is_vertex.all() or not len(is_vertex):
        return block.select_cells(~is_vertex)
    owners = np.zeros(node_count, np.int64)
    owners[cells.values] = np.arange(len(cells.sizes)).repeat(cells.sizes)
    point_data, notes = dict(block.point_data), list(block.notes)
    for name, values in block.cell_data.items():
        if name not in point_data:
            point_data[name] = values[owners]
        elif name == "vtkGhostType":
            point_data[name] = point_data[name] | values[owners] & 1
        elif not np.array_equal(point_data[name], values[owners]):
            notes.append(f"The cell array '{name}' is left out, since a node array has its name.")
    return Block(
        block.points, point_data=point_data, path=block.path, time=block.time, notes=(*notes,)
    )


def read_blocks(label: str, data: Any, path: tuple[str, ...] = ()) -> Iterator[Block]:
    """Yield the leaves of the VTK data object `data`. An absent leaf is an empty block."""
    data = pyvista.wrap(data)
    if data is None:
        yield Block(np.zeros((0, 3)), path=path)
    elif isinstance(data, pyvista.DataSet):
        yield _convert_data_set(label, data, path)
    elif isinstance(data, pyvista.MultiBlock | pyvista.PartitionedDataSet):
        names = data.keys() if isinstance(data, pyvista.MultiBlock) else [""] * len(data)
        time, notes = read_field_data(data)
        for index, name in enumerate(names):
            for block in read_blocks(label, data[index], (*path, name or "")):
                block_time = time if block.time is None else block.time
                yield replace(block, time=block_time, notes=block.notes + notes)
    else:
        raise InputError(f"A {type(data).__name__} contains neither particles nor a mesh.")


def select_part(blocks: Sequence[Block], part: str | None) -> Sequence[Block]:
    """Return the blocks that `part`, the setting `data.part`, names. One part needs no choice."""
    is_selected = [part in (block.name, *block.path) for block in blocks]
    names = dict.fromkeys(block.name for block in blocks)
    if part is None or all(is_selected) or (len(names) < 2 and not any(is_selected)):
        return blocks
    if not any(is_selected):
        raise make_unknown_name_error("data.part", part, filter(None, names))
    return leave_out_blocks(blocks, is_selected, f"data.part is '{part}'")


def leave_out_blocks(blocks: Sequence[Block], is_kept: Sequence[bool], reason: str) -> list[Block]:
    """Return the `blocks` for which `is_kept`, with a note that names the others."""
    pairs = list(zip(blocks, is_kept, strict=True))
    names = dict.fromkeys(b.name or "/".join(b.path) for b, keep in pairs if not keep)
    notes = (f"Blocks left out, since {reason}: {', '.join(names)}.",) if names else ()
    return [replace(block, notes=block.notes + notes) for block, keep in pairs if keep]


def read_field_data(data: Any) -> tuple[float | None, tuple[str, ...]]:
    """Return the time in the field data of `data`, and a note that names its other arrays."""
    arrays = _copy_arrays(data.GetFieldData())
    names, time = list(arrays), None
    if time_name := find_name(names, _TIME_NAMES):
        values = arrays[time_name]
        if values.size == 1 and values.dtype.kind in "iuf":
            time = float(values.item())
            names.remove(time_name)
    listing = ", ".join(name for name in names if not name.startswith(("vtk", "_PYVISTA")))
    note = f"Field data is left out, since it belongs to no node: {listing}."
    return time, (note,) if listing else ()


def _copy_arrays(field_data: Any) -> dict[str, np.ndarray]:
    arrays = {}
    for array in map(field_data.GetAbstractArray, range(field_data.GetNumberOfArrays())):
        name = array.GetName() or "unnamed"  # bytes, if it is not UTF-8
        name = name if isinstance(name, str) else name.decode("latin-1")
        is_supported = array.IsNumeric() or array.IsA("vtkStringArray")
        placeholder = np.full(array.GetNumberOfTuples(), "")  # is left out as text
        arrays[name] = np.array(pyvista.convert_array(array)) if is_supported else placeholder
    return arrays


def _convert_data_set(label: str, data: Any, path: tuple[str, ...]) -> Block:
    time, notes = read_field_data(data)
    if not data.n_points:
        return Block(np.zeros((0, 3)), path=path, time=time, notes=notes)
    grid = data if isinstance(data, pyvista.UnstructuredGrid) else data.cast_to_unstructured_grid()
    cell_data = _copy_arrays(grid.GetCellData())
    if degrees := grid.GetCellData().GetHigherOrderDegrees():
        cell_data[DEGREES] = cell_data.pop(degrees.GetName() or "unnamed")
    faces, cell_faces = grid.GetPolyhedronFaces(), grid.GetPolyhedronFaceLocations()
    has_faces = faces is not None and cell_faces is not None and faces.GetNumberOfCells()
    block = Block(
        np.array(grid.points),
        Ragged.from_vtk(grid.GetCells()) if grid.n_cells else Ragged.create_empty(),
        np.array(grid.celltypes if grid.n_cells else (), np.uint8),
        _copy_arrays(grid.GetPointData()),
        cell_data,
        path,
        time,
        notes,
        Ragged.from_vtk(faces) if has_faces else Ragged.create_empty(),
        Ragged.from_vtk(cell_faces) if has_faces else None,
    )
    return normalize_block(label, block)
