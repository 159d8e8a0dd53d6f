"""Split polyhedra into tetrahedra and pyramids, so that the mesh stays conforming.

The method is pulling refinement (De Loera, Rambau and Santos, Triangulations, 2010), which adds no
nodes. Some nodes get a priority. A cell with such nodes becomes cones from the one of highest
priority, its apex, and a face becomes a fan in the same way. The two cells on a face therefore
split it identically, and a cell with no such node is unchanged.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simgnn.geometry.cell_types import CELL_TYPES, PYRAMID, TETRAHEDRON

_MIN_RELATIVE_QUALITY = 0.07  # of an apex, relative to the best one of its cell or face
_MAX_PRIORITY_ROUNDS = 32  # a level of refinement needs about two


class CellGroup(NamedTuple):
    source_indices: np.ndarray  # [cells] the source cell that each is a part of
    corners: np.ndarray  # [cells, corners]
    cell_type: int


class FaceGroup(NamedTuple):
    owners: np.ndarray  # [faces] the source cell, which holds at most one polyhedron
    corners: np.ndarray  # [faces, corners] in cyclic order


def split_polyhedra(
    points: np.ndarray,  # [nodes, 3]
    faces: Sequence[FaceGroup],  # of the polyhedra
    groups: Sequence[CellGroup],  # the mesh's other cells
    labels: np.ndarray | None = None,  # [nodes] equal for nodes that will be joined
) -> list[CellGroup]:
    """Return `groups`, with those next to an apex split, and the parts of the polyhedra."""
    points = points.astype(np.float64)
    faces = _orient_outward(points, faces)
    # Nodes that will be joined share a priority, so that the faces of a seam are split identically.
    locations = np.unique(points if labels is None else labels, axis=0, return_inverse=True)[1]
    keys, result = _assign_priorities(points, faces, locations.ravel()), []
    apex_keys = np.zeros(1 + max(face.owners.max() for face in faces), np.int64)
    for owners, corners in faces:
        np.maximum.at(apex_keys, owners, keys[corners].max(1))
    for owners, corners in faces:
        result += _build_cones(owners, corners, apex_keys[owners] % len(keys), keys)
    for group in groups:
        shape, cell_keys = CELL_TYPES[group.cell_type], keys[group.corners].max(1)
        is_split = (cell_keys > 0) & (shape.dim == 3) & (group.cell_type != TETRAHEDRON)
        result.append(
            CellGroup(group.source_indices[~is_split], group.corners[~is_split], group.cell_type)
        )
        if is_split.any():
            indices, corners = np.arange(is_split.sum()), group.corners[is_split]
            facets = [FaceGroup(indices, corners[:, facet]) for facet in shape.facets]
            owners, apexes = group.source_indices[is_split], cell_keys[is_split] % len(keys)
            for facet_group in _orient_outward(points, facets):
                result += _build_cones(owners, facet_group.corners, apexes, keys)
    return result


def _build_cones(
    owners: np.ndarray,  # [faces]
    corners: np.ndarray,  # [faces, corners] oriented outward
    apexes: np.ndarray,  # [faces]
    keys: np.ndarray,  # [nodes]
) -> list[CellGroup]:
    """Join each face to its cell's apex, unless the face contains it."""
    is_opposite = (corners != apexes[:, None]).all(1)
    # VTK's base faces point toward the apex.
    owners, corners, apexes = owners[is_opposite], corners[is_opposite, ::-1], apexes[is_opposite]
    size, groups = corners.shape[1], []
    is_fan = (keys[corners] > 0).any(1) | (size != 4)
    if size == 4:
        pyramids = np.column_stack([corners, apexes])
        groups.append(CellGroup(owners[~is_fan], pyramids[~is_fan], PYRAMID))
    owners, corners, apexes = owners[is_fan], corners[is_fan], apexes[is_fan]
    fans = np.take_along_axis(corners, (keys[corners].argmax(1)[:, None] + range(size)) % size, 1)
    return groups + [
        CellGroup(owners, np.column_stack([fans[:, [0, k, k + 1]], apexes]), TETRAHEDRON)
        for k in range(1, size - 1)
    ]


def _compute_area_vectors(vertices: np.ndarray) -> np.ndarray:  # [faces, corners, 3] -> [faces, 3]
    offsets = vertices - vertices[:, :1]
    return np.cross(offsets[:, 1:-1], offsets[:, 2:]).sum(1)


