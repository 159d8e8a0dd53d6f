"""Read a table of each source's parameters and split, which makes a sweep one data set."""

import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from simgnn.console import log
from simgnn.data.dataset import SPLITS
from simgnn.errors import InputError, make_unknown_name_error
from simgnn.formats.assembly.columns import find_name
from simgnn.formats.assembly.components import group_vector_components
from simgnn.formats.search.split_names import SPLIT_BY_WORD
from simgnn.formats.text.delimited import Table

_SOURCE_COLUMNS = (
    "source", "path", "file", "folder", "filename", "directory", "dir", "case", "casename", "run",
    "name", "simulation",
)  # fmt: skip


@dataclass(frozen=True)
class ParameterRow:
    path: Path
    split: str | None  # None keeps the source's split
    parameters: dict[str, float | list[float]]


def read_parameter_table(file: Path, sources: Sequence[Path]) -> list[ParameterRow]:
    """Parse `file`, whose rows each refer to one of `sources` or to a path inside one."""
    table = Table.read(
        file,
        lambda names: len(names) > 1 and find_name(names, _SOURCE_COLUMNS) is not None,
        "a source column (named source, path, file, folder or case) and at least one other column",
    )
    cells, line_numbers = table.split_cells()
    if not line_numbers:
        raise InputError(f"{file} has no rows below its header.")
    source_names = cells.pop(find_name(cells, _SOURCE_COLUMNS) or "")
    splits = cells.pop(find_name(cells, ("split", "set", "subset")) or "", None)
    # An identifier column may be numeric, but is not a parameter.
    while id_column := find_name(cells, (*_SOURCE_COLUMNS, "id", "caseid", "index")):
        del cells[id_column]
    decimal_mark = table.detect_decimal_mark(cells)
    columns = {
        k: table.parse_column(k, v, line_numbers, decimal_mark) for k, v in cells.items() if any(v)
    }
    if text_names := [name for name, column in columns.items() if column.dtype.kind != "f"]:
        log.warning("%s: text columns are not used as parameters: %s.", file, ", ".join(text_names))
    values = {name: column for name, column in columns.items() if name not in text_names}
    for name, components in group_vector_components(values).items():
        if name and components[0][-1].isalpha():
            values[name] = np.column_stack([values.pop(component) for component in components])
    rows, resolver = dict[Path, ParameterRow](), _SourceResolver(file, sources)
    for index, (name, line_number) in enumerate(zip(source_names, line_numbers, strict=True)):
        try:
            path = resolver.resolve_name(name)
            if path.resolve() in rows:
                raise InputError(f"'{name}' is listed twice.")
            if not all(np.isfinite(column[index]).all() for column in values.values()):
                raise InputError("A parameter is NaN or infinite.")
            parameters = {key: column[index].tolist() for key, column in sorted(values.items())}
            split = _parse_split(splits[index]) if splits and splits[index] else None
            rows[path.resolve()] = ParameterRow(path, split, parameters)
        except ValueError as error:  # also raised by pathlib for an invalid path
            raise InputError(f"{file}, line {line_number}: {error}") from None
    covered_paths = {ancestor for path in rows for ancestor in (path, *path.parents)}
    for source in sources:
        if source.resolve() not in covered_paths:
            raise InputError(f"{file} has no row for the source {source}.")
    return list(rows.values())


def _parse_split(text: str) -> str:
    split = SPLIT_BY_WORD.get(text.lower())
    if split is None:
        raise make_unknown_name_error("split", text, SPLITS)
    return split


class _SourceResolver:
    """A lookup of names among the sources first, and then among the children of directories."""

    def __init__(self, table_file: Path, sources: Sequence[Path]) -> None:
        self.table_file, self.sources = table_file, sources
        self.children = [child for path in sources if path.is_dir() for child in path.iterdir()]
        self.paths_by_key: dict[tuple, list[Path]] = defaultdict(list)
        for depth, paths in enumerate((sources, self.children)):
            for path in paths:
                components = tuple(component.lower() for component in path.parts)
                suffixes = (components[start:] for start in range(len(components)))
                for key in (path.resolve(), *suffixes, path.stem.lower()):
                    self.paths_by_key[depth, key].append(path)

    def resolve_name(self, name: str) -> Path:
        path = Path(name.replace("\\", "/")[:1000])
        keys: list[object] = [(self.table_file.parent / path).resolve(), path.resolve()]
        keys += [tuple(component.lower() for component in path.parts), str(path).lower()]
        for depth, key in itertools.product((0, 1), keys if path.name else ()):
            if matches := self.paths_by_key.get((depth, key)):
                if len(matches) > 1:
                    raise InputError(
                        f"'{name}' matches both {matches[0]} and {matches[1]}. Specify its path."
                    )
                return matches[0]
        is_nested = len(path.parts) > 1 and ".." not in path.parts and not path.is_absolute()
        for source in self.sources if is_nested else ():
            if os.path.exists(source / path):  # noqa: PTH110 (Path.exists raises on a long name)
                return source / path
        raise make_unknown_name_error(
            "source", name[:200], [p.name for p in (*self.sources, *self.children)][:40]
        )
