"""Test that one trajectory gives the same arrays and inferences however it is written."""

import gzip
import itertools

import mesh_writers
import numpy as np
import pytest
import vtk_writers
from synthetic import make_falling_block, make_gas, make_grid_mesh
from writers import format_lammps_dump, format_rows, load_trajectory, write_index

import simgnn
from simgnn import Trajectory
from simgnn.schema import flatten_keys

DT = 0.25


def round_to_float32(values):
    return values.astype(np.float32).astype(np.float64)


def make_particles(seed):
    """Return a block that bounces on a floor, or a periodic gas. Neither box is declared."""
    if seed % 2:
        position = make_gas(seed, side=4, dim=3, frames=16).position
    else:
        position = make_falling_block(seed, frames=16, floor=0.17, speed=0.002, dim=3).position
    heat = np.random.default_rng(seed).random(position.shape[1]) * 0.9 ** np.arange(16)[:, None]
    return Trajectory(round_to_float32(position), DT, fields={"heat": round_to_float32(heat)})


def make_mesh(seed):
    points, cells = make_grid_mesh((4, 4, 3), jitter=0.05, seed=seed)
    heat = np.sin(points @ [1, 2, 3] + seed) * 0.9 ** np.arange(8)[:, None]
    fields = {"heat": round_to_float32(heat)}
    return Trajectory(round_to_float32(points)[None], DT, fields=fields, cells=cells)


def make_rows(trajectory, rng):  # [frames, nodes, 5] shuffled rows of id, x, y, z and heat
    ids = np.broadcast_to(np.arange(trajectory.nodes)[:, None], trajectory.fields["heat"].shape)
    frames = np.dstack([ids, trajectory.position, trajectory.fields["heat"]])
    return np.array([rng.permutation(rows) for rows in frames])


def make_grids(trajectory):
    ids = {"id": np.arange(trajectory.nodes)} if trajectory.cells is None else {}
    frames = zip(itertools.cycle(trajectory.position), trajectory.fields["heat"])
    return [
        vtk_writers.make_grid(x, trajectory.cells, heat=heat[:, 0], **ids) for x, heat in frames
    ]


def split_at_restart(frames, rng):
    """Return two lists of frame numbers and frames. The second repeats the end of the first."""
    restart_frame, numbered_frames = rng.integers(2, len(frames) - 3), list(enumerate(frames))
    return numbered_frames[: restart_frame + rng.integers(4)], numbered_frames[restart_frame:]


def format_dump(numbered_frames):
    """Format frames of rows. A dump always declares its box, and the gas fills a periodic one."""
    numbered_frames = list(numbered_frames)
    is_gas = np.ptp(numbered_frames[0][1][:, 1]) > 0.5
    box = "pp pp pp" + "\n0 1" * 3 if is_gas else "ss ss ss" + "\n-9 9" * 3
    return "".join(
        f"ITEM: TIME\n{frame * DT}\n"
        + format_lammps_dump([rows], "id x y z heat", box).replace("STEP\n0", f"STEP\n{frame}")
        for frame, rows in numbered_frames
    )


def write_dump(directory, trajectory, rng):
    text = format_dump(enumerate(make_rows(trajectory, rng)))
    (directory / "a.dump.gz").write_bytes(gzip.compress(text.encode()))


def write_dump_partitions(directory, trajectory, rng):
    for rank, frames in enumerate(np.array_split(make_rows(trajectory, rng), 3, axis=1)):
        (directory / f"dump.{rank}").write_text(format_dump(enumerate(frames)))


def write_dump_restart_files(directory, trajectory, rng):
    for run, frames in enumerate(split_at_restart(make_rows(trajectory, rng), rng)):
        (directory / f"part{run}.dump").write_text(format_dump(frames))


def write_dump_appended_restart(directory, trajectory, rng):
    runs = split_at_restart(make_rows(trajectory, rng), rng)
    (directory / "a.dump").write_text("".join(map(format_dump, runs)))


def write_csv(directory, trajectory, rng):
    frames = [np.insert(x, 0, k * DT, axis=1) for k, x in enumerate(make_rows(trajectory, rng))]
    (directory / "a.csv").write_text("time,id,x,y,z,heat\n" + format_rows(np.vstack(frames)))


def write_xyz(directory, trajectory, rng):
    header = f"{trajectory.nodes}\nProperties=id:I:1:pos:R:3:heat:R:1 Time="
    frames = enumerate(make_rows(trajectory, rng))
    text = "".join(f"{header}{k * DT}\n{format_rows(rows, ' ')}" for k, rows in frames)
    (directory / "a.xyz").write_text(text)


