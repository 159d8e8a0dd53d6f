"""The files of an LS-DYNA d3plot family. This module does not import lasso-python."""

import re
from pathlib import Path

from simgnn.formats.assembly.file_sequences import get_natural_sort_key

# `d3plot` has the mesh, and `d3plot01` and so on the states.
_FILE_NAME = re.compile(r"(?:(?:.*[._])?d3plot|.+\.ptf)(\d*)", re.IGNORECASE)


def is_d3plot(path: Path) -> bool:
    return bool(_FILE_NAME.fullmatch(path.name))


def is_state_file(path: Path) -> bool:
    return path.name[-1].isdigit()


def find_family_files(path: Path, suffix_pattern: str = r"\d+") -> list[Path]:
    """Return the files whose names are that of `path` followed by `suffix_pattern`."""
    pattern = re.compile(re.escape(path.name) + suffix_pattern)
    files = (file for file in path.parent.iterdir() if pattern.fullmatch(file.name))
    return sorted(files, key=get_natural_sort_key)
