"""Parse the VTK files that list other files: `.pvd`, `.series`, `.vtm` and `.pvtu`, without VTK."""

import itertools
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

import h5py
import numpy as np
import pydantic

from simgnn.config import DataSettings
from simgnn.data import hdf5
from simgnn.errors import InputError
from simgnn.formats.assembly.file_sequences import get_natural_sort_key
from simgnn.formats.metadata import read_json

PARALLEL_SUFFIXES = (".pvtu", ".pvtp", ".pvti", ".pvtr", ".pvts")
_NUMBER = re.compile(r"[\W_]*\d+(?:e[-+]?\d+)?[\W_]*")


@dataclass(frozen=True)
class IndexEntry:
    file: Path
    time: float | None
    part: tuple[str, ...] = ()  # the attributes that distinguish the entries of one step
    name: str = ""  # of the part; equal for the partitions of one part


@dataclass(frozen=True)
class PieceList:
    pieces: list[tuple[Path | None, tuple[str, ...]]]  # each file, and the names of its blocks
    field_data: bytes | None  # an empty PolyData file with the FieldData element, for VTK to decode


class _SeriesEntry(pydantic.BaseModel):
    name: str
    time: float


class _SeriesIndex(pydantic.BaseModel):
    files: list[_SeriesEntry]


def parse_xml(path: Path) -> ElementTree.Element:
    """Parse `path`. Expat resolves no external entity and limits the expansion of internal ones."""
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    try:
        return ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path} is not valid XML: {error}.") from None


def resolve_reference(index: Path, name: str) -> Path:
    """Return the file that `index` calls `name`, a POSIX or Windows path.

    If an absolute path does not exist, the output was moved: its longest suffix that exists next to
    `index` is used.
    """
    if "\0" in name:
        raise InputError(f"{index} lists the invalid file name {name!r}.")
    written = PureWindowsPath(name.strip())
    path, parts = index.parent / written.as_posix(), written.parts[1:] if written.anchor else ()
    suffixes = (index.parent.joinpath(*parts[start:]) for start in range(len(parts)))
    return next((file for file in itertools.chain([path], suffixes) if file.is_file()), path)


def strip_numbers(name: str) -> str:
    """Return `name` without the numbers that count frames and partitions."""
    return _NUMBER.sub(" ", name).strip()


def read_entries(path: Path) -> list[IndexEntry]:
    """Return the entries of a `.pvd` or `.series` index, in the order of the file."""
    if path.suffix.lower() == ".series":
        rows = [
            {"file": e.name, "timestep": str(e.time)} for e in read_json(path, _SeriesIndex).files
        ]
    else:
        rows = [element.attrib for element in parse_xml(path).iter("DataSet")]
    entries = []
    for row in rows:
        try:
            file = resolve_reference(path, row["file"])
            time = float(row["timestep"]) if "timestep" in row else None
        except KeyError, ValueError:
            raise InputError(
                f"Each DataSet in {path} requires a file and a numeric timestep."
            ) from None
        if time is not None and not math.isfinite(time):
            raise InputError(f"{path} gives {file.name} the invalid time {time}.")
        part = tuple(row.get(key, "") for key in ("part", "group", "name"))
        name = next(filter(None, map(strip_numbers, (*part[::-1], file.stem))), "")
        entries.append(IndexEntry(file, time, part, name))
    return entries


def group_steps(entries: Sequence[tuple[float | None, Hashable]]) -> list[list[int]]:
    """Group the indices of (time, part) `entries` into steps, each with a part at most once.

    Parts may be listed step by step or one after the other. A restart repeats a part and a time,
    which starts a new step, so the steps are in written order unless no part's clock goes back.
    """
    steps: list[dict[Hashable, int]] = []
    by_time: dict[float | None, list[dict[Hashable, int]]] = defaultdict(list)
    next_slots: dict[tuple[float | None, Hashable], int] = defaultdict(int)  # into `by_time`
    last_times: dict[Hashable, float] = {}
    step: dict[Hashable, int] = {}
    is_monotonic = True
    for index, (time, part) in enumerate(entries):
        candidates = by_time[time]
        if not index or time != entries[index - 1][0] or part in step:
            while next_slots[time, part] < len(candidates):
                if part not in candidates[next_slots[time, part]]:
                    break
                next_slots[time, part] += 1
            else:
                candidates.append({})
                steps.append(candidates[-1])
            step = candidates[next_slots[time, part]]
        step[part] = index
        is_monotonic &= time is not None and time >= last_times.get(part, time)
        last_times[part] = time or 0.0
    groups = [list(step.values()) for step in steps]
    return sorted(groups, key=lambda group: entries[group[0]][0] or 0.0) if is_monotonic else groups