def write_npz(directory, trajectory, rng):
    np.savez(directory / "a", position=trajectory.position, dt=DT, **trajectory.fields)


def write_native(directory, trajectory, rng):
    simgnn.save(trajectory, directory / "a.h5")


def write_vtkhdf(directory, trajectory, rng):
    simgnn.export(trajectory, directory / "a.vtkhdf")


def write_pvd_restart(directory, trajectory, rng):
    entries = []
    for run, frames in enumerate(split_at_restart(make_grids(trajectory), rng)):
        for frame, grid in frames:
            entries.append((frame * DT, f"run{run}_{frame}.vtu"))
            grid.save(directory / entries[-1][1])
    write_index(directory / "a.pvd", entries)


def write_ghost_partitions(directory, trajectory, rng):
    grids = make_grids(trajectory)
    owners = rng.integers(3, size=grids[0].n_cells)
    frames = [vtk_writers.split_grid(grid, owners, rng) for grid in grids]
    vtk_writers.write_partitions(directory, rng.choice(["pvtu", "vtm", "pvd"]), frames)


def write_xdmf(directory, mesh, rng):
    writer = vtk_writers.XdmfWriter(directory, "HDF")
    geometry = writer.format_mesh(mesh.position[0], mesh.cells, "Hexahedron")
    bodies = [geometry + writer.format_attribute("heat", x[:, 0]) for x in mesh.fields["heat"]]
    writer.save(vtk_writers.format_series("mesh", bodies))


def write_exodus(directory, mesh, rng):
    times, fields = DT * np.arange(mesh.frames), {"heat": mesh.fields["heat"][..., 0]}
    blocks = {"mesh": ("HEX8", mesh.cells)}
    mesh_writers.write_exodus(directory / "a.e", mesh.position[0], blocks, times, fields)


def write_cgns(directory, mesh, rng):
    zones, solutions = (
        {"mesh": (mesh.position[0], mesh.cells)},
        {"heat": mesh.fields["heat"][..., 0]},
    )
    mesh_writers.write_cgns(
        directory / "a.cgns", zones, DT * np.arange(mesh.frames), {"mesh": solutions}
    )


def sort_nodes(trajectory):
    """Return the positions, the field and the cells' nodes in an order of their own."""
    order = np.lexsort(trajectory.position[0].T)
    cells = [] if trajectory.cells is None else np.sort(np.argsort(order)[trajectory.cells])
    arrays = trajectory.position[:, order], trajectory.fields["heat"][:, order]
    return *arrays, sorted(map(tuple, cells))


def infer_properties(trajectory):
    """Return the inferred metadata, without the names and bounds that only some formats store."""
    inferred = flatten_keys(simgnn.inspect(trajectory)["inferred"])
    is_closed = np.array(inferred["sides.walls"]) | np.array(inferred["sides.periodic"])[:, None]
    inferred["sides.bounds"] = np.array(inferred["sides.bounds"], float)[is_closed]
    names = [
        name
        for name in inferred
        if not name.startswith(("type_names", "sides.inset", "sides.period_tolerance"))
    ]
    return {name: inferred[name] for name in names}


COMMON_WRITERS = [write_native, write_vtkhdf, write_pvd_restart, write_ghost_partitions]
PARTICLE_WRITERS = [
    write_dump, write_dump_partitions, write_dump_restart_files, write_dump_appended_restart,
    write_csv, write_xyz, write_npz,
]  # fmt: skip


@pytest.mark.parametrize(
    ("make_trajectory", "seed", "writers"),
    [
        (make_particles, 0, COMMON_WRITERS + PARTICLE_WRITERS),
        (make_particles, 1, COMMON_WRITERS + PARTICLE_WRITERS),
        (make_mesh, 2, [*COMMON_WRITERS, write_xdmf, write_exodus, write_cgns]),
    ],
)
def test_format_partitions_and_restart_change_nothing(tmp_path, make_trajectory, seed, writers):
    rng, expected = np.random.default_rng(seed), make_trajectory(seed)
    expected_properties = infer_properties(expected)
    for write_source in writers:
        (directory := tmp_path / write_source.__name__).mkdir()
        write_source(directory, expected, rng)
        actual = load_trajectory(directory)
        np.testing.assert_equal(sort_nodes(actual), sort_nodes(expected), directory.name)
        properties = infer_properties(actual)
        assert properties.keys() == expected_properties.keys(), directory.name
        for name, value in expected_properties.items():
            try:
                np.testing.assert_allclose(
                    np.array(properties[name], float), np.array(value, float), 1e-5, 1e-9,
                    err_msg=f"{directory.name}: {name}",
                )  # fmt: skip
            except ValueError:  # text
                assert properties[name] == value, (directory.name, name)
