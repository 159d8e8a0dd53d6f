"""Read the JSON sidecar files of published data sets, and infer splits from file names."""

import functools
import re
from pathlib import Path

import pydantic

from simgnn.errors import add_error_context

_SPLIT_PATTERN = re.compile(r"(train|val|test)(ing|id|idation)?([-_.]?\d.*)?")


def find_sidecar_file(path: Path, name: str) -> Path | None:
    """Return the sibling of `path` whose lowercased name is `name`, or None."""
    if not (file := path.parent / name).is_file():
        directory = path.parent.absolute()
        file = path.parent / _list_names(directory, directory.stat().st_mtime_ns).get(name, name)
    return file if file.is_file() else None


@functools.lru_cache(4)
def _list_names(directory: Path, modification_time: int) -> dict[str, str]:
    """Map lowercased names to file names. Each of a directory's many files looks for a sidecar."""
    return {file.name.lower(): file.name for file in directory.iterdir()}


def read_json[Model: pydantic.BaseModel](file: Path, model: type[Model]) -> Model:
    with add_error_context(file):
        return model.model_validate_json(file.read_text("utf-8-sig", errors="replace"))


def infer_split(path: Path, match_prefix: bool = False) -> str:
    """Return the split in a file name such as `test.h5` or `test_3.npz`, or `train` by default.

    With `match_prefix`, any text may follow the full name of a split, as in `test_a.npz`.
    """
    match = _SPLIT_PATTERN.fullmatch(path.stem.lower())
    if match_prefix and path.stem.lower().startswith(("test", "valid")):
        match = _SPLIT_PATTERN.match(path.stem.lower())
    return match[1].replace("val", "valid") if match else "train"
