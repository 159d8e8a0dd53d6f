"""The nodes of a CGNS/HDF5 file that VTK's reader skips. This module does not import VTK."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from simgnn.data import hdf5
from simgnn.errors import InputError
from simgnn.formats.probes import probe_hdf5

_MIXED, _NGON = 20, 22
# The node count of each point, line, triangle and quad type, and of the solids in a MIXED section.
_NODE_COUNTS = dict(
    zip(
        [*range(2, 20), 21, *range(24, 57)],
        (1, 2, 3, 3, 6, 4, 8, 9, 4, 10, 5, 14, 6, 15, 18, 8, 20, 27, 13, 4, 9, 10, 12, 16, 16, 20,
         21, 29, 30, 24, 38, 40, 32, 56, 64, 5, 12, 15, 16, 25, 22, 34, 35, 29, 50, 55, 33, 66, 75,
         44, 98, 125),
        strict=True,
    )
)  # fmt: skip


def is_cgns(path: Path) -> bool:
    return path.suffix.lower() == ".cgns" or probe_hdf5(path, lambda r: "CGNSLibraryVersion" in r)


def find_references(path: Path) -> list[Path]:
    """Return the files that links refer to, such as a grid that a series of solutions shares."""
    files = []

    def visit_link(name: str, link: object) -> None:
        if isinstance(link, h5py.ExternalLink):
            files.append(path.parent / link.filename)

    if h5py.is_hdf5(path):
        with hdf5.open_group(path) as root:
            try:
                root.visititems_links(visit_link)
            except (RuntimeError, ValueError, KeyError) as error:
                raise InputError(f"{path} cannot be read as HDF5: {error}") from None
    return list(dict.fromkeys(files))


def iterate_children(node: h5py.Group, *labels: str) -> Iterator[tuple[str, h5py.Group]]:
    """Yield the name and node of each child with one of `labels`, following links."""
    for name, child in node.items():
        if isinstance(child, h5py.Group) and not name.startswith(" "):
            target = hdf5.get_member(child, " link", h5py.Group) if " path" in child else child
            if bytes(target.attrs.get("label", b"")).decode("latin-1") in labels:
                yield name, target


def read_data(node: h5py.Group) -> np.ndarray:
    return hdf5.read_array(node, " data")


def read_text(node: h5py.Group, label: str, default: str = "") -> str:
    """Return the value of the first child of `node` with `label`, or `default`."""
    texts = (read_data(child).tobytes() for _, child in iterate_children(node, label))
    return next(texts, b"").decode("latin-1").strip("\0 ") or default


def check_zone_counts(zone: h5py.Group) -> None:
    """Raise if a count exceeds the number of stored values, since VTK allocates by the counts."""
    counts = list(np.atleast_2d(read_data(zone))[:2].prod(1, dtype=float))
    stored_count = 0
    for _, node in iterate_children(zone, "GridCoordinates_t", "Elements_t"):
        for name, child in iterate_children(node, "DataArray_t", "IndexRange_t"):
            stored_count += hdf5.get_dataset(child, " data").size
            counts += [np.ptp(read_data(child).astype(float))] if name == "ElementRange" else []
    if not 0 <= min(counts) <= max(counts) <= stored_count:
        raise InputError(f"{zone.name} declares more nodes or cells than it stores.")


def read_boundaries(zone: h5py.Group) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the family or name of each boundary condition, and the indices of its nodes."""
    shape = np.atleast_2d(read_data(zone))[0]
    is_structured = read_text(zone, "ZoneType_t") == "Structured"
    for _, conditions in iterate_children(zone, "ZoneBC_t"):
        for name, condition in iterate_children(conditions, "BC_t"):
            location = read_text(condition, "GridLocation_t", "Vertex")
            for key, child in iterate_children(condition, "IndexRange_t", "IndexArray_t"):
                if not key.startswith(("Point", "Element")):  # such as InwardNormalList
                    continue
                indices = read_data(child).reshape(-1, len(shape) if is_structured else 1) - 1
                is_nodal = location == "Vertex" and key.startswith("Point")
                if is_structured:
                    nodes = _find_structured_nodes(indices, key.endswith("Range"), location, shape)
                elif is_nodal:
                    nodes = np.flatnonzero(_build_mask(indices, key, np.arange(shape[0])))
                else:
                    nodes = _find_element_nodes(zone, indices, key)
                if len(nodes) and not 0 <= nodes.min() <= nodes.max() < np.prod(shape):
                    raise InputError(f"The boundary '{name}' has a node outside its zone.")
                yield read_text(condition, "FamilyName_t", name), np.unique(nodes)


def _build_mask(indices: np.ndarray, key: str, candidates: np.ndarray) -> np.ndarray:
    """Return which of `candidates` are in `indices`: a range or a list, according to `key`."""
    if key.endswith("Range"):
        return (indices.min() <= candidates) & (candidates <= indices.max())
    return np.isin(candidates, indices)


def _find_structured_nodes(
    indices: np.ndarray,  # [2 or entries, dim]
    is_range: bool,
    location: str,
    shape: np.ndarray,  # [dim] node counts
) -> np.ndarray:
    lower, upper = (indices.min(0)[None], indices.max(0)[None]) if is_range else (indices, indices)
    if location != "Vertex":  # a face's index is that of its first corner
        normal_axis = "IJK".find(location[0])
        is_normal = np.arange(len(shape)) == normal_axis if normal_axis >= 0 else lower == upper
        upper = upper + ~is_normal
    is_selected = np.zeros(shape, bool)
    for start, stop in zip(lower, upper + 1, strict=True):
        is_selected[tuple(map(slice, start, stop, strict=True))] = True
    return np.flatnonzero(is_selected.ravel("F"))


def _find_element_nodes(zone: h5py.Group, indices: np.ndarray, key: str) -> np.ndarray:
    nodes = [np.zeros(0, int)]
    for _, section in iterate_children(zone, "Elements_t"):
        children = dict(iterate_children(section, "IndexRange_t", "DataArray_t"))
        if missing_names := {"ElementRange", "ElementConnectivity"} - children.keys():
            raise InputError(f"{section.name} lacks {min(missing_names)}.")
        first, last = read_data(children["ElementRange"]).ravel() - 1
        element_type = int(read_data(section)[0])
        is_supported = element_type in (_MIXED, _NGON) or element_type in _NODE_COUNTS
        if not is_supported or last < indices.min() or first > indices.max():
            continue
        entries = read_data(children["ElementConnectivity"]).ravel()
        if last - first >= len(entries):
            raise InputError(f"{section.name} has fewer entries than elements.")
        has_prefix = element_type == _MIXED  # each element starts with its type, or node count
        if element_type in _NODE_COUNTS:
            offsets = np.arange(last - first + 2) * _NODE_COUNTS[element_type]
        elif "ElementStartOffset" in children:
            offsets = read_data(children["ElementStartOffset"]).ravel()
        else:  # before version 3.4
            has_prefix, offsets = True, np.zeros(last - first + 2, int)
            for index in range(last - first + 1):
                prefix = entries[offsets[index]]
                size = _NODE_COUNTS.get(prefix, -1) if element_type == _MIXED else prefix
                offsets[index + 1] = offsets[index] + 1 + size
        if offsets[0] or offsets[-1] != len(entries) or (np.diff(offsets) < 1).any():
            raise InputError(f"The offsets of {section.name} do not match its connectivity.")
        is_selected = _build_mask(indices, key, np.arange(first, last + 1)).repeat(np.diff(offsets))
        is_selected[offsets[:-1]] &= not has_prefix
        nodes.append(entries[is_selected] - 1)
    return np.concatenate(nodes)
