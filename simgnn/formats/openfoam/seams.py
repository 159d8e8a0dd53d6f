"""Find the points of an OpenFOAM mesh that are one node: on processor and cyclic patches."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree
from vtkmodules.util.numpy_support import vtk_to_numpy

from simgnn.errors import InputError
from simgnn.formats.openfoam.files import read_labels
from simgnn.formats.vtk.topology import unpack_cell_array

_TOLERANCE = 2e-5  # of the largest coordinate; OpenFOAM writes 6 digits by default


class Patch(NamedTuple):
    piece: int
    block_name: str  # in VTK's output
    name: str  # in the reconstructed case
    entries: dict[str, str]  # of `name` in the boundary file
    offsets: np.ndarray  # [faces + 1]
    nodes: np.ndarray  # the concatenated point indices of the faces


def locate_nodes(
    label: str,
    points: np.ndarray,  # [points, 3]
    incidence: Any,  # [points, cells] sparse
    patches: dict[str, Any],  # vtkPolyData, which VTK numbers separately
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the offsets of each patch's faces, and their indices into `points`.

    Of coincident points, as on a baffle, a face has the one in the cell that lies behind it.
    """
    locations, location_indices = np.unique(points, axis=0, return_inverse=True)
    location_indices, tree = location_indices.ravel(), cKDTree(locations, balanced_tree=False)
    point_indices, cell_indices = incidence.nonzero()
    # [locations, cells] the cell's point at the location, plus 1
    first = np.unique(
        location_indices[point_indices] * np.int64(incidence.shape[1]) + cell_indices,
        return_index=True,
    )[1]
    coordinates = location_indices[point_indices[first]], cell_indices[first]
    cell_points = sparse.csr_array(
        (point_indices[first] + 1, coordinates), (len(locations), incidence.shape[1])
    )
    membership, result = cell_points.sign(), {}
    centers = incidence.T @ points / incidence.sum(0)[:, None]
    for name, patch in patches.items():
        offsets, nodes = unpack_cell_array(patch.GetPolys())
        nodes = tree.query(vtk_to_numpy(patch.GetPoints().GetData()))[1][nodes]
        following = np.arange(1, len(nodes) + 1)
        following[offsets[1:] - 1] = offsets[:-1]
        normals = np.add.reduceat(
            np.cross(locations[nodes], locations[nodes[following]]), offsets[:-1]
        )
        faces = sparse.csr_array(
            (np.ones(len(nodes)), nodes, offsets), (len(normals), len(locations))
        )
        shared = (faces @ membership).tocoo()  # [faces, cells] the number of common corners
        is_match = shared.data == np.diff(offsets)[shared.row]
        face_indices, candidates = shared.row[is_match], shared.col[is_match]
        order = np.vecdot(centers[candidates], normals[face_indices]).argsort()
        owners = candidates[order[np.unique(face_indices[order], return_index=True)[1]]]
        if len(owners) != len(normals):
            raise InputError(f"In {label}, the patch '{name}' has a face that belongs to no cell.")
        result[name] = offsets, cell_points[nodes, owners.repeat(np.diff(offsets))] - 1
    return result


def join_processors(
    label: str,
    points: np.ndarray,  # [points, 3]
    patches: Sequence[Patch],
    directories: Sequence[Path],  # [pieces] of the meshes
    point_offsets: np.ndarray,  # [pieces + 1]
) -> np.ndarray:  # [points]
    """Return each point's node, numbered as in the reconstructed case where that is known."""
    seams = defaultdict(list)
    for patch in patches:
        if patch.entries.get("type") == "processor" and len(directories) > 1:
            seams[patch.entries.get("myProcNo"), patch.entries.get("neighbProcNo")].append(
                patch.nodes
            )
    pairs, tolerance = [np.empty((2, 0), int)], _TOLERANCE * np.abs(points).max()
    for (rank, other), nodes in seams.items():
        if (other, rank) not in seams:
            raise InputError(f"In {label}, processor{other} is missing or has another mesh.")
        first, second = (np.unique(np.concatenate(side)) for side in (nodes, seams[other, rank]))
        distances, nearest = cKDTree(points[second]).query(points[first])
        if distances.max() > tolerance:
            raise InputError(f"In {label}, the points of processors {rank} and {other} differ.")
        pairs.append(np.stack([first, second[nearest]]))
    labels = _label_components(np.concatenate(pairs, 1), len(points))
    addressing = [read_labels(d / "pointProcAddressing") for d in directories] if seams else []
    if list(map(len, addressing)) == np.diff(point_offsets).tolist():
        _, first, inverse = np.unique(
            np.concatenate(addressing), return_index=True, return_inverse=True
        )
        if np.abs(points[first[inverse]] - points).max() <= tolerance:  # not from an earlier mesh
            return inverse
    return labels