def read_steps(path: Path) -> tuple[list[list[IndexEntry]], list[IndexEntry]]:
    """Return the simultaneous entries of each step of an index, and its entries for all steps."""
    groups = itertools.groupby(read_entries(path), lambda entry: entry.time)
    entries = [entry for _, group in groups for entry in dict.fromkeys(group)]
    has_times = any(entry.time is not None for entry in entries)
    static_entries = [entry for entry in entries if has_times and entry.time is None]
    entries = [entry for entry in entries if not has_times or entry.time is not None]
    # Some writers omit `part` or always write 0. Then most times are listed repeatedly in a row.
    runs = [list(run) for _, run in itertools.groupby(entries, lambda e: (e.time, e.part))]
    part_count = statistics.median_low(map(len, runs)) if len(runs) > 1 else 1
    keys = [(e.time, (e.part, k % part_count)) for run in runs for k, e in enumerate(run)]
    steps = [[entries[index] for index in group] for group in group_steps(keys)]
    if _is_unordered(steps):
        steps.sort(key=lambda step: step[0].time or 0.0)
    if len(steps) > 2 and len(steps[0]) > len(steps[1]):  # a wall is often written only once
        later_entries = [entry for step in steps[1:] for entry in step]
        later_names, later_parts = {e.name for e in later_entries}, {e.part for e in later_entries}
        singles = [e for e in steps[0] if e.name not in later_names and e.part not in later_parts]
        if len(singles) < len(steps[0]):
            static_entries += singles
            steps[0] = [entry for entry in steps[0] if entry not in singles]
    return steps, static_entries


def find_overwritten_steps(steps: Sequence[Sequence[IndexEntry]]) -> set[int]:
    """Return the steps whose files one step at another time also has, as the later one wrote them.

    Some solvers restart their file counter, but append to the index.
    """
    by_files = defaultdict(list)
    for index, step in enumerate(steps):
        by_files[*(entry.file for entry in step)].append(index)
    if any(len(indices) > 2 for indices in by_files.values()):
        return set()  # the files are repeated on purpose
    return {k[0] for k in by_files.values() if steps[k[0]][0].time != steps[k[-1]][0].time}


def _is_unordered(steps: Sequence[Sequence[IndexEntry]]) -> bool:
    """Return whether `steps` are one run that a script listed out of order, and not a restart."""
    times, files = [step[0].time or 0.0 for step in steps], [step[0].file for step in steps]
    if len(set(times)) < max(len(times), 2):
        return False
    gaps = np.diff(sorted(times))
    has_ordered_names = [files[k] for k in np.argsort(times)] == sorted(
        files, key=get_natural_sort_key
    )
    is_plausible = files == sorted(files) or np.ptp(gaps) < 0.1 * gaps.min()
    return (len(times) > 2 and times == sorted(times)[::-1]) or (has_ordered_names and is_plausible)


def read_pieces(path: Path) -> PieceList:
    """Parse a `.vtm` or a parallel VTK file."""
    root, pieces = parse_xml(path), []
    pending: list[tuple[ElementTree.Element, tuple[str, ...]]] = [(root, ())]
    while pending:
        element, names = pending.pop()
        names += (element.attrib["name"],) if "name" in element.attrib else ()
        file = element.get("Source" if path.suffix.lower() in PARALLEL_SUFFIXES else "file")
        if file or element.tag == "DataSet":
            pieces.append((resolve_reference(path, file) if file else None, names))
        pending += [(child, names) for child in reversed(element)]
    if not pieces and root.get("type") is None:
        raise InputError(f"{path} lists no pieces.")
    field_data, arrays = None, root.find(".//FieldData")
    if arrays is not None:
        document = ElementTree.Element("VTKFile", root.attrib | {"type": "PolyData"})
        piece = ElementTree.Element("Piece", NumberOfPoints="0")
        ElementTree.SubElement(document, "PolyData").extend([arrays, piece])
        field_data = ElementTree.tostring(document)
    # DOLFINx lists each piece once for each function.
    return PieceList(list(dict.fromkeys(pieces)), field_data)


def find_references(path: Path, settings: DataSettings | None = None) -> list[Path]:
    """Return the files that the index, multi-block or parallel file `path` reads, recursively."""
    files, visited = [path], {path.resolve()}
    for file in files:  # grows during the loop
        suffix, children = file.suffix.lower(), []
        if suffix in (".pvd", ".series") and file is path:
            children = [entry.file for entry in read_entries(file)]
        elif suffix in (".vtm", *PARALLEL_SUFFIXES) and file.is_file():
            children = [piece for piece, _ in read_pieces(file).pieces if piece]
        elif suffix in (".vtkhdf", ".hdf") and file.is_file():
            children = find_hdf5_references(file)
        for child in children:
            if child.resolve() not in visited:
                visited.add(child.resolve())
                files.append(child)
    return files[1:]


def find_hdf5_references(path: Path, settings: DataSettings | None = None) -> list[Path]:
    """Return the files behind the external links and virtual datasets of `path`, recursively."""
    files, visited = [path], {path.resolve()}
    for file in files:  # grows during the loop
        for name in _iterate_external_names(file) if h5py.is_hdf5(file) else ():
            child = resolve_reference(file, name)
            if name != "." and child.resolve() not in visited:
                visited.add(child.resolve())
                files.append(child)
    return files[1:]


def _iterate_external_names(path: Path) -> Iterator[str]:
    with hdf5.open_group(path) as root:
        named_links: list[tuple[str, object]] = []
        try:
            root.visititems_links(lambda name, link: named_links.append((name, link)))
            for name, link in named_links:
                if isinstance(link, h5py.ExternalLink):
                    yield link.filename
                elif isinstance(link, h5py.HardLink) and getattr(root[name], "is_virtual", False):
                    yield from (source.file_name for source in root[name].virtual_sources())
        except (RuntimeError, KeyError, ValueError, TypeError, SystemError) as error:
            raise InputError(f"{path} cannot be read as HDF5: {error}") from None
