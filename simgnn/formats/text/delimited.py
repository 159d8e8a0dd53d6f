"""Parse delimited text with any common separator, title rows, blank rows and units."""

import csv
import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from simgnn.errors import InputError
from simgnn.formats.text.files import open_text

_SEPARATORS = (",", ";", "\t", "|", " ")
_MAX_HEADER_LINES = 60  # the header must be within this many lines of the start
_UNIT_SUFFIX = re.compile(r"\s*(\[(?!\d+\])[^\]]*\]|\((?![xyzXYZ]\))[^)]*\))\s*$")
_BLANK_CHARACTERS = " \t,;|\"'\r\n\xa0\x1a"
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_GROUPED_DIGITS = {  # by decimal mark
    ".": re.compile(r"[-+]?\d{1,3}([,' \xa0\u202f]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?\d{1,3}([.' \xa0\u202f]\d{3})+(,\d*)?"),
}
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?]|#+[,;\t]+[-\d])")  # not a comment
_ACCOUNTING_NEGATIVE = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")
_NUMBER_PREFIX = re.compile(r"[-+]?(\.|[\d.]+[eEdD][-+]?)?")  # not yet a number
_AMBIGUOUS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    names: list[str]  # without units; "" for an unnamed column
    separator: str
    lines: list[str]  # the data rows
    line_numbers: list[int]  # of each data row, starting at 1
    preamble: list[list[str]]  # the cells of the lines above the header

    @classmethod
    def read(
        cls, path: Path, is_header: Callable[[list[str]], bool], header_description: str
    ) -> Table:
        """Read `path`, whose header is the first line with names that satisfy `is_header`."""
        with open_text(path) as stream:
            lines = stream.readlines()
        _join_quoted_lines(lines)
        if "\0" in "".join(lines[:2]):
            raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.")
        match = find_header(lines, is_header)
        if match is None:
            first_line = next((line.strip() for line in lines if line.strip(_BLANK_CHARACTERS)), "")
            raise InputError(
                f"{path} has no header row with {header_description}. "
                f"Its first line is: {first_line[:200]!r}"
            )
        header_index, separator = match
        header = lines[header_index].strip(_BLANK_CHARACTERS)  # repeated in concatenated files
        row_indices = [
            index
            for index in range(header_index + 1, len(lines))
            if not _is_blank(lines[index]) and lines[index].strip(_BLANK_CHARACTERS) != header
        ]
        preamble = [
            _split_line(line, separator) for line in lines[:header_index] if not _is_blank(line)
        ]
        names = _parse_names(lines[header_index], separator)
        rows = [lines[index] for index in row_indices]
        return cls(path, names, separator, rows, [index + 1 for index in row_indices], preamble)

    def split_row(self, line: str) -> list[str]:
        """Return the cells of `line` up to the last nonempty one, with decimal points."""
        return [c.replace(",", ".") for c in _trim_empty_cells(_split_line(line, self.separator))]

    def ends_without_newline(self, line_numbers: list[int]) -> bool:
        """Return whether the file ends with the last character of the last of `line_numbers`."""
        is_last = bool(line_numbers) and line_numbers[-1] == self.line_numbers[-1]
        return is_last and self.lines[-1][-1] not in _BLANK_CHARACTERS

    def find_incomplete_row(self) -> int | None:
        """Return the last row's line number if the file ends before that row's last number."""
        if len(self.lines) < 2 or self.lines[-1].endswith("\n"):
            return None
        previous, last = map(self.split_row, self.lines[-2:])
        if not any(parse_number(cell) is not None for cell in last):
            return None  # a footer
        # Only text may be absent from the last column.
        needs_number = parse_number("".join(previous[-1:])) is not None
        cell_count = len(last if needs_number else _split_line(self.lines[-1], self.separator))
        lacks_digits = needs_number and _NUMBER_PREFIX.fullmatch(last[-1])
        is_incomplete = cell_count < len(previous) or lacks_digits or self.lines[-1].count('"') % 2
        return self.line_numbers[-1] if is_incomplete else None

    def drop_last_row(self) -> Table:
        return replace(self, lines=self.lines[:-1], line_numbers=self.line_numbers[:-1])

    def parse_columns(
        self, ignored_names: Collection[str]
    ) -> tuple[dict[str, np.ndarray], list[int]]:
        """Return the named, nonempty columns as float64 or as text, and each row's line number.

        A column in `ignored_names` may contain anything.
        """
        names = [name for name in self.names if name]
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"{self.path} has two columns named '{duplicates[0]}'.")
        try:
            delimiter = None if self.separator == " " else self.separator
            values = np.loadtxt(self.lines or ["0"], delimiter=delimiter, comments=None, ndmin=2)
            if self.lines and values.shape[1] == len(self.names):
                columns = {name: values[:, k] for k, name in enumerate(self.names) if name}
                return columns, self.line_numbers
        except ValueError:
            pass  # quotes, text, decimal commas or invalid values: parse cell by cell
        cells, line_numbers = self.split_cells()
        cells |= {name: ["0"] * len(line_numbers) for name in cells if name in ignored_names}
        decimal_mark = self.detect_decimal_mark(cells)
        return {
            name: self.parse_column(name, column, line_numbers, decimal_mark)
            for name, column in cells.items()
            if any(column) or not column
        }, line_numbers

    def split_cells(self) -> tuple[dict[str, list[str]], list[int]]:
        """Return each named column as text, and the line numbers. Drop footers and unit rows."""
        rows = [_trim_empty_cells(_split_line(line, self.separator)) for line in self.lines]
        line_numbers, column_count = list(self.line_numbers), len(self.names)

        def is_text_row(row: list[str]) -> bool:
            return not any(
                parse_number(cell) is not None or _DECIMAL_COMMA.fullmatch(cell) for cell in row
            )

        if not all(map(is_text_row, rows)):
            while is_text_row(rows[0]):
                del rows[0], line_numbers[0]
            while is_text_row(rows[-1]) and len(rows[-1]) < len(_trim_empty_cells(self.names)):
                del rows[-1], line_numbers[-1]
        if rows and all(len(row) == column_count + 1 for row in rows) and self.separator != " ":
            rows = [row[1:] for row in rows]  # R writes row names without a column header
        for row, line_number in zip(rows, line_numbers, strict=True):
            if len(row) > column_count:
                raise InputError(
                    f"{self.path}, line {line_number}: {len(row)} values, but the header has "
                    f"{column_count} columns."
                )
        return {
            name: [row[k] if k < len(row) else "" for row in rows]
            for k, name in enumerate(self.names)
            if name
        }, line_numbers

    def detect_decimal_mark(self, cells: dict[str, list[str]]) -> str:
        comma_cells = [
            c for column in cells.values() for c in column if "," in c and c[-1].isdigit()
        ]
        if any(
            _DECIMAL_COMMA.fullmatch(c) and not _AMBIGUOUS_COMMA.fullmatch(c) for c in comma_cells
        ):
            return ","
        if any("." in cell and _GROUPED_DIGITS[","].fullmatch(cell) for cell in comma_cells):
            return ","
        ambiguous_cell = next((c for c in comma_cells if _AMBIGUOUS_COMMA.fullmatch(c)), None)
        point_cells = (c for column in cells.values() for c in column if "." in c)
        if not ambiguous_cell or any(parse_number(c) is not None for c in point_cells):
            return "."
        if self.separator == ";":
            return ","
        raise InputError(
            f"{self.path}: '{ambiguous_cell}' may have a decimal comma or a thousands separator. "
            "Write numbers with a decimal point and no thousands separator."
        )

    def parse_column(
        self, name: str, column: list[str], line_numbers: list[int], decimal_mark: str
    ) -> np.ndarray:
        """Convert `column` to float64, or keep it as text if under a fifth of it is numeric."""
        if column and all(cell.lower() in ("true", "false") for cell in column):
            return np.array([cell.lower() == "true" for cell in column], np.float64)
        if decimal_mark == "." and "_" not in "".join(column):
            with suppress(ValueError):
                return np.array(column, np.float64)
        values = list(map(functools.cache(lambda cell: parse_number(cell, decimal_mark)), column))
        if column and 5 * (len(values) - values.count(None)) < len(values) - column.count(""):
            return np.array(column)
        if None in values:
            index = values.index(None)
            cell = column[index]
            reason = f"is '{cell[:60]}', which is not a number" if cell else "is empty"
            raise InputError(f"{self.path}, line {line_numbers[index]}: '{name}' {reason}.")
        return np.array(values, np.float64)


