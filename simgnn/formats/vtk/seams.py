"""Find the copies of a node in the blocks of a frame."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse
from scipy.spatial import cKDTree

from simgnn.formats.assembly.columns import build_frame
from simgnn.formats.vtk.blocks import Block, Ragged

_ORIGINAL_IDS = ("vtkOriginalPointIds", "vtkGlobalPointIds", "GlobalPointIds")


def has_inner_copies(block: Block) -> bool:
    """Return whether `block` repeats nodes by construction, as discontinuous elements do."""
    is_discontinuous = len(block.cells.values) == len(block.points) and len(block.types) > 1
    return is_discontinuous or (block.has_seams and len(block.types) > 0)


def find_ids(label: str, arrays: Mapping[str, np.ndarray], node_count: int) -> np.ndarray | None:
    scalars = {name: values for name, values in arrays.items() if values.size == node_count}
    return build_frame(label, scalars, np.zeros((node_count, 3))).ids


def match_nodes(
    label: str, blocks: Sequence[Block], points: np.ndarray, cells: Ragged, is_named: bool
) -> np.ndarray:  # [points]
    """Return a label for each of `points` that is equal for the copies of one node.

    Coincident nodes of one block, as on a crack or a contact surface, remain distinct.
    """
    clusters = _cluster_points(points, cells)
    has_copies = [has_inner_copies(b) or (len(blocks) == 1 and len(b.types) > 0) for b in blocks]
    if any(has_copies):
        return clusters
    ids = [find_ids(label, block.point_data, len(block.points)) for block in blocks]
    candidates: list[list] = [
        ids,
        *([b.point_data.get(name) for b in blocks] for name in _ORIGINAL_IDS),
    ]
    for arrays in candidates:
        if all(values is not None for values in arrays):
            unique_ids, labels = np.unique(np.concatenate(arrays).ravel(), return_inverse=True)
            is_global = len(np.unique(labels * len(points) + clusters)) == len(unique_ids)
            # Identifiers that no two partitions of a mesh share only count the rows of each.
            is_decisive = arrays is ids and (is_named or not len(cells.sizes))
            if is_global and (len(unique_ids) < len(points) or is_decisive):
                return labels
    # The k-th node of a block at a location matches the k-th node of another block there.
    owners = np.arange(len(blocks)).repeat([len(block.points) for block in blocks])
    keys = clusters * len(blocks) + owners
    order = np.argsort(keys, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return np.unique(clusters * len(points) + ranks, return_inverse=True)[1]


def _cluster_points(points: np.ndarray, cells: Ragged) -> np.ndarray:  # [points]
    """Label the `points` that are equal up to rounding: each piece may compute its own copy."""
    order = np.lexsort(points.T)
    is_first = np.append(True, (points[order[1:]] != points[order[:-1]]).any(1))
    labels, distinct = np.empty_like(order), points[order[is_first]].astype(np.float64)
    labels[order] = np.cumsum(is_first) - 1
    # Particles are copied exactly. The length of a side bounds the tolerance on a graded mesh.
    starts = cells.offsets[:-1][cells.sizes > 1]
    sides = np.diff(distinct[labels[cells.values[starts + np.arange(2)[:, None]]]], axis=0)[0]
    lengths = np.linalg.norm(sides, axis=1)
    if not lengths.any():
        return labels
    tolerance = max(2 * np.finfo(points.dtype).eps, 1e-13) * np.abs(distinct).max()
    tolerance = min(tolerance, 1e-3 * lengths[lengths > 0].min())
    pairs = cKDTree(distinct, balanced_tree=False).query_pairs(tolerance, output_type="ndarray")
    graph = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), (len(distinct),) * 2)
    return sparse.csgraph.connected_components(graph, directed=False)[1].astype(np.int64)[labels]
