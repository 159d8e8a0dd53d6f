"""Join the blocks of a frame into one conforming mesh or particle set, without ghosts.

Blocks are joined before cell data is averaged and cells are split, so the seams leave no trace.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from simgnn.errors import InputError
from simgnn.formats.assembly.columns import hash_type_name
from simgnn.formats.assembly.raw_frame import MAX_COORDINATE
from simgnn.formats.vtk.blocks import INTERNAL_PREFIXES, Block, Ragged
from simgnn.formats.vtk.seams import find_ids, has_inner_copies, match_nodes

# Bits of vtkGhostType (vtkDataSetAttributes.h). The others describe a cell that its piece owns.
_GHOST_POINT_BITS, _GHOST_CELL_BITS = 1 | 2, 1 | 8 | 32
# The least value that marks a ghost, in the arrays of older VTK, VisIt and GEOS.
_GHOST_THRESHOLDS = {"vtkGhostLevels": 1, "avtGhostZones": 1, "avtGhostNodes": 1, "ghostRank": 0}
GHOST_ARRAYS = ("vtkGhostType", *_GHOST_THRESHOLDS)

type _Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class JoinedMesh:
    block: Block
    is_patch: np.ndarray  # [cells] bool: a boundary block's copy of a side of another cell
    cell_masks: _Arrays = field(default_factory=dict)  # [cells] bool, where an array has values
    node_type: np.ndarray | None = None  # [nodes], by the names of the blocks
    type_names: dict[int, str] = field(default_factory=dict)


def _find_ghosts(block: Block) -> tuple[np.ndarray, np.ndarray]:  # [nodes], [cells] bool
    masks = np.zeros(len(block.points), bool), np.zeros(len(block.types), bool)
    for mask, arrays, bits in zip(
        masks,
        (block.point_data, block.cell_data),
        (_GHOST_POINT_BITS, _GHOST_CELL_BITS),
        strict=True,
    ):
        for name in arrays.keys() & GHOST_ARRAYS:
            values = arrays[name].reshape(len(mask)).astype(np.int64)
            mask |= (
                values >= _GHOST_THRESHOLDS[name] if name != GHOST_ARRAYS[0] else values & bits > 0
            )
    return masks


def join_blocks(label: str, blocks: Sequence[Block]) -> JoinedMesh:
    """Merge the nodes and cells that the nonempty `blocks` share, and drop their ghosts."""
    is_ghost_node, is_ghost_cell = map(np.concatenate, zip(*map(_find_ghosts, blocks), strict=True))
    has_ghosts = is_ghost_node.any() or is_ghost_cell.any()
    if len(blocks) == 1 and not (has_ghosts or has_inner_copies(blocks[0])):
        return JoinedMesh(blocks[0], np.zeros(len(is_ghost_cell), bool))
    names = [block.name for block in blocks]
    if has_ghosts and len(set(names)) == len(names):  # partitions, whatever their names are
        names = [""] * len(blocks)
    part_dims: dict[str, int] = {}
    for name, block in zip(names, blocks, strict=True):
        part_dims[name] = max(part_dims.get(name, 0), block.dim)
    is_lower = np.array([part_dims[name] for name in names]) < max(part_dims.values())
    node_counts, cell_counts = [len(b.points) for b in blocks], [len(b.types) for b in blocks]

    whole = _concatenate_blocks(blocks)
    if not (np.abs(whole.points) < MAX_COORDINATE).all():
        raise InputError(f"In {label}, a coordinate is NaN or infinite.")
    nodes = match_nodes(label, blocks, whole.points, whole.cells, is_named=len(part_dims) > 1)
    nodes, cells = _number_owned(nodes, whole.cells, is_ghost_node, is_ghost_cell)
    priorities = 2 * is_ghost_node + is_lower.repeat(node_counts)
    first_nodes, first_cells = _find_first(nodes, priorities), _find_first(cells, is_ghost_cell)
    whole = replace(
        whole,
        points=whole.points[first_nodes],
        cells=whole.cells.map_values(nodes.clip(0)),
        faces=whole.faces.map_values(nodes.clip(0)),
    )

    notes = [note for block in blocks for note in block.notes]
    if len(cells) and len(first_nodes) < len(nodes):
        notes.append("Nodes that the mesh's pieces share are joined.")
    point_data, point_masks = _merge_arrays(
        label, [block.point_data for block in blocks], node_counts, nodes, priorities, notes
    )
    cell_data, cell_masks = _merge_arrays(
        label, [block.cell_data for block in blocks], cell_counts, cells, is_ghost_cell, notes
    )
    for name, mask in point_masks.items():
        ids = find_ids(label, {name: point_data[name]}, len(mask))
        if ids is not None and len(cells) and len(np.unique(ids[mask])) < len(mask):
            notes.append(f"'{name}' is left out, since it does not identify nodes across blocks.")
            del point_data[name]
        elif not mask.all() and not name.startswith(INTERNAL_PREFIXES):
            notes.append(f"'{name}' is 0 on the parts that lack it.")
    joined = whole.select_cells(np.isin(np.arange(len(cells)), first_cells))
    joined = replace(joined, point_data=point_data, cell_data=cell_data, notes=(*notes,))
    is_lower_cell = is_lower.repeat(cell_counts)[first_cells]
    mesh = JoinedMesh(joined, _find_patches(joined, is_lower_cell), cell_masks)
    if len(part_dims) == 1:
        return mesh

    # A part that covers the mesh is a function on it, and no material or boundary.
    members, solid_count = {}, (~is_lower_cell).sum()
    for name, dim in part_dims.items():
        is_member = np.array(names) == name
        is_member_cell = is_member.repeat(cell_counts) & ~is_ghost_cell
        cell_count = len(np.unique(cells[is_member_cell]))
        if name and (is_lower[is_member].any() or cell_count < solid_count):
            corners = whole.cells.select_rows(is_member_cell).values
            members[dim, cell_count, name] = (
                corners if dim else nodes[is_member.repeat(node_counts)]
            )
    return _assign_part_types(mesh, members)


def _concatenate_blocks(blocks: Sequence[Block]) -> Block:
    """Return the points and cells of all `blocks`, without their arrays."""
    node_counts, face_counts = [len(b.points) for b in blocks], [len(b.faces.sizes) for b in blocks]
    cell_faces = [block.cell_faces or Ragged.create_empty(len(block.types)) for block in blocks]
    return Block(
        np.concatenate([block.points for block in blocks]),
        Ragged.concatenate_tables([block.cells for block in blocks], node_counts),
        np.concatenate([block.types for block in blocks]),
        faces=Ragged.concatenate_tables([block.faces for block in blocks], node_counts),
        cell_faces=Ragged.concatenate_tables(cell_faces, face_counts) if any(face_counts) else None,
    )


def _number_owned(
    nodes: np.ndarray,  # [rows] labels that are equal for the copies of a node
    cells: Ragged,
    is_ghost_node: np.ndarray,  # [rows]
    is_ghost_cell: np.ndarray,  # [cells]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index in the joined mesh of each node and each cell, or -1 if it is dropped."""
    is_kept = np.zeros(nodes.max() + 1, bool)
    is_kept[nodes[~is_ghost_node]] = True
    is_kept[nodes[cells.select_rows(is_ghost_cell).values]] = False
    is_kept[nodes[cells.select_rows(~is_ghost_cell).values]] = True
    # Cells with the same nodes have the same sum of random 64-bit keys.
    keys = np.random.default_rng(0).integers(1 << 63, size=len(is_kept), dtype=np.uint64)
    sums = np.cumulative_sum(keys[nodes[cells.values]], include_initial=True)[cells.offsets]
    cell_labels = np.unique(np.diff(sums), return_inverse=True)[1]
    return (
        _renumber_labels(np.where(is_kept[nodes], nodes, -1), is_ghost_node),
        _renumber_labels(np.where(is_ghost_cell, -1, cell_labels), is_ghost_cell),
    )


