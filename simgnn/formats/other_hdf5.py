"""Explain why an HDF5 file that no reader matches cannot be read."""

import itertools
from pathlib import Path

import h5py

from simgnn.config import DataSettings
from simgnn.data import hdf5
from simgnn.data.dataset import Dataset
from simgnn.errors import InputError
from simgnn.formats.probes import probe_hdf5


def has_known_layout(path: Path) -> bool:
    return probe_hdf5(path, lambda root: "h5md" in root or bool(_identify_grid_layout(root)))


def reject_file(path: Path, settings: DataSettings) -> Dataset:
    with hdf5.open_group(path) as root:
        if "h5md" in root:
            raise InputError(
                f"{path} is an H5MD file, which is not read. Convert it to extended XYZ or to a "
                "LAMMPS dump, for example with MDAnalysis."
            )
        if layout := _identify_grid_layout(root):
            raise InputError(
                f"{path} has the layout of {layout}: arrays on a regular grid, which are not read. "
                "Write the frames as .vti files, or pass nodes and cells to simgnn.Trajectory."
            )
        names = ", ".join(map(str, itertools.islice(root, 8))) or "nothing"
        raise InputError(
            f"{path} is an HDF5 file of an unknown layout. Its root group contains {names}. A "
            'native file has the root attribute format="simgnn". For heavy data, open its XDMF.'
        )


def _identify_grid_layout(root: h5py.Group) -> str | None:
    if "dimensions" in root and any(f"t{order}_fields" in root for order in range(3)):
        return "The Well"
    first_member = root.get(next(iter(root), "."))
    has_samples = isinstance(first_member, h5py.Group) and {"data", "grid"} <= set(first_member)
    return "PDEBench" if has_samples or "x-coordinate" in root else None
