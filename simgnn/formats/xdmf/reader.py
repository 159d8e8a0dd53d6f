"""Read XDMF with ElementTree and h5py.

VTK's reader crashes on some spellings of XInclude, and silently drops finite element functions.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from simgnn.config import DataSettings
from simgnn.errors import InputError, add_error_context
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.vtk.blocks import Block, normalize_block
from simgnn.formats.vtk.files import build_step_frame
from simgnn.formats.vtk.index import group_steps
from simgnn.formats.xdmf.arrays import ArrayReader, check_item_size
from simgnn.formats.xdmf.document import MAX_DEPTH, XdmfDocument, get_keyword
from simgnn.formats.xdmf.grids import add_attributes, read_mesh

_MAX_VISITS_PER_ELEMENT = 64  # includes of includes could otherwise expand exponentially

type _MeshKey = tuple[Element, Element]  # a Topology and a Geometry


@dataclass(frozen=True)
class _Leaf:
    """A uniform Grid."""

    mesh: _MeshKey
    attributes: list[Element]
    path: tuple[str, ...]  # the names of its spatial collections, and its own
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _Entry:
    """The leaves that one series has at one time."""

    series: Hashable  # the Grid itself, until a collection or its siblings make it a series
    time: float | None
    leaves: list[_Leaf]


def read_frames(path: Path, settings: DataSettings) -> Iterator[RawFrame]:
    """Yield each time step, with the grids and functions of all collections at that time."""
    document = XdmfDocument(path)
    with ArrayReader(document) as reader:
        with _catch_parser_errors(path):
            for item in document.root.iter("DataItem"):
                check_item_size(item)
            entries = _GridWalker(reader).list_entries()
        entries, static_leaves, notes = _split_static_entries(entries)
        meshes: dict[_MeshKey, Block] = {}
        # A collection without times counts its steps.
        counters: Counter[Hashable] = Counter()
        keys = []
        for entry in entries:
            counters[entry.series] += 1
            keys.append(
                (counters[entry.series] if entry.time is None else entry.time, entry.series)
            )
        for index, group in enumerate(group_steps(keys) or [[]]):
            time = entries[group[0]].time if group else None
            label = f"{path}, step {index}" if time is None else f"{path}, time {time:g}"
            leaves = [leaf for k in group for leaf in entries[k].leaves] + static_leaves
            with _catch_parser_errors(path):
                keys_used = dict.fromkeys(leaf.mesh for leaf in leaves)
                meshes = {key: meshes.get(key) or read_mesh(reader, *key) for key in keys_used}
                blocks = _read_blocks(reader, label, leaves, meshes)
            yield build_step_frame(path, label, blocks, time, settings).with_notes(*notes)


@contextmanager
def _catch_parser_errors(path: Path) -> Iterator[None]:
    """Report what NumPy and h5py raise for arrays that contradict their descriptions."""
    with add_error_context(path):
        try:
            yield
        except InputError:
            raise
        except (ValueError, TypeError, LookupError, OverflowError, OSError, RuntimeError) as error:
            raise InputError(f"The data does not match its description: {error}") from None


def _split_static_entries(entries: Sequence[_Entry]) -> tuple[list[_Entry], list[_Leaf], list[str]]:
    """Return the entries of series in time, the leaves that hold at all times, and notes."""
    counts = Counter(entry.series for entry in entries)
    is_transient = max(counts.values(), default=0) > 1
    timed, static, notes = [], [], []
    start = min((e.time or 0.0 for e in entries if counts[e.series] > 1), default=0.0)
    for entry in entries:
        if counts[entry.series] > 1 if is_transient else entry.time is not None:
            timed.append(entry)
        elif entry.time is None or entry.time <= start:
            static += entry.leaves
        else:  # a result, which earlier frames must not see
            names = [a.get("Name", "unnamed") for leaf in entry.leaves for a in leaf.attributes]
            notes += [f"'{k}' is left out, since only time {entry.time:g} has it." for k in names]
    if not timed:
        return [], static, []
    # A mesh without attributes exists to be included, or is a copy of the steps' own meshes.
    used = {element for entry in timed for leaf in entry.leaves for element in leaf.mesh}
    unused = [leaf for leaf in static if not leaf.attributes and not used & set(leaf.mesh)]
    notes += [f"The grid '{leaf.path[-1]}' is left out: it has no time or data." for leaf in unused]
    if names := [a.get("Name", "unnamed") for leaf in static for a in leaf.attributes]:
        notes.append(f"Written once, and used in every frame: {', '.join(dict.fromkeys(names))}.")
    return timed, [leaf for leaf in static if leaf.attributes], notes


def _read_blocks(
    reader: ArrayReader, label: str, leaves: Sequence[_Leaf], meshes: dict[_MeshKey, Block]
) -> list[Block]:
    """Return a block for each mesh of `leaves`, with the attributes of all leaves on it."""
    by_mesh = defaultdict(list)
    for leaf in leaves:
        by_mesh[leaf.mesh].append(leaf)
    blocks = []
    for key, members in by_mesh.items():
        notes = tuple(note for leaf in members for note in leaf.notes)
        block = replace(meshes[key], path=members[0].path, notes=notes)
        block = add_attributes(reader, block, [a for leaf in members for a in leaf.attributes])
        blocks.append(normalize_block(label, block))
    return blocks


class _GridWalker:
    def __init__(self, reader: ArrayReader) -> None:
        self.reader, self.document, self.visit_count = reader, reader.document, 0

    def list_entries(self) -> list[_Entry]:
        roots = self.document.get_children(self.document.root, "Xdmf")
        domains = [d for root in roots for d in self.document.get_children(root, "Domain")]
        entries = [e for domain in domains for e in self._visit_children(domain, (), 0)]
        if not entries:
            raise InputError("No Xdmf/Domain/Grid element has a mesh.")
        return entries

    def _visit_children(self, parent: Element, path: tuple[str, ...], depth: int) -> list[_Entry]:
        """Return the entries of a domain or spatial collection. Its timed grids are a series."""
        entries, counts = [], Counter[float]()
        for grid in self.document.get_children(parent, "Grid"):
            for entry in self._visit_grid(grid, path, depth + 1):
                if entry.series is grid and entry.time is not None:
                    counts[entry.time] += 1
                    entry = replace(entry, series=(parent, counts[entry.time]))
                entries.append(entry)
        return entries

    def _visit_grid(self, grid: Element, path: tuple[str, ...], depth: int) -> list[_Entry]:
        self.visit_count += 1
        max_visit_count = _MAX_VISITS_PER_ELEMENT * len(self.document.files)
        if depth > MAX_DEPTH or self.visit_count > max_visit_count:
            raise InputError("The grids include each other in a cycle.")
        times, path = self._read_times(grid), (*path, grid.get("Name", ""))
        steps = self.document.get_children(grid, "Grid")
        if get_keyword(grid, "CollectionType") == "temporal":
            entries = []
            for index, step in enumerate(steps):
                inner = self._visit_grid(step, path, depth + 1)
                time = next((entry.time for entry in inner if entry.time is not None), None)
                time = times[index] if time is None and index < len(times) else time
                entries.append(_Entry((grid,), time, [leaf for e in inner for leaf in e.leaves]))
            return entries
        time = times[0] if times else None
        if steps or get_keyword(grid, "GridType") in ("collection", "tree"):
            inner = self._visit_children(grid, path, depth)
            if time is None:
                return inner
            return [_Entry(grid, time, [leaf for entry in inner for leaf in entry.leaves])]
        return [_Entry(grid, time, [self._read_leaf(grid, path)])]

    def _read_leaf(self, grid: Element, path: tuple[str, ...]) -> _Leaf:
        topologies, geometries, attributes, sets = (
            self.document.get_children(grid, tag)
            for tag in ("Topology", "Geometry", "Attribute", "Set")
        )
        if not topologies or not geometries:
            raise InputError(f"The Grid '{path[-1]}' requires a Topology and a Geometry.")
        notes = tuple(f"The set '{s.get('Name', '')}' is left out." for s in sets)
        return _Leaf((topologies[0], geometries[0]), attributes, path, notes)

    def _read_times(self, grid: Element) -> Sequence[float]:
        """Return the time of `grid`, or the times of its steps."""
        for element in self.document.get_children(grid, "Time"):
            if "Value" in element.attrib:
                times = np.array([float(element.attrib["Value"])])
            else:
                times = self.reader.read_items(element)[0].astype(np.float64).ravel()
            if get_keyword(element, "TimeType", "Type") == "hyperslab":
                start, stride, _ = times
                times = start + stride * np.arange(len(self.document.get_children(grid, "Grid")))
            if not all(map(math.isfinite, times)):
                raise InputError(f"The Grid '{grid.get('Name', '')}' has no valid time.")
            return times.tolist()
        return []