def join_cyclic_patches(
    points: np.ndarray,  # [points, 3]
    labels: np.ndarray,  # [points]
    patches: Sequence[Patch],
    cell_extent: np.ndarray,  # [3] the largest on each axis
) -> tuple[np.ndarray, np.ndarray, set[str], np.ndarray | None, list[str]]:
    """Join each pair of cyclic patches that differ by a translation along an axis.

    Return the new labels, which points are not on an upper side, the names of the joined patches,
    the bounds, [3, 2], if an axis is periodic, and notes.
    """
    node_points, sides, entries = np.empty((labels.max() + 1, 3)), defaultdict(list), {}
    node_points[labels] = points
    for patch in patches:
        if patch.entries.get("type", "").startswith("cyclic"):
            sides[patch.name].append(labels[patch.nodes])
            entries[patch.name] = patch.entries
    bounds, tolerance = np.full((3, 2), [-np.inf, np.inf]), _TOLERANCE * np.abs(points).max()
    pairs, joined_names, notes = [np.empty((2, 0), int)], set(), []
    for name in sorted(sides):
        other = entries[name].get("neighbourPatch", "")
        if other not in sides or "rotational" in entries[name].values():
            continue
        lower, upper = (np.unique(np.concatenate(sides[key])) for key in (name, other))
        axis = int(np.abs(node_points[upper].mean(0) - node_points[lower].mean(0)).argmax())
        start, stop = node_points[lower, axis].min(), node_points[upper, axis].min()
        if np.isfinite(bounds[axis, 0]) and abs(np.ptp(bounds[axis]) - stop + start) > tolerance:
            continue
        shifted = node_points[lower] + (stop - start) * np.eye(3)[axis]
        distances, nearest = cKDTree(node_points[upper]).query(shifted)
        is_match = len(lower) == len(upper) == len(set(nearest)) and distances.max() <= tolerance
        # The minimum image of an edge is the edge itself only if it is under half a period long.
        if is_match and stop - start > 2 * cell_extent[axis] + tolerance:
            pairs.append(np.stack([lower, upper[nearest]]))
            joined_names |= {name, other}
            bounds[axis] = start, stop
            notes.append(
                f"The cyclic patches {name} and {other} are joined, so {'xyz'[axis]} is periodic."
            )
    if unjoined_names := sorted(sides.keys() - joined_names):
        notes.append(
            f"The cyclic patches {', '.join(unjoined_names)} are read as boundaries. Only matching "
            "patches at least 3 cells apart along an axis are joined."
        )
    pair_array = np.concatenate(pairs, 1)
    is_kept = ~np.isin(np.arange(len(node_points)), pair_array[1])
    components = _label_components(pair_array, len(node_points))
    # Number the nodes in the order of their lower sides.
    first_nodes = np.flatnonzero(is_kept)[np.unique(components[is_kept], return_index=True)[1]]
    new_labels = np.argsort(np.argsort(first_nodes))[components]
    return (
        new_labels[labels],
        is_kept[labels],
        joined_names,
        bounds if joined_names else None,
        notes,
    )


def _label_components(pairs: np.ndarray, count: int) -> np.ndarray:  # [2, pairs] -> [count]
    graph = sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)
