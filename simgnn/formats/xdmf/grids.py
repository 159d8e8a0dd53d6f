"""Convert an XDMF Grid's topology, geometry and attributes to a block."""

import math
from collections.abc import Sequence
from dataclasses import replace
from xml.etree.ElementTree import Element

import numpy as np
import pyvista
from pyvista import CellType

from simgnn.errors import InputError
from simgnn.formats.assembly.raw_frame import check_header_count
from simgnn.formats.vtk.blocks import Block, Ragged, read_blocks
from simgnn.formats.xdmf.arrays import ArrayReader, parse_shape
from simgnn.formats.xdmf.document import get_keyword

# By the code in a mixed topology: the names, the VTK type, and the node count or 0 if it varies.
# Nodes are in VTK's order.
_TOPOLOGIES = {
    1: ("polyvertex", CellType.POLY_VERTEX, 0),
    2: ("polyline", CellType.POLY_LINE, 0),
    3: ("polygon", CellType.POLYGON, 0),
    4: ("triangle", CellType.TRIANGLE, 3),
    5: ("quadrilateral", CellType.QUAD, 4),
    6: ("tetrahedron", CellType.TETRA, 4),
    7: ("pyramid", CellType.PYRAMID, 5),
    8: ("wedge", CellType.WEDGE, 6),
    9: ("hexahedron", CellType.HEXAHEDRON, 8),
    34: ("edge_3", CellType.QUADRATIC_EDGE, 3),
    35: ("quadrilateral_9 quad_9", CellType.BIQUADRATIC_QUAD, 9),
    36: ("triangle_6 tri_6", CellType.QUADRATIC_TRIANGLE, 6),
    37: ("quadrilateral_8 quad_8", CellType.QUADRATIC_QUAD, 8),
    38: ("tetrahedron_10 tet_10", CellType.QUADRATIC_TETRA, 10),
    39: ("pyramid_13", CellType.QUADRATIC_PYRAMID, 13),
    40: ("wedge_15", CellType.QUADRATIC_WEDGE, 15),
    41: ("wedge_18", CellType.BIQUADRATIC_QUADRATIC_WEDGE, 18),
    48: ("hexahedron_20 hex_20", CellType.QUADRATIC_HEXAHEDRON, 20),
    49: ("hexahedron_24 hex_24", CellType.BIQUADRATIC_QUADRATIC_HEXAHEDRON, 24),
    50: ("hexahedron_27 hex_27", CellType.TRIQUADRATIC_HEXAHEDRON, 27),
}
# Where each VTK corner is among the first degrees of freedom of a FEniCS element.
_CORNER_DOFS = {
    "interval": [0, 1],
    "triangle": [0, 1, 2],
    "tetrahedron": [0, 1, 2, 3],
    "quadrilateral": [0, 1, 3, 2],
    "hexahedron": [0, 1, 3, 2, 4, 5, 7, 6],
}