def _orient_outward(points: np.ndarray, faces: Sequence[FaceGroup]) -> list[FaceGroup]:
    """Reverse the faces that point toward their cell's centre. VTK does not enforce an order."""
    sums = np.zeros((1 + max(face.owners.max() for face in faces), 4))
    for owners, corners in faces:
        np.add.at(sums, owners, np.insert(points[corners].mean(1), 3, 1, axis=1))
    result = []
    for owners, corners in faces:
        outward = points[corners].mean(1) - sums[owners, :3] / sums[owners, 3:]
        is_reversed = np.vecdot(_compute_area_vectors(points[corners]), outward) < 0
        result.append(FaceGroup(owners, np.where(is_reversed[:, None], corners[:, ::-1], corners)))
    return result


def _assign_priorities(
    points: np.ndarray, faces: Sequence[FaceGroup], locations: np.ndarray
) -> np.ndarray:  # [nodes]
    """Return `priority * node_count + node` for each apex, and 0 for other nodes.

    Any priorities give a conforming mesh. These avoid flat parts, such as the cone from a corner to
    a coplanar face, by raising an acceptable apex of each cell and face until it is the highest.
    """
    ratings = [_rate_cell_apexes(points, faces)]
    ratings += [_rate_face_apexes(points, f.corners) for f in faces if f.corners.shape[1] > 3]
    # Each cell or face is a segment of these arrays of candidates.
    candidates, quality, sizes = (np.concatenate(arrays) for arrays in zip(*ratings, strict=True))
    candidates, starts, node_count = locations[candidates], sizes.cumsum() - sizes, len(points)
    is_optional = (sizes == 4) & (np.arange(len(sizes)) >= len(ratings[0][2]))  # quad faces
    best_quality = np.maximum.reduceat(quality, starts).repeat(sizes)
    is_acceptable = quality >= np.minimum(_MIN_RELATIVE_QUALITY * best_quality, best_quality)
    # Hanging nodes are rejected by the fewest cells and faces, so they conflict the least.
    rejection_counts = np.bincount(candidates[~is_acceptable], minlength=node_count)
    priority = np.zeros(node_count, np.int64)
    for round_index in range(_MAX_PRIORITY_ROUNDS):
        highest = np.maximum.reduceat(priority[candidates], starts)
        highest_acceptable = np.maximum.reduceat(priority[candidates] * is_acceptable, starts)
        is_settled = np.where(highest > 0, highest == highest_acceptable, is_optional)
        if is_settled.all():
            break
        order = np.lexsort((priority, -rejection_counts))  # the most preferred node is last
        preference = np.argsort(order)[candidates] * is_acceptable
        raised = order[np.maximum.reduceat(preference, starts)[~is_settled]]
        priority[raised] = (round_index + 1) * node_count + raised
    ranks = np.unique(np.append(priority, 0), return_inverse=True)[1][locations]
    return np.where(ranks > 0, ranks * node_count + np.arange(node_count), 0)


def _rate_cell_apexes(points: np.ndarray, faces: Sequence[FaceGroup]) -> tuple[np.ndarray, ...]:
    """Return each cell's nodes, their least heights above its other faces, and the node counts."""
    pairs = np.concatenate([(f.owners[:, None] * len(points) + f.corners).ravel() for f in faces])
    pairs.sort()  # several times as fast as the hash table of np.unique
    cells, nodes = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], len(points))
    sizes, quality = np.bincount(cells), np.full(len(nodes), np.inf)
    starts = sizes.cumsum() - sizes
    for owners, corners in faces:
        normals = _compute_area_vectors(points[corners])
        normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-300
        levels = np.vecdot(points[corners], normals[:, None]).min(1)  # a face may be warped
        rows = np.arange(len(owners))
        for slot in range(sizes[owners].max()):
            rows = rows[sizes[owners[rows]] > slot]
            indices = starts[owners[rows]] + slot
            heights = levels[rows] - np.vecdot(points[nodes[indices]], normals[rows])
            is_opposite = (corners[rows] != nodes[indices, None]).all(1)
            np.minimum.at(quality, indices[is_opposite], heights[is_opposite])
    return nodes, np.nan_to_num(quality), sizes[sizes > 0]


def _rate_face_apexes(points: np.ndarray, corners: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each face's nodes, the least triangle area of their fans, and the node counts."""
    vertices, (face_count, size) = points[corners], corners.shape
    normals, quality = _compute_area_vectors(vertices)[:, None], np.empty(corners.shape)
    for k in range(size):
        offsets = np.roll(vertices, -k, axis=1)[:, 1:] - vertices[:, k, None]
        quality[:, k] = np.vecdot(np.cross(offsets[:, :-1], offsets[:, 1:]), normals).min(1)
    return corners.ravel(), np.nan_to_num(quality.ravel()), np.full(face_count, size)
