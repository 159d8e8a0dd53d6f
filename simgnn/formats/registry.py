"""The table of readers. To add a format, write its module and add a row to `READERS`."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from simgnn.config import DataSettings
from simgnn.errors import InputError
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.hooks import Hook, call_hook
from simgnn.formats.isolation import iterate_isolated
from simgnn.formats.text.files import strip_compression_suffix

# In a directory, a single file with this priority value or more ranks below all other formats:
# it is usually the geometry or configuration next to a sequence of frames.
MIN_DEMOTED_PRIORITY = 5
REJECTING_PRIORITY = 10  # of the rows that only explain why a file is not data


@dataclass(frozen=True)
class Reader:
    """A file format. It requires `open`, `frames` or both; `open` is tried first."""

    name: str  # shown in the list of supported formats
    suffixes: str = ""  # lowercase and space-separated; empty matches any file
    _: KW_ONLY
    priority: int = MIN_DEMOTED_PRIORITY  # the lowest value wins in a directory of mixed formats

    detect: Hook | None = None  # (path) -> bool, checked after `suffixes`
    detect_in_search: Hook | None = None  # (path) -> bool, skipped for a file that the user lists
    is_compressible: bool = False  # one of `suffixes` may be followed by one such as `.gz`
    explicit_only: bool = False  # never matches in a directory search
    # The source is a directory that satisfies `detect`. `suffixes` then identify marker files,
    # which stand for their parent directory.
    is_directory: bool = False

    open: Hook | None = None  # (path, settings) -> Dataset, or None to fall back to `frames`
    frames: Hook | None = None  # (path, settings) -> Iterator[RawFrame]
    is_isolated: bool = False  # `frames` uses a native parser, so it runs in a worker process
    references: Hook | None = None  # (path) -> Iterable[Path], the other files that it reads

    is_index: bool = False  # its `references` are frames, so their unlisted siblings are named
    is_auxiliary: Hook | None = None  # (path) -> bool, for files to exclude from the sequences
    # (sequences, auxiliary files, read_frames) -> a function that yields their merged frames,
    # or None for the default grouping
    merge_sequences: Hook | None = None

    def has_suffix(self, path: Path) -> bool:
        path = strip_compression_suffix(path) if self.is_compressible else path
        return path.suffix.lower() in self.suffixes.split()

    def matches_file(self, path: Path, is_explicit: bool) -> bool:
        if self.is_directory or (self.explicit_only and not is_explicit):
            return False
        if self.suffixes and not self.has_suffix(path):
            return False
        hooks = (self.detect,) if is_explicit else (self.detect, self.detect_in_search)
        return all(call_hook(hook, path) for hook in hooks if hook)

    def read_frames(self, path: Path, settings: DataSettings) -> Iterator[RawFrame]:
        assert self.frames is not None
        return (iterate_isolated if self.is_isolated else call_hook)(self.frames, path, settings)


# The first matching row reads a file, so rows with `suffixes` precede those that match by content.
# fmt: off
READERS = (
    Reader("OpenFOAM", ".foam .openfoam", is_directory=True,
           detect=".probes:is_openfoam_case", frames=".openfoam.reader:read_frames",
           is_isolated=True),
    # In a directory, a TOML file is usually a solver's configuration.
    Reader("TOML case", ".toml", priority=0, explicit_only=True, open=".toml_case:open_file",
           references=".toml_case:find_references"),
    Reader("TFRecord", ".tfrecord .tfrecords", priority=0, open=".containers:open_tfrecord"),
    Reader("VTK index", ".pvd .series", priority=1, is_index=True,
           open=".vtk.paraview_reader:open_export", frames=".vtk.files:read_indexed_frames",
           is_isolated=True, references=".vtk.index:find_references"),
    Reader("XDMF", ".xdmf .xmf", priority=2,
           frames=".xdmf.reader:read_frames", is_isolated=True,
           references=".xdmf.document:find_references"),
    Reader("Exodus II", priority=2, detect=".meshes.exodus_files:is_exodus",
           detect_in_search=".meshes.exodus_files:has_results", frames=".meshes.exodus:read_frames",
           is_isolated=True, references=".meshes.exodus_files:find_references",
           is_auxiliary=".meshes.exodus_files:is_secondary_file"),
    Reader("EnSight", ".case .encas", priority=2, detect=".meshes.ensight_case:is_case_file",
           frames=".meshes.ensight:read_frames", is_isolated=True,
           references=".meshes.ensight_case:find_references"),
    Reader("Nek5000 index", ".nek5000 .nek3d .nek2d", priority=1,
           frames=".meshes.nek5000:read_indexed_frames",
           references=".meshes.nek5000:find_index_references"),
    Reader("Nek5000 field file", priority=2, detect=".meshes.nek5000:is_field_file",
           frames=".meshes.nek5000:read_frames", references=".meshes.nek5000:find_field_references",
           is_auxiliary=".meshes.nek5000:is_secondary_piece"),
    Reader("LS-DYNA d3plot", priority=2, detect=".meshes.d3plot_files:is_d3plot",
           frames=".meshes.d3plot:read_frames", is_isolated=True,
           references=".meshes.d3plot_files:find_family_files",
           is_auxiliary=".meshes.d3plot_files:is_state_file"),
    # Precedes the rows that match any HDF5 file. A lone CGNS file is often only the grid.
    Reader("CGNS", priority=5, detect=".meshes.cgns_tree:is_cgns",
           frames=".meshes.cgns:read_frames",
           is_isolated=True, references=".meshes.cgns_tree:find_references"),
    Reader("partitioned VTK", ".vtm .pvtu .pvtp .pvti .pvtr .pvts", priority=4,
           frames=".vtk.files:read_frames", is_isolated=True,
           references=".vtk.index:find_references"),
    Reader("VTK", ".vtk .vtu .vtp .vti .vtr .vts", priority=5, frames=".vtk.files:read_frames",
           is_isolated=True, is_auxiliary=".vtk.splishsplash:is_body",
           merge_sequences=".vtk.splishsplash:merge_sequences"),
    Reader("MeshGraphNets .npz", ".npz", priority=0,
           detect=".meshgraphnets:is_mesh_npz", open=".meshgraphnets:open_npz"),
    Reader("PySPH .npz", ".npz", priority=4,
           detect=".sph:is_pysph_npz", frames=".sph:read_npz_frames"),
    Reader("NumPy", ".npy .npz", priority=7, detect=".arrays:has_position_array",
           detect_in_search=".arrays:has_position_shape",
           open=".arrays:open_file", frames=".arrays:read_frames"),
    Reader("CB-Geo .npz", ".npz", priority=0, detect_in_search=".containers:is_cbgeo_npz",
           open=".containers:open_cbgeo_npz"),
    Reader("GNS rollout pickle", ".pkl .pickle", priority=9,
           detect_in_search=".containers:is_rollout_pickle",
           open=".containers:open_rollout_pickle"),
    Reader("CB-Geo checkpoint (for `simgnn adopt`)", ".pt .pth", priority=REJECTING_PRIORITY,
           open=".checkpoint:reject_checkpoint"),
    Reader("VTKHDF", priority=2, detect=".probes:is_vtkhdf",
           open=".vtk.paraview_reader:open_export", frames=".vtk.files:read_hdf_frames",
           is_isolated=True, references=".vtk.index:find_hdf5_references"),
    Reader("JAX-SPH, PySPH or CB-Geo MPM HDF5", priority=4,
           detect=".sph:is_hdf5_frame", frames=".sph:read_hdf5_frames"),
    Reader("simgnn HDF5", priority=6,
           detect="simgnn.data.native:is_native_file", open="simgnn.data.native:open_native",
           references=".vtk.index:find_hdf5_references"),
    Reader("CB-Geo HDF5", priority=0, detect=".gns:is_cbgeo_hdf5", open=".gns:open_hdf5"),
    Reader("LagrangeBench", priority=0,
           detect=".lagrangebench:is_split_file", open=".lagrangebench:open_file"),
    # Matches every other explicit HDF5 file, and reports what it is.
    Reader("other HDF5 (not read)", priority=REJECTING_PRIORITY, detect="h5py:is_hdf5",
           detect_in_search=".other_hdf5:has_known_layout", open=".other_hdf5:reject_file"),
    Reader("LAMMPS dump", priority=3, detect=".text.lammps:is_dump",
           detect_in_search=".text.lammps:is_atom_dump",
           open=".text.lammps:open_runs", frames=".text.lammps:read_frames"),
    # These follow LAMMPS, whose dumps may be named `.xyz`, `.txt` or `.dat`.
    Reader("XYZ", ".xyz .extxyz .exyz", priority=6, is_compressible=True, detect=".text.xyz:is_xyz",
           open=".text.xyz:open_runs", frames=".text.xyz:read_frames"),
    Reader("CSV", ".csv .tsv .txt .dat .xyz", priority=8, is_compressible=True,
           detect_in_search=".text.csv_particles:is_particle_table",
           open=".text.csv_particles:open_runs", frames=".text.csv_particles:read_frames"),
)
# fmt: on


def find_file_reader(path: Path, is_explicit: bool) -> Reader | None:
    """Return the reader of `path`. If there is none, raise if `is_explicit`, or return None."""
    reader = next((r for r in READERS if r.matches_file(path, is_explicit)), None)
    if reader is None and is_explicit:
        names = "; ".join(r.name for r in READERS)
        raise InputError(f"{path} is not in a supported format: {names}.")
    return reader


def find_directory_reader(directory: Path) -> Reader | None:
    """Return the reader that opens `directory` as a single source, or None."""
    return next(
        (r for r in READERS if r.is_directory and r.detect and call_hook(r.detect, directory)), None
    )


def is_directory_marker(path: Path) -> bool:
    return any(reader.is_directory and reader.has_suffix(path) for reader in READERS)