def _assign_part_types(
    mesh: JoinedMesh, members: dict[tuple[int, int, str], np.ndarray]
) -> JoinedMesh:
    """Type each node by its smallest part. `members` is keyed by dimension, size and name."""
    node_type = np.zeros(len(mesh.block.points), np.int64)
    for key in sorted(members, reverse=True):
        node_type[members[key][members[key] >= 0]] = hash_type_name(key[2])
    type_names = {hash_type_name(name): name for *_, name in members}
    return replace(mesh, node_type=node_type, type_names=type_names) if members else mesh


def _find_first(labels: np.ndarray, priorities: np.ndarray) -> np.ndarray:  # [distinct labels]
    """Return the first row of least priority for each nonnegative label, in the labels' order."""
    order = np.lexsort((priorities, labels))
    return order[np.diff(labels[order], prepend=-1) > 0]


def _renumber_labels(labels: np.ndarray, is_ghost: np.ndarray) -> np.ndarray:
    """Number `labels` in the order of the rows that own them. The label -1 remains."""
    first_rows = np.sort(_find_first(labels, is_ghost))
    table = np.full(labels.max(initial=0) + 2, -1)
    table[labels[first_rows]] = np.arange(len(first_rows))
    return table[labels]


def _merge_arrays(
    label: str,
    tables: Sequence[_Arrays],  # of each block
    counts: Sequence[int],  # each block's rows
    targets: np.ndarray,  # [rows] the index in the result, or -1
    priorities: np.ndarray,  # [rows] only a target's rows of least priority are used
    notes: list[str],
) -> tuple[_Arrays, _Arrays]:
    """Return each array on the targets, and a mask of the targets on which it has a value."""
    arrays, masks, target_count = {}, {}, targets.max(initial=-1) + 1
    for name in dict.fromkeys(name for table in tables for name in table):
        pieces = [table[name] for table in tables if name in table]
        pieces = [piece.reshape(len(piece), -1) for piece in pieces if len(piece)]
        if len({(piece.shape[1], piece.dtype.kind in "biuf") for piece in pieces}) > 1:
            raise InputError(
                f"The partitions of {label} have different channel counts for '{name}'."
            )
        if not pieces or name in GHOST_ARRAYS:
            continue
        is_present = np.repeat([name in table for table in tables], counts)
        values, rows, ranks = np.concatenate(pieces), targets[is_present], priorities[is_present]
        first = _find_first(rows, ranks)
        merged = arrays[name] = np.zeros((target_count, values.shape[1]), values.dtype)
        best_ranks = np.full(target_count + 1, -1)
        merged[rows[first]], best_ranks[rows[first]] = values[first], ranks[first]
        masks[name], is_used = best_ranks[:-1] >= 0, ranks == best_ranks[rows]
        if values.dtype.kind == "f" and is_used.sum() > len(first):
            # Averaging the differences keeps equal copies exact.
            rows, changes = rows[is_used], np.zeros(merged.shape)
            np.add.at(changes, rows, values[is_used] - merged[rows])
            if np.abs(changes).max() > 1e-5 * np.abs(merged).max():
                notes.append(f"'{name}' is discontinuous, so a node has the mean of its values.")
            merged += changes / np.bincount(rows, minlength=target_count).clip(1)[:, None]
    return arrays, masks


def _find_patches(block: Block, is_lower: np.ndarray) -> np.ndarray:  # [cells] bool
    """Return the cells among `is_lower` whose nodes all belong to one of the other cells."""
    is_patch = is_lower.copy()
    if is_lower.any():
        lower, solid = block.cells.select_rows(is_lower), block.cells.select_rows(~is_lower)
        shared_counts = lower.to_matrix(len(block.points)) @ solid.to_matrix(len(block.points)).T
        is_patch[is_lower] = shared_counts.max(axis=1).toarray() >= lower.sizes
    return is_patch
