"""A writer of one trajectory, at any size, for each format that simgnn reads."""

import gzip
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pyvista

import simgnn

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import mesh_writers
import vtk_writers
from openfoam_writer import CaseWriter
from writers import encode_particle_record, format_lammps_dump, format_rows, shuffle_rows

MIN_NODE_COUNT = 64
# The smaller node count, frame count and trajectory count, by the cost of reading.
BULK_SIZES, TEXT_SIZES, MESH_SIZES = (160_000, 1000, 20), (4800, 40, 8), (8000, 10, 4)


class Run:
    """A bar of hexahedra with a temperature, and its nodes as drifting particles."""

    def __init__(self, node_count: int, frame_count: int, seed: int) -> None:
        self.shape = (node_count // 16, 4, 4)
        self.points, self.cells = mesh_writers.make_grid(*self.shape)
        self.times = np.arange(frame_count) / 4
        self.heat = self.points @ [1, 2, 3] + self.times[:, None] + seed  # [frames, nodes]
        jitter = np.random.default_rng(seed).random(self.points.shape) / 10
        self.position = (self.points + jitter + self.times[:, None, None] / 100).astype(np.float32)
        self.types = np.full(len(self.points), 5)

    def build_grid(self, frame: int) -> pyvista.UnstructuredGrid:
        grid = pyvista.UnstructuredGrid({pyvista.CellType.HEXAHEDRON: self.cells}, self.points)
        grid["heat"] = self.heat[frame]
        return grid


@dataclass(frozen=True)
class Format:
    reader: str  # its name in the registry
    write: Callable[[Path, Run], object]  # to a path without a suffix: a file stem or a directory
    sizes: tuple[int, int, int]  # 0 where the format has no such dimension
    variant: str = ""
    pattern: str = ""  # of the sources in the directory; by default the directory is the source


def write_each_frame(write_frame: Callable[[Path, Run, int], object]) -> Callable:
    def write_series(directory: Path, run: Run) -> None:
        directory.mkdir()
        for frame in range(len(run.times)):
            write_frame(directory / f"frame_{frame}", run, frame)

    return write_series


def write_toml_case(stem: Path, run: Run) -> None:
    block = f"[[block]]\nlow = [0, 0]\nhigh = [{len(run.points) // 8}, 8]\n"
    Path(f"{stem}.toml").write_text(f"spacing = 1\n{block}")


def write_xdmf(directory: Path, run: Run) -> None:
    directory.mkdir()
    writer = vtk_writers.XdmfWriter(directory, "HDF")
    mesh = writer.format_mesh(run.points, run.cells, "Hexahedron")
    bodies = [mesh + writer.format_attribute("heat", heat) for heat in run.heat]
    writer.save(vtk_writers.format_series("bar", bodies))


def write_vtk_partitions(directory: Path, run: Run, container: str) -> None:
    frames = [
        [grid.extract_cells(half) for half in np.array_split(range(len(run.cells)), 2)]
        for grid in map(run.build_grid, range(len(run.times)))
    ]
    index = vtk_writers.write_partitions(directory, container, frames, compression=None)
    if container != "pvd":
        index.unlink()


def write_vtk_particles(stem: Path, run: Run, frame: int) -> None:
    (rows,) = shuffle_rows(run.position[frame, None], frame)
    cloud = pyvista.PolyData(rows[:, 1:])
    cloud["id"] = rows[:, 0]
    cloud.save(f"{stem}.vtk")


def write_mesh_npz(stem: Path, run: Run) -> None:
    cells = run.cells[None, :, [0, 1, 3, 4]]
    np.savez(stem, mesh_pos=run.points[None], cells=cells, heat=run.heat[..., None])


def write_pysph_frame(stem: Path, run: Run, frame: int) -> None:
    particles = {"fluid": {"arrays": dict(zip("xyz", run.position[frame].T, strict=True))}}
    np.savez(stem, particles=particles, solver_data={"t": float(run.times[frame])})


def write_rollout_pickle(stem: Path, run: Run) -> None:
    rollout = dict.fromkeys(["predicted_rollout", "ground_truth_rollout"], run.position[1:])
    Path(f"{stem}.pkl").write_bytes(pickle.dumps(rollout | {"initial_positions": run.position[:1]}))


def write_hdf5(stem: Path, arrays: dict[str, np.ndarray]) -> None:
    with h5py.File(f"{stem}.h5", "w") as file:
        file.update(arrays)


def write_published_hdf5(stem: Path, run: Run, position_name: str) -> None:
    write_hdf5(stem, {f"0/{position_name}": run.position, "0/particle_type": run.types})
    stem.with_name("metadata.json").write_text('{"dt": 0.25}')


def format_dump(run: Run) -> bytes:
    box = f"ff ff ff\n0 {run.shape[0] + 9}\n0 9\n0 9"
    return format_lammps_dump(shuffle_rows(run.position), "id x y z", box).encode()


def write_xyz(stem: Path, run: Run) -> None:
    with Path(f"{stem}.xyz").open("w") as file:
        for time, position in zip(run.times, run.position, strict=True):
            header = f"{len(position)}\nProperties=species:S:1:pos:R:3 Time={time}"
            np.savetxt(file, position, "Ar %.8g %.8g %.8g", header=header, comments="")


def write_csv_frame(stem: Path, run: Run, frame: int) -> None:
    (rows,) = shuffle_rows(run.position[frame, None], frame)
    Path(f"{stem}.csv").write_text("id,x,y,z\n" + format_rows(rows))


def write_exodus(stem: Path, run: Run) -> None:
    halves = np.array_split(run.cells, 2)
    blocks = {name: ("HEX8", cells) for name, cells in zip("ab", halves, strict=True)}
    node_sets = {"floor": np.flatnonzero(run.points[:, 2] == 0)}
    mesh_writers.write_exodus(
        f"{stem}.e", run.points, blocks, run.times, {"heat": run.heat}, node_sets=node_sets
    )


def write_ensight(directory: Path, run: Run) -> None:
    nodes, faces = mesh_writers.extract_cells(run.cells[: len(run.cells) // 3, :4])
    parts = {"bar": (run.points, "hexa8", run.cells), "floor": (run.points[nodes], "quad4", faces)}
    directory.mkdir()
    variables = {("scalar per node", "heat"): {"bar": run.heat}}
    mesh_writers.write_ensight(directory / "bar.case", parts, run.times, variables)


def write_cgns(stem: Path, run: Run) -> None:
    zones, solutions = {"bar": (run.points, run.cells)}, {"bar": {"Temperature": run.heat}}
    boundaries = {"bar": {"floor": run.cells[: len(run.cells) // 3, :4]}}
    mesh_writers.write_cgns(f"{stem}.cgns", zones, run.times, solutions, boundaries)


def write_nek5000(directory: Path, run: Run, has_index: bool) -> None:
    directory.mkdir()
    points = mesh_writers.make_spectral_points((len(run.points) // 48, 1, 1), order=3)
    for step, time in enumerate(run.times):
        arrays = ({} if step else {"X": points}) | {"T": points[:, 2:] + time}
        file = directory / f"bar0.f{step + 1:05}"
        mesh_writers.write_nek_field_file(file, time, arrays, np.arange(len(points)) + 1)
    if has_index:
        text = f"filetemplate: bar%01d.f%05d\nfirsttimestep: 1\nnumtimesteps: {len(run.times)}\n"
        (directory / "bar.nek5000").write_text(text)


def write_d3plot(directory: Path, run: Run) -> None:
    directory.mkdir()
    mesh_writers.write_d3plot(
        directory / "d3plot",
        timesteps=run.times,
        node_coordinates=run.points,
        node_displacement=run.position,
        element_solid_node_indexes=run.cells,
        element_solid_part_indexes=np.arange(len(run.cells)) % 2,
        element_solid_stress=np.ones((len(run.times), len(run.cells), 1, 6)),
    )


def write_openfoam(directory: Path, run: Run, processor_count: int) -> None:
    counts = tuple(count - 1 for count in run.shape)
    CaseWriter(counts, {}, "binary", processor_count).write_case(directory, run.times.tolist())


# fmt: off
FORMATS = (
    Format("OpenFOAM", lambda p, r: write_openfoam(p, r, 0), MESH_SIZES),
    Format("OpenFOAM", lambda p, r: write_openfoam(p, r, 2), MESH_SIZES, "decomposed"),
    Format("TOML case", write_toml_case, (16_000, 0, 20), pattern="*.toml"),
    Format("TFRecord", lambda p, r: Path(f"{p}.tfrecord").write_bytes(
        encode_particle_record(r.position, r.types)), BULK_SIZES),
    Format("VTK index", lambda p, r: write_vtk_partitions(p, r, "pvd"), (4800, 5, 2)),
    Format("XDMF", write_xdmf, MESH_SIZES),
    Format("Exodus II", write_exodus, MESH_SIZES),
    Format("EnSight", write_ensight, MESH_SIZES),
    Format("Nek5000 index", lambda p, r: write_nek5000(p, r, True), TEXT_SIZES),
    Format("Nek5000 field file", lambda p, r: write_nek5000(p, r, False), TEXT_SIZES),
    Format("LS-DYNA d3plot", write_d3plot, MESH_SIZES),
    Format("CGNS", write_cgns, (8000, 10, 2)),
    Format("partitioned VTK", lambda p, r: write_vtk_partitions(p, r, "pvtu"), (4800, 5, 2)),
    Format("VTK", write_each_frame(write_vtk_particles), MESH_SIZES, "particles"),
    Format("VTK", write_each_frame(
        lambda p, r, k: r.build_grid(k).save(f"{p}.vtu", compression=None)), MESH_SIZES, "mesh"),
    Format("MeshGraphNets .npz", write_mesh_npz, (32_000, 1000, 20)),
    Format("PySPH .npz", write_each_frame(write_pysph_frame), (32_000, 40, 8)),
    Format("NumPy", lambda p, r: np.save(p, r.position), BULK_SIZES),
    Format("CB-Geo .npz", lambda p, r: np.savez(
        p, a=np.array([r.position, r.types, None], object)[:2]), BULK_SIZES),
    Format("GNS rollout pickle", write_rollout_pickle, BULK_SIZES),
    Format("VTKHDF", lambda p, r: simgnn.export(
        simgnn.Trajectory(r.position), f"{p}.vtkhdf"), (32_000, 20, 4)),
    Format("JAX-SPH, PySPH or CB-Geo MPM HDF5", write_each_frame(
        lambda p, r, k: write_hdf5(p, {"r": r.position[k], "tag": 0 * r.types})), (32_000, 20, 4)),
    Format("simgnn HDF5", lambda p, r: simgnn.save(
        simgnn.Trajectory(r.position), f"{p}.h5"), (160_000, 1000, 8)),
    Format("CB-Geo HDF5", lambda p, r: write_published_hdf5(p, r, "positions"), BULK_SIZES),
    Format("LagrangeBench", lambda p, r: write_published_hdf5(p, r, "position"), BULK_SIZES),
    Format("LAMMPS dump", lambda p, r: Path(f"{p}.dump").write_bytes(format_dump(r)), TEXT_SIZES),
    Format("LAMMPS dump", lambda p, r: Path(f"{p}.dump.gz").write_bytes(
        gzip.compress(format_dump(r), 1)), TEXT_SIZES, "gzip"),
    Format("XYZ", write_xyz, TEXT_SIZES),
    Format("CSV", write_each_frame(write_csv_frame), TEXT_SIZES),
)
# fmt: on
# These rows of the registry only reject a file.
UNMEASURED_READERS = ("CB-Geo checkpoint (for `simgnn adopt`)", "other HDF5 (not read)")