def find_header(lines: list[str], is_header: Callable[[list[str]], bool]) -> tuple[int, str] | None:
    """Return the header's line index and separator, or None.

    A title may also satisfy `is_header`, so a line that matches the next row's width is preferred.
    """
    leading_lines, candidates = lines[: 2 * _MAX_HEADER_LINES], []
    for index, line in enumerate(leading_lines[:_MAX_HEADER_LINES]):
        for separator in _SEPARATORS:
            names = _parse_names(line, separator)
            if is_header(names):
                next_rows = [
                    _split_line(row, separator)
                    for row in leading_lines[index + 1 :]
                    if not _is_blank(row)
                ][:5]
                column_count = len(_trim_empty_cells(names))
                if not next_rows or column_count <= len(next_rows[0]) <= len(names) + 1:
                    return index, separator
                candidates += [(index, separator)] * (separator != " ")
    return candidates[-1] if candidates else None


def parse_number(cell: str, decimal_mark: str = ".") -> float | None:
    cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    if match := _ACCOUNTING_NEGATIVE.fullmatch(cell):
        cell = f"-{match[1] or match[2]}"
    if _GROUPED_DIGITS[decimal_mark].fullmatch(cell):
        cell = re.sub(rf"[^-+\d{decimal_mark}]", "", cell)
    if "_" in cell:  # float() would parse 1_2 as 12
        return None
    try:
        # Fortran writes the exponent of a double with D.
        return float(re.sub(r"(?<=\d)[dD](?=[-+]\d)", "e", cell).replace(decimal_mark, "."))
    except ValueError:
        return None


