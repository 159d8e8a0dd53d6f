"""Format detection that is cheap to import, for readers whose modules import VTK."""

from collections.abc import Callable
from pathlib import Path

import h5py

from simgnn.data import hdf5
from simgnn.formats.openfoam.case import has_mesh


def probe_hdf5(path: Path, predicate: Callable[[h5py.Group], bool]) -> bool:
    """Return whether `path` is an HDF5 file whose root group satisfies `predicate`."""
    if not h5py.is_hdf5(path):
        return False
    with hdf5.open_group(path) as root:
        return predicate(root)


def is_vtkhdf(path: Path) -> bool:
    return probe_hdf5(path, lambda root: "VTKHDF" in root)


def is_openfoam_case(directory: Path) -> bool:
    pieces = (directory, directory / "processor0")
    return (directory / "system" / "controlDict").is_file() or any(map(has_mesh, pieces))