def read_mesh(reader: ArrayReader, topology: Element, geometry: Element) -> Block:
    """Return the points and cells. The vertex cells of particles remain, for their attributes."""
    kind = get_keyword(topology, "TopologyType", "Type")
    if kind.endswith("mesh"):
        return _read_structured_mesh(reader, topology, geometry)
    points = _read_points(reader, geometry)
    if reader.document.get_children(topology, "DataItem"):
        table = reader.read_items(topology)[0]
    else:  # the nodes are numbered cell by cell
        table = np.arange(len(points))
    if table.dtype.kind == "f" and (table % 1).any():
        raise InputError("A Topology has node indices that are not integers.")
    values = table.astype(np.int64).ravel()
    if kind == "mixed":
        cells, types = _split_mixed_cells(values.tolist())
    else:
        row = next((row for row in _TOPOLOGIES.values() if kind in row[0].split()), None)
        if row is None:
            raise InputError(f"The TopologyType '{kind}' is not supported.")
        default_size = table.shape[-1] if table.ndim > 1 else {"polyline": 2}.get(kind, 1)
        size = row[2] or sum(parse_shape(topology, "NodesPerElement")) or default_size
        if not size or len(values) % size:
            raise InputError(f"A {kind} Topology has {len(values)} indices, for cells of {size}.")
        cells = Ragged(np.full(len(values) // size, size), values)
        types = np.full(len(cells.sizes), row[1], np.uint8)
    base = sum(parse_shape(topology, "BaseOffset", "Offset"))
    return Block(points, Ragged(cells.sizes, cells.values - base), types)


def add_attributes(reader: ArrayReader, block: Block, attributes: Sequence[Element]) -> Block:
    """Return `block` with the arrays of `attributes`, and a note for each that it cannot hold."""
    point_data, cell_data, notes = dict(block.point_data), dict(block.cell_data), list(block.notes)
    for attribute in attributes:
        name, center = (
            attribute.get("Name", "unnamed"),
            get_keyword(attribute, "Center", default="node"),
        )
        values: np.ndarray | None = None
        if get_keyword(attribute, "ItemType") == "finiteelementfunction":
            center, values = _read_finite_element_function(reader, block, attribute, notes)
        elif center in ("node", "cell"):
            values = reader.read_items(attribute)[0]
            count = len(block.points if center == "node" else block.types)
            if values.size % max(count, 1) or (count and not values.size):
                raise InputError(f"'{name}' has {values.size} values, for {count} {center}s.")
            values = values.reshape(count, values.size // max(count, 1))
        else:
            notes.append(f"'{name}' is left out, since its Center is '{center}'.")
        if values is not None:
            arrays = point_data if center == "node" else cell_data
            is_taken = name in arrays and not np.array_equal(arrays[name], values)
            arrays[f"{name} {len(arrays)}" if is_taken else name] = values
    return replace(block, point_data=point_data, cell_data=cell_data, notes=(*notes,))


def _read_points(reader: ArrayReader, geometry: Element) -> np.ndarray:  # [nodes, 3]
    kind, arrays = (
        get_keyword(geometry, "GeometryType", "Type", default="xyz"),
        reader.read_items(geometry),
    )
    if kind in ("xy", "xyz"):
        # Some writers give three columns to a mesh that they declare as XY, or two to XYZ.
        width = arrays[0].shape[-1] if arrays[0].shape[1:] in ((2,), (3,)) else len(kind)
        points = arrays[0].reshape(-1, width)
    elif kind in ("x_y", "x_y_z") and len(arrays) == len(kind.split("_")):
        points = np.column_stack([array.ravel() for array in arrays])
    else:
        raise InputError(
            f"The GeometryType '{kind}' with {len(arrays)} DataItems is not supported."
        )
    points = points if points.dtype in (np.float32, np.float64) else points.astype(np.float64)
    return np.pad(points, ((0, 0), (0, 3 - points.shape[1])))


def _split_mixed_cells(values: list[int]) -> tuple[Ragged, np.ndarray]:
    sizes, types, nodes, index = [], [], [], 0
    while index < len(values):
        if values[index] not in _TOPOLOGIES:
            raise InputError(f"A mixed Topology has the unsupported cell type {values[index]}.")
        _, vtk_type, size = _TOPOLOGIES[values[index]]
        start = index + (1 if size else 2)
        size = size or sum(values[index + 1 : start])
        index = start + size
        if size < 1 or index > len(values):
            raise InputError("A mixed Topology ends inside a cell.")
        sizes.append(size)
        types.append(vtk_type)
        nodes += values[start:index]
    return Ragged(np.array(sizes, np.int64), np.array(nodes, np.int64)), np.array(types, np.uint8)


def _read_structured_mesh(reader: ArrayReader, topology: Element, geometry: Element) -> Block:
    counts = parse_shape(topology, "Dimensions", "NumberOfElements")[::-1]  # x varies fastest
    if len(counts) not in (2, 3) or not all(counts):
        raise InputError(f"A structured Topology has the invalid Dimensions {counts[::-1]}.")
    check_header_count("A Topology", math.prod(counts))
    kind, counts = get_keyword(geometry, "GeometryType", "Type"), [*counts, 1][:3]
    if kind.startswith(("origin", "vx")):
        arrays = [array.ravel() for array in reader.read_items(geometry)]
        if kind.startswith("origin"):  # both list the slowest axis first
            origin, spacing = (array[::-1] for array in arrays)
            arrays = [
                a + h * np.arange(n) for a, h, n in zip(origin, spacing, counts, strict=False)
            ]
        arrays = [*arrays, np.zeros(1)][:3]
        if [len(array) for array in arrays] != counts:
            raise InputError(f"A Geometry does not match its Topology's Dimensions {counts[::-1]}.")
        points = np.stack(np.meshgrid(*arrays[::-1], indexing="ij")[::-1], -1).reshape(-1, 3) * 1.0
    else:
        points = _read_points(reader, geometry)
    if len(points) != math.prod(counts):
        raise InputError(f"A Geometry has {len(points)} points, for Dimensions {counts[::-1]}.")
    return replace(next(read_blocks("", pyvista.ImageData(dimensions=counts))), points=points)


def _read_finite_element_function(
    reader: ArrayReader, block: Block, attribute: Element, notes: list[str]
) -> tuple[str, np.ndarray | None]:
    """Return the center and the values of a Lagrange function from FEniCS's `write_checkpoint`.

    A cell lists its degrees of freedom component by component, starting at the corners.
    """
    name, family = attribute.get("Name"), get_keyword(attribute, "ElementFamily")
    degree, shape = (
        sum(parse_shape(attribute, "ElementDegree")),
        get_keyword(attribute, "ElementCell"),
    )
    corners = _CORNER_DOFS.get(shape, [])
    is_simplex = shape in ("interval", "triangle", "tetrahedron")
    has_corner_dofs = (block.cells.sizes == len(corners)).all() and (is_simplex or degree == 1)
    if family not in ("cg", "dg", "q", "dq") or not (degree == 0 or has_corner_dofs):
        notes.append(
            f"'{name}' is left out: {family.upper()} {degree} on a {shape} is not supported."
        )
        return "node", None
    dofs, coefficients, *_ = reader.read_items(attribute)
    dof_count = math.comb(degree + len(corners) - 1, degree) if degree else 1
    values = coefficients.ravel()[dofs.astype(np.int64).reshape(len(block.types), -1, dof_count)]
    if degree == 0:
        return "cell", values[..., 0]
    values = values[..., corners].transpose(0, 2, 1).reshape(len(block.cells.values), -1)
    nodes, first = block.cells.values, np.zeros((len(block.points), values.shape[1]))
    first[nodes] = values
    changes = np.zeros_like(first)  # averaging the differences keeps a continuous function exact
    np.add.at(changes, nodes, values - first[nodes])
    if degree > 1:
        notes.append(f"'{name}' has degree {degree}, and only its values at the corners are read.")
    if np.abs(changes).max() > 1e-5 * np.abs(first).max():
        notes.append(f"'{name}' is discontinuous, so a node has the mean of its values.")
    return "node", first + changes / np.bincount(nodes, minlength=len(first)).clip(1)[:, None]
