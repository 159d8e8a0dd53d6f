"""Recognition of simgnn's own output in a source directory, where it is not further data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import h5py
import numpy as np

from simgnn.data import hdf5, native
from simgnn.errors import InputError
from simgnn.formats.vtk.paraview_writer import MANIFEST_ATTRIBUTE

_MEDIA_SUFFIXES = (".mp4", ".gif", ".png", ".html", ".htm")


def find_derived_paths(paths: Sequence[Path], root: Path) -> list[Path]:
    """Return the rollouts, the exports and the imports of other files under `root` in `paths`."""
    files = [path for path in paths if path.is_file()]
    exports = [file for file in files if _is_export(file)]
    prefixes = tuple(f"{file.stem}_frames" for file in exports)
    directories = [path for path in paths if path.name.startswith(prefixes) and path.is_dir()]
    return [*exports, *directories, *(file for file in files if _classify_native(file, root))]


def is_replaceable(path: Path, root: Path, is_import: bool) -> bool:
    """Return whether `path`, in the source directory `root`, is earlier output of the same kind."""
    if path.suffix.lower() in _MEDIA_SUFFIXES or _is_export(path):
        return not is_import
    return _classify_native(path, root) == ("import" if is_import else "rollout")


def _classify_native(path: Path, root: Path) -> Literal["rollout", "import"] | None:
    """Return whether `path` is a rollout, an import of files under `root`, or neither."""
    try:
        if not native.is_native_file(path):
            return None
        with hdf5.open_group(path) as file:
            splits = (split for split in file.values() if isinstance(split, h5py.Group))
            first_group = next((group for split in splits for group in split.values()), None)
            if first_group is not None and "first_predicted" in first_group.attrs:
                return "rollout"
            names = np.asarray(file.attrs.get(native.INPUTS_ATTRIBUTE, [])).astype(str).ravel()
    except InputError:  # the reader reports it
        return None
    inputs = [(path.parent / name).resolve() for name in names.tolist()]
    return (
        "import" if any(p.is_relative_to(root.resolve()) and p.exists() for p in inputs) else None
    )


def _is_export(path: Path) -> bool:
    if path.suffix.lower() == ".pvd":
        with path.open("rb") as file:
            return f' {MANIFEST_ATTRIBUTE}="'.encode() in file.read(200)
    if path.suffix.lower() == ".vtkhdf" and h5py.is_hdf5(path):
        with hdf5.open_group(path) as root:
            return MANIFEST_ATTRIBUTE in root.attrs
    return False
