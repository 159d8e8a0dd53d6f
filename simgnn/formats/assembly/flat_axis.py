"""Reduce data to 2D where one axis carries no information."""

from dataclasses import replace
from typing import Any

import numpy as np

from simgnn.data.trajectory import Trajectory
from simgnn.geometry.cell_types import (
    CELL_TYPES,
    QUAD,
    TETRAHEDRON,
    TRIANGLE,
    find_boundary_facets,
    group_by_cell_type,
)


def drop_flat_axis(trajectory: Trajectory) -> Trajectory:
    """Reduce `trajectory` to 2D if one coordinate is constant.

    A vector field loses its component on that axis only if the component is zero.
    """
    if trajectory.dim < 3:
        return trajectory
    for axis in (2, 1, 0):
        candidate = _extract_single_face(trajectory, axis) or trajectory
        coordinate, plane_axes = candidate.position[..., axis], np.arange(3) != axis
        extent = np.ptp(candidate.position[0], axis=0).max()
        if np.ptp(coordinate) > 1e-7 * extent or not extent:
            continue
        arrays: dict[str, Any] = {k: getattr(candidate, k) for k in ("bounds", "periodic", "walls")}
        arrays = {name: values[plane_axes] for name, values in arrays.items() if values is not None}
        if (rest := candidate.rest_position) is not None and rest.shape[1] == 3:
            if np.ptp(rest[:, axis]) > 1e-7 * extent:
                continue
            arrays["rest_position"] = rest[:, plane_axes]
        fields = {
            name: values[..., plane_axes] if _is_in_plane(values, axis) else values
            for name, values in candidate.fields.items()
        }
        plane_offset = float(coordinate[0, 0])
        return replace(
            candidate.with_declared(flat=(axis, plane_offset)),
            position=candidate.position[..., plane_axes],
            fields=fields,
            **arrays,
        ).with_notes(f"{'xyz'[axis]} is {plane_offset:g} throughout, so the data is 2D.")
    return trajectory


def _is_in_plane(values: np.ndarray, axis: int) -> bool:  # [frames, nodes, channels]
    if values.shape[2] != 3:
        return False
    return bool(np.abs(values[..., axis]).max() <= 1e-6 * np.abs(values).max())


def _extract_single_face(mesh: Trajectory, axis: int) -> Trajectory | None:
    """Return the lower face of a still `mesh` if it is one cell thick along `axis`, or None.

    Finite-volume solvers store a 2D mesh this way. Both faces must have equal values in all frames.
    """
    if mesh.cells is None or mesh.rest_position is not None or len(mesh.position) > 1:
        return None
    coordinate, types = mesh.position[0, :, axis].astype(np.float64), mesh.shapes
    is_lower, is_upper = (
        np.abs(coordinate - bound) <= 1e-5 * np.ptp(coordinate)
        for bound in (coordinate.min(), coordinate.max())
    )
    # An extruded mesh has tetrahedra only where its polyhedra were split.
    is_extruded = (
        all(CELL_TYPES[k].dim == 3 for k in np.unique(types).tolist())
        and (types != TETRAHEDRON).any()
    )
    if not (is_extruded and (is_lower ^ is_upper).all() and is_lower.sum() == is_upper.sum()):
        return None
    # A lower node's partner is at the other end of its shortest edge to the upper face.
    groups = group_by_cell_type(mesh.cells, types)
    edges = np.concatenate([cells[:, shape.edges].reshape(-1, 2) for shape, cells in groups])
    edges = np.concatenate([edges, edges[:, ::-1]])
    edges = edges[is_lower[edges[:, 0]] & is_upper[edges[:, 1]]]
    plane_position = np.delete(mesh.position, axis, 2)
    edges = edges[np.square(np.diff(plane_position[0, edges], axis=1)).sum((1, 2)).argsort()]
    lower, upper = edges[np.unique(edges[:, 0], return_index=True)[1]].T
    arrays = plane_position, *mesh.fields.values()
    if not (
        len(lower) == is_lower.sum() == len(np.unique(upper))
        and np.array_equal(mesh.node_type[lower], mesh.node_type[upper])
        and all(_are_equal(values[:, lower], values[:, upper]) for values in arrays)
    ):
        return None
    facets = find_boundary_facets(mesh.cells, types, 3)[0]
    facets = facets[np.append(is_lower, True)[facets].all(1)]
    if not len(facets):
        return None
    cells = np.append(np.cumsum(is_lower) - 1, -1)[facets]
    position = mesh.position[:, is_lower]
    position[..., axis] = coordinate.min()
    return replace(
        replace(mesh, cells=None, cell_types=None).select_nodes(is_lower),
        position=position,
        cells=cells if cells[:, 3].max() >= 0 else cells[:, :3],
        cell_types=np.where(cells[:, 3] < 0, TRIANGLE, QUAD),
    ).with_notes("The mesh is one cell thick, so one face of it is kept.")


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:  # each [frames, nodes, channels]
    """Compare up to rounding: a small part of the variation, plus single precision's last digit."""
    first = first.astype(np.float64)
    tolerance = 1e-5 * np.ptp(first, axis=(0, 1)).max() + 5e-7 * np.abs(first).max()
    return bool(np.abs(first - second).max() <= tolerance)
