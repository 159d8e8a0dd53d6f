"""Convert a VTK data set of any type to a frame."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from simgnn.formats.assembly.columns import build_frame, normalize_name
from simgnn.formats.assembly.parts import overlay_parts
from simgnn.formats.assembly.raw_frame import RawFrame, merge_parts
from simgnn.formats.vtk.blocks import INTERNAL_PREFIXES, Block, leave_out_blocks, read_blocks
from simgnn.formats.vtk.joining import GHOST_ARRAYS, JoinedMesh, join_blocks
from simgnn.formats.vtk.topology import extract_cells

# The last word of the name of a label that is stored as floats, such as `MaterialId`.
_LABEL_WORDS = re.compile(
    r"(id|\w*type|tag|marker|label|mat|material|region|zone|domain|subdomain|part|block|element"
    r"|specie|attribute|physical)(id)?s?"
)
_TIMED_NAME = re.compile(
    r"(.+?)[\s_@]+(?:t|time)\s*[=_]?\s*(\d+(?:\.\d+)?(?:e[-+]?\d{1,2})?)s?", re.IGNORECASE
)


def convert_to_frame(
    label: str, data: Any, is_partitioned: bool = False, **attributes: Any
) -> RawFrame:
    """Merge the blocks of the VTK object `data` into one frame with the RawFrame `attributes`.

    If `is_partitioned`, a block is a concatenation of pieces, and its coincident nodes are merged.
    """
    blocks = [replace(block, has_seams=is_partitioned) for block in read_blocks(label, data)]
    return convert_blocks(label, blocks, **attributes)


def convert_blocks(label: str, blocks: Sequence[Block], **attributes: Any) -> RawFrame:
    """Merge `blocks` into one frame. Meshes are joined, and particles are merged by part."""
    # foamToVTK also writes the boundary, which duplicates nodes of the internal mesh.
    is_internal = ["internal" in map(normalize_name, block.path) for block in blocks]
    if any(is_internal) and any("boundary" in block.path for block in blocks):
        blocks = leave_out_blocks(blocks, is_internal, "the internal mesh is read")
    if attributes.get("time") is None:
        attributes["time"] = next((b.time for b in blocks if b.time is not None), None)
    meshes, parts = [block for block in blocks if len(block.types)], defaultdict(list)
    for block in blocks:
        if not len(block.types):
            parts[block.name].append(block)
    frames = {}
    if meshes:
        for name, members in list(parts.items()):
            if name in {b.name for b in meshes} or _are_mesh_nodes(members, meshes):
                meshes += [block for block in parts.pop(name) if len(block.points)]
        mesh_name = meshes[0].name or "mesh"
        frames[mesh_name] = _convert_meshes(label, meshes, attributes)
    elif all(len(v) == 1 and v[0].point_data.keys() & GHOST_ARRAYS for v in parts.values()):
        # Ghosts have their owners in other blocks, so these are partitions whatever their names.
        parts = defaultdict(list, {"": list(blocks)})
    for name, members in parts.items():
        frames[name or "particles"] = _convert_joined(label, members, attributes)
    if not frames:
        return RawFrame(label, np.zeros((0, 3)), time=attributes["time"])
    return merge_parts(list(frames.values()), list(frames))


def split_timed_arrays(blocks: Sequence[Block]) -> Iterator[tuple[float | None, Sequence[Block]]]:
    """Yield each time and its blocks, if arrays such as `displacement_t0.5` are frames.

    Otherwise yield `blocks` once, without a time.
    """
    series: dict[str, dict[float, str]] = defaultdict(dict)  # the array names by stem and time
    for block in blocks:
        for name in (*block.point_data, *block.cell_data):
            if match := _TIMED_NAME.fullmatch(name):
                series[match[1]][float(match[2])] = name
    # `t1` and `t2` alone are usually tangential directions.
    series = {k: v for k, v in series.items() if len(v) > 1 and not v.keys() <= {1, 2}}
    if not series:
        yield None, blocks
        return
    timed_names = {name for names in series.values() for name in names.values()}
    tables = [table for block in blocks for table in (block.point_data, block.cell_data)]
    constants = [{k: v for k, v in table.items() if k not in timed_names} for table in tables]
    for time in sorted({time for names in series.values() for time in names}):
        arrays = [
            constant | {k: table[v[time]] for k, v in series.items() if v.get(time) in table}
            for constant, table in zip(constants, tables, strict=True)
        ]
        pairs = zip(blocks, itertools.batched(arrays, 2, strict=True), strict=True)
        yield time, [replace(b, point_data=p, cell_data=c) for b, (p, c) in pairs]


def _are_mesh_nodes(particles: Sequence[Block], meshes: Sequence[Block]) -> bool:
    """Return whether `particles` is a node set of `meshes`, or empty."""
    points, nodes = (
        np.concatenate([block.points for block in blocks]).astype(np.float64).view("V24")
        for blocks in (particles, meshes)
    )
    return not len(points) or bool(np.isin(points, nodes).all())


def _convert_meshes(label: str, blocks: Sequence[Block], attributes: dict[str, Any]) -> RawFrame:
    """Join `blocks`, or overlay them if they are different fields on the same domain."""
    layers = defaultdict(list)
    is_one_mesh = all(
        np.array_equal(block.cells.values, blocks[0].cells.values)
        and np.array_equal(block.points, blocks[0].points)
        for block in blocks[1:]
    )
    for block in blocks:
        layers[block.name if is_one_mesh else "", block.array_names].append(block)
    names_by_layer = [arrays for _, arrays in layers]
    is_disjoint = sum(map(len, names_by_layer)) == len(frozenset().union(*names_by_layer))
    if len(layers) > 1 and (
        is_one_mesh or (is_disjoint and len({block.dim for block in blocks}) == 1)
    ):
        frames = [_convert_joined(label, members, attributes) for members in layers.values()]
        parts = overlay_parts(frames, [members[0].name for members in layers.values()])
        if len(parts) == 1:
            return next(iter(parts.values()))
    return _convert_joined(label, blocks, attributes)


def _convert_joined(label: str, blocks: Sequence[Block], attributes: dict[str, Any]) -> RawFrame:
    nonempty_blocks = [block for block in blocks if len(block.points)]
    mesh = join_blocks(label, nonempty_blocks) if nonempty_blocks else None
    if mesh is None or not len(mesh.block.points):
        return RawFrame(label, np.zeros((0, 3)), time=attributes["time"])
    block, notes = mesh.block, list(mesh.block.notes)
    arrays = {k: v for k, v in block.point_data.items() if not k.startswith(INTERNAL_PREFIXES)}
    arrays = _average_cell_data(mesh, notes) | arrays
    cells = cell_types = None
    if len(block.types):
        cells, cell_types = extract_cells(label, block.select_cells(~mesh.is_patch).build_grid())
    frame = build_frame(
        label, arrays, block.points, cells=cells, cell_types=cell_types, **attributes
    )
    if frame.node_type is None and mesh.node_type is not None:
        type_names = frame.declared.type_names | mesh.type_names
        declared = frame.declared.model_copy(update={"type_names": type_names})
        frame = replace(frame, node_type=mesh.node_type, declared=declared)
    return frame.with_notes(*notes)


def _average_cell_data(mesh: JoinedMesh, notes: list[str]) -> dict[str, np.ndarray]:
    """Move cell data to the nodes: the mean of a node's cells, or their most frequent label."""
    block, arrays = mesh.block, {}
    for name, values in block.cell_data.items():
        if name.startswith(INTERNAL_PREFIXES):
            continue
        if name in block.point_data or values.dtype.kind not in "biuf":
            reason = "a node array has its name" if name in block.point_data else "it holds text"
            notes.append(f"The cell array '{name}' is left out, since {reason}.")
            continue
        mask = mesh.cell_masks.get(name, np.ones(len(values), bool))
        mask = mask & ~mesh.is_patch if (mask & ~mesh.is_patch).any() else mask
        values, cells = values.reshape(len(values), -1)[mask], block.cells.select_rows(mask)
        last_word = "".join(re.findall(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+", name)[-1:]).lower()
        is_float = values.dtype.kind == "f"
        is_label = not is_float or bool(
            _LABEL_WORDS.fullmatch(last_word) and not (values % 1).any()
        )
        if is_label and len(np.unique(values)) == len(values) == len(block.types) > 2:
            notes.append(f"The cell array '{name}' is left out, since it identifies the cells.")
            continue
        incidence = cells.to_matrix(len(block.points)).T.tocsr()  # [nodes, cells]
        counts = np.diff(incidence.indptr)
        if not counts[block.cells.values].all():
            notes.append(f"'{name}' is 0 on the parts that lack it.")
        if is_label:
            columns = [_vote_labels(incidence, column) for column in values.T]
            node_values = np.column_stack(columns).astype(values.dtype if is_float else np.float64)
        else:
            node_values = (incidence @ values / counts.clip(1)[:, None]).astype(values.dtype)
        # The prefix keeps integers from being read as the nodes' own types or identifiers.
        is_prefixed = (
            not is_float or build_frame("", {name: np.arange(2)}, np.eye(2)).ids is not None
        )
        arrays[f"cell {name}" if is_prefixed else name] = node_values
    return arrays


def _vote_labels(incidence: sparse.csr_array, values: np.ndarray) -> np.ndarray:  # [nodes]
    """Return the most frequent of each node's cell `values`, or 0.

    The label of fewer cells wins a tie, so that a layer one cell thick does not vanish.
    """
    labels, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    one_hot = sparse.csr_array((np.ones(len(values)), indices, np.arange(len(values) + 1)))
    votes = (incidence @ one_hot).tocoo()
    order = np.lexsort((votes.col, counts[votes.col], -votes.data, votes.row))
    winners = order[np.diff(votes.row[order], prepend=-1) > 0]
    result = np.zeros(incidence.shape[0], labels.dtype)
    result[votes.row[winners]] = labels[votes.col[winners]]
    return result
