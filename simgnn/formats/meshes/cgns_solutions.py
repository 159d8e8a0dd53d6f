"""The solutions and grid coordinates of a CGNS/HDF5 zone at each step.

VTK would scan all of a zone's nodes for each step, which takes quadratic time, and without
FlowSolutionPointers it would return the first solution at every step.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

import h5py
import numpy as np

from simgnn.errors import InputError
from simgnn.formats.meshes.cgns_tree import iterate_children, read_data, read_text

LOCATIONS = ("Vertex", "CellCenter")


@dataclass(frozen=True, eq=False)
class ZoneSteps:
    """The nodes of each step. A list of length 1 applies to every step."""

    solutions: list[list[h5py.Group]]
    grids: list[h5py.Group]  # empty if the mesh is static
    unread_names: list[str]

    @classmethod
    def from_zone(cls, zone: h5py.Group) -> ZoneSteps:
        all_solutions = dict(iterate_children(zone, "FlowSolution_t"))
        solutions = {
            name: node
            for name, node in all_solutions.items()
            if read_location(node) in LOCATIONS and not {"PointList", "PointRange"} & set(node)
        }
        steps = _order_solutions(solutions, _read_pointers(zone, "FlowSolution.*Pointers"))
        grid_names = [names[0] for names in _read_pointers(zone, "GridCoordinatesPointers")]
        grids = dict(iterate_children(zone, "GridCoordinates_t"))
        used_names = {name for names in steps for name in names}
        if missing_names := (used_names - set(all_solutions)) | (set(grid_names) - set(grids)):
            raise InputError(f"{zone.name} points to the absent node '{min(missing_names)}'.")
        used_names &= set(solutions)
        used_names |= set(
            grid_names or ["GridCoordinates" if len(grids) > 1 else next(iter(grids), "")]
        )
        return cls(
            [[solutions[name] for name in names if name in solutions] for names in steps],
            [grids[name] for name in grid_names],
            [name for name in (*all_solutions, *grids) if name not in used_names],
        )


def read_location(solution: h5py.Group) -> str:
    return read_text(solution, "GridLocation_t", "Vertex")


def read_arrays(node: h5py.Group, count: int) -> dict[str, np.ndarray]:
    """Return the arrays of a solution or grid without their rind (ghost) layers, each [count]."""
    rind = next((read_data(child) for _, child in iterate_children(node, "Rind_t")), None)
    arrays = {}
    for name, child in iterate_children(node, "DataArray_t"):
        values = read_data(child)
        if rind is not None:  # HDF5 lists the axes in reverse
            layers = zip(rind.reshape(-1, 2)[::-1], values.shape, strict=True)
            values = values[tuple(slice(low, size - high) for (low, high), size in layers)]
        if values.size != count:
            raise InputError(f"{child.name} has {values.size} values, and its zone {count}.")
        arrays[name] = values.ravel()
    return arrays


def _read_pointers(zone: h5py.Group, name_pattern: str) -> list[tuple[str, ...]]:
    """Return the names that the matching pointer arrays give for each step."""
    columns = [
        [row.tobytes().decode("latin-1").strip("\0 ") for row in np.atleast_2d(read_data(array))]
        for _, steps in iterate_children(zone, "ZoneIterativeData_t")
        for name, array in iterate_children(steps, "DataArray_t")
        if re.fullmatch(name_pattern, name)
    ]
    return list(zip(*columns, strict=True))


def _order_solutions(
    solutions: dict[str, h5py.Group], pointers: list[tuple[str, ...]]
) -> list[list[str]]:
    """Return the solution names of each step: by `pointers`, or by the numbers that end them."""
    if any(name in solutions for names in pointers for name in names):
        return [[name for name in names if name not in ("Null", "")] for names in pointers]
    names_by_number = defaultdict(list)
    for name in solutions:
        if match := re.search(r"\d+(?:\.\d+)?(?:[eE][-+]?\d+)?$", name):
            names_by_number[float(match[0])].append(name)
    if len(names_by_number) > 1:
        return [names_by_number[number] for number in sorted(names_by_number)]
    # Of several solutions without an order, the last is usually the final state.
    return [list({read_location(node): name for name, node in solutions.items()}.values())]
