"""Join parts that each store their own points, as EnSight's parts and CGNS's zones do.

The parts of the highest dimension are the mesh. Any other part on its nodes is a boundary.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyvista
from scipy.spatial import cKDTree

from simgnn.config import DataSettings
from simgnn.errors import InputError
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.meshes.mesh_parts import (
    Part,
    build_mesh_frame,
    check_connectivity,
    describe_omitted,
    get_node_sets,
    select_part_names,
)
from simgnn.formats.meshes.shared_nodes import (
    check_coordinates,
    compute_spacing,
    number_shared_nodes,
)
from simgnn.formats.vtk.files import catch_vtk_errors

_BOUNDARY_TOLERANCE = 0.01  # as a fraction of the distance between neighbouring nodes
_MIN_SLAB_FACE_FRACTION = 0.45  # of the nodes, on the front or back of a mesh one cell thick


@dataclass(frozen=True, eq=False)
class Block:
    name: str  # blocks with equal names have one node type
    data: Any  # a pyvista.DataSet
    aliases: tuple[str, ...] = ()  # other names by which `data.part` selects it
    is_boundary: bool = False  # never part of the mesh, whatever its dimension


@dataclass(frozen=True, eq=False)
class _Layout:
    """How the blocks' points map to the nodes of the mesh. It is reused while the cells last."""

    topology: list[np.ndarray]
    mesh_nodes: list[np.ndarray]
    boundary_nodes: dict[int, np.ndarray]  # by index among the other blocks
    notes: list[str]


def read_joined_frames(
    path: Path,
    times: Sequence[float | None],
    read_blocks: Callable[[int], tuple[list[Block], list[str]]],  # step -> blocks and notes
    settings: DataSettings,
) -> Iterator[RawFrame]:
    layout = None
    for step, time in enumerate(times):
        label = str(path) if len(times) == 1 else f"{path}, step {step + 1}"
        with catch_vtk_errors(path):
            blocks, notes = read_blocks(step)
            mesh, others = _split_blocks(label, blocks, settings)
            topology = _get_topology(mesh + others)
            if layout is None or not _are_equal(topology, layout.topology):
                # Bodies that touch at first and then separate must not be joined.
                last_mesh = mesh
                if layout is None and len(mesh) > 1 and len(times) > 1:
                    last_mesh = _split_blocks(label, read_blocks(len(times) - 1)[0], settings)[0]
                mesh_nodes = _number_nodes(blocks, mesh, last_mesh)
                layout = _Layout(
                    topology, mesh_nodes, *_locate_boundaries(mesh, mesh_nodes, others)
                )
            parts = [Part(b.name, b.data, n) for b, n in zip(mesh, layout.mesh_nodes, strict=True)]
            boundaries = [
                Part(others[k].name, others[k].data, nodes)
                for k, nodes in layout.boundary_nodes.items()
            ]
            mesh_arrays = {name for part in parts for name in _get_array_names(part)}
            notes += describe_omitted(
                "since only boundaries have them",
                (
                    name
                    for b in boundaries
                    for name in _get_array_names(b)
                    if name not in mesh_arrays
                ),
            )
            node_sets = get_node_sets(parts) + [(part.name, part.nodes) for part in boundaries]
            frame = build_mesh_frame(
                label, parts, node_sets, notes + layout.notes, boundaries, time=time
            )
        yield frame


def _get_array_names(part: Part) -> list[str]:
    return [*part.grid.point_data.keys(), *part.grid.cell_data.keys()]


def _get_topology(blocks: Sequence[Block]) -> list[np.ndarray]:
    return [np.append(block.data.cell_connectivity, block.data.n_points) for block in blocks]


def _are_equal(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    return len(first) == len(second) and all(map(np.array_equal, first, second, strict=True))


def _split_blocks(
    label: str, blocks: Sequence[Block], settings: DataSettings
) -> tuple[list[Block], list[Block]]:
    """Return the blocks of the mesh and the other blocks, as copies with unstructured grids."""
    blocks = [block for block in blocks if block.data.n_points]
    candidates = [block for block in blocks if not block.is_boundary]
    if not candidates:
        raise InputError(f"{label} has no part with nodes.")
    if settings.part is None:
        dim = max(block.data.GetMaxSpatialDimension() for block in candidates)
        selected = {block for block in candidates if block.data.GetMaxSpatialDimension() == dim}
    else:
        names = select_part_names((n for b in candidates for n in (b.name, *b.aliases)), settings)
        selected = {block for block in candidates if {block.name, *block.aliases} & {*names}}
    dim = max(block.data.GetMaxSpatialDimension() for block in selected)
    mesh: list[Block] = []
    others: list[Block] = []
    for block in blocks:
        is_unstructured = isinstance(block.data, pyvista.UnstructuredGrid)
        grid = block.data if is_unstructured else block.data.cast_to_unstructured_grid()
        check_connectivity(label, grid)
        check_coordinates(label, grid.points)
        is_boundary = block.is_boundary or block.data.GetMaxSpatialDimension() < dim
        (mesh if block in selected else others).append(
            Block(block.name, grid, block.aliases, is_boundary)
        )
    return mesh, others


def _number_nodes(
    source_blocks: Sequence[Block], mesh: Sequence[Block], last_mesh: Sequence[Block]
) -> list[np.ndarray]:
    """Return the node index of each point of each block of `mesh`."""
    points = [np.array(block.data.points) for block in mesh]
    # Coincident points of a lone unstructured block are the sides of a baffle or a crack. Those of
    # a structured block are the seam of an O-grid or C-grid.
    if len(mesh) == 1 and any(block.data is mesh[0].data for block in source_blocks):
        return [np.arange(len(points[0]))]
    if _are_equal(_get_topology(mesh), _get_topology(last_mesh)):
        points = [np.hstack([p, b.data.points]) for p, b in zip(points, last_mesh, strict=True)]
    spacing = np.concatenate([compute_spacing(block_points) for block_points in points])
    nodes = number_shared_nodes(np.concatenate(points), spacing)
    return np.split(nodes, np.cumsum([len(block_points) for block_points in points])[:-1])


def _locate_boundaries(
    mesh: Sequence[Block], mesh_nodes: Sequence[np.ndarray], others: Sequence[Block]
) -> tuple[dict[int, np.ndarray], list[str]]:
    """Return the nodes of each of `others` that is a boundary of `mesh`, and notes on the rest."""
    if not others:
        return {}, []
    nodes, indices = np.unique(np.concatenate(mesh_nodes), return_index=True)
    position = np.concatenate([block.data.points for block in mesh])[indices]
    tree, tolerance = cKDTree(position), _BOUNDARY_TOLERANCE * compute_spacing(position)
    boundary_nodes = {}
    for index, block in enumerate(others):
        distances, nearest = tree.query(block.data.points)
        if block.is_boundary and (distances <= tolerance[nearest]).all():
            boundary_nodes[index] = nearest
    notes = describe_omitted(
        "since data.part selects other parts, or they are neither the mesh nor its boundary",
        (block.name for index, block in enumerate(others) if index not in boundary_nodes),
    )
    # The front and back of a 2D case together have every node, and are not physical boundaries.
    faces = {
        k: v for k, v in boundary_nodes.items() if len(v) >= _MIN_SLAB_FACE_FRACTION * len(nodes)
    }
    if faces and len(np.unique(np.concatenate(list(faces.values())))) == len(nodes):
        notes += describe_omitted("since they cover every node", (others[k].name for k in faces))
        boundary_nodes = {k: v for k, v in boundary_nodes.items() if k not in faces}
    return boundary_nodes, notes