def _join_quoted_lines(lines: list[str]) -> None:
    """Join the `lines` of each multiline quoted cell in place. Blank lines preserve numbering."""
    unbalanced_indices = [index for index, line in enumerate(lines) if line.count('"') % 2]
    for first, last in zip(unbalanced_indices[::2], unbalanced_indices[1::2], strict=False):
        if re.search(r'(^|[,;\t])"[^"]*$', lines[first]) and last - first < _MAX_HEADER_LINES:
            joined_line = "".join(lines[first : last + 1]).replace("\n", " ")
            lines[first : last + 1] = [joined_line] + [""] * (last - first)


def _split_line(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = " ".join(line.split())
    try:
        row = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return [line]
    return [cell.strip().strip("'") for cell in row]


def _parse_names(line: str, separator: str) -> list[str]:
    line = line[:100_000].lstrip("#%/ ")
    if separator == " ":
        # Attach each unit to the preceding name.
        line = re.sub(r" (?=[\[(])", "", " ".join(line.split()))
    return [_UNIT_SUFFIX.sub("", cell[:200]) for cell in _split_line(line, separator)]


def _trim_empty_cells(row: list[str]) -> list[str]:
    end = len(row)
    while end and not row[end - 1]:
        end -= 1
    return row[:end]


def _is_blank(line: str) -> bool:
    content = line.lstrip(_BLANK_CHARACTERS)
    return content[:1] in ("", "#", "%") and not _SPREADSHEET_ERROR.match(content)
