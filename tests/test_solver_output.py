"""Test solver output: frame order, node matching, time steps, flat axes and format edge cases."""

import gzip
import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
import pyvista
from synthetic import make_falling_block, make_gas, make_grid_mesh
from writers import format_lammps_dump, format_rows, shuffle_rows

import simgnn
from simgnn import InputError
from simgnn.formats.assembly.file_sequences import find_sequences

POSITION_2D, POSITION_3D = (
    make_falling_block(frames=12).position,
    make_falling_block(frames=12, dim=3).position,
)


def load_trajectory(source, **options):
    (entry,) = simgnn.open_dataset(source, **options).entries
    return entry.read()


def make_point_cloud(position, **arrays):
    data = pyvista.PolyData(np.pad(position, ((0, 0), (0, 3 - position.shape[1]))))
    data.point_data.update(arrays)
    return data


def write_frames(directory, name="f_{}.vtp", series=POSITION_2D, frame_numbers=None):
    directory.mkdir(exist_ok=True, parents=True)
    files = [directory / name.format(number) for number in frame_numbers or range(len(series))]
    for file, rows in zip(files, shuffle_rows(series), strict=True):
        make_point_cloud(rows[:, 1:], id=rows[:, 0].astype(int)).save(file)
    return files


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a10 a9 a8", ["a8 a9 a10"]),
        ("t_0.1 t_0.15 t_0.05 t_0.2", ["t_0.05 t_0.1 t_0.15 t_0.2"]),
        ("p_0.10 p_0.9 p_0.8 p_0.11", ["p_0.8 p_0.9 p_0.10 p_0.11"]),
        ("f_2_n70 f_1_n90 f_3_n80", ["f_1_n90 f_2_n70 f_3_n80"]),
        ("r0_f1 r1_f0 r0_f0 r1_f1", ["r0_f0 r0_f1", "r1_f0 r1_f1"]),
        ("Part1 PART0 wall", ["PART0 Part1", "wall"]),
    ],
)
def test_file_names_determine_sequences_and_order(tmp_path, names, expected):
    sequences = find_sequences(tmp_path / f"{name}.vtk" for name in names.split())
    assert [" ".join(file.stem for file in s.files.values()) for s in sequences] == expected


@pytest.mark.parametrize("source_type", ["directory", "pattern", "list", "pvd", "series"])
def test_source_can_be_directory_pattern_list_or_index(tmp_path, source_type):
    files = write_frames(tmp_path)
    make_point_cloud(POSITION_2D[0]).save(tmp_path / "tank.vtp")
    (tmp_path / "log.txt").write_text("step,residual\n1,0.1\n")
    elements = "".join(
        f'<DataSet timestep="{k / 4}" file="{f.name}"/>' for k, f in enumerate(files)
    )
    index_entries = [{"name": file.name, "time": k / 4} for k, file in enumerate(files)][::-1]
    if source_type == "pvd":
        (tmp_path / "all.pvd").write_text(f"<VTKFile><Collection>{elements}</Collection></VTKFile>")
    elif source_type == "series":
        (tmp_path / "f.vtp.series").write_text(json.dumps({"files": index_entries}))
    trajectory = load_trajectory(
        {"pattern": tmp_path / "f_*.vtp", "list": sorted(files)}.get(source_type, tmp_path)
    )
    np.testing.assert_array_equal(trajectory.position, POSITION_2D)
    assert trajectory.dt == (0.25 if source_type in ("pvd", "series") else 1)


def test_subdirectories_map_to_trajectories_and_splits(tmp_path):
    for index, name in enumerate(["train/run2", "train/run10", "Test/run1"]):
        write_frames(tmp_path / name, series=POSITION_2D + index)
    data = simgnn.open_dataset(tmp_path)
    offsets = [
        round(t.position.mean() - POSITION_2D.mean()) for t in (*data["train"], *data["test"])
    ]
    assert offsets == [0, 1, 2]


def test_partitions_are_merged_and_ambiguous_sequences_rejected(tmp_path):
    for frame, position in enumerate(POSITION_2D):
        for name, rows in (("Fluid", np.arange(9, 36)), ("Bound", np.arange(9))):
            node_type = np.full(len(rows), 3 * (name == "Fluid"))
            make_point_cloud(position[rows], Idp=rows, Type=node_type).save(
                tmp_path / f"Part{name}_{frame:04}.vtk"
            )
    trajectory = load_trajectory(tmp_path)
    np.testing.assert_array_equal(trajectory.position, POSITION_2D)
    assert (trajectory.declared.prescribed_types, trajectory.declared.type_names[3]) == (
        (0, 1),
        "fluid",
    )
    write_frames(tmp_path, "PartAll_{}.vtk")
    with pytest.raises(InputError, match=r"several file sequences.*PartAll_\*\.vtk"):
        load_trajectory(tmp_path)


def test_missing_frame_raises_and_irregular_last_frame_is_dropped(tmp_path):
    files = write_frames(tmp_path, frame_numbers=[*range(0, 110, 10), 104])
    assert (load_trajectory(tmp_path).frames, load_trajectory(tmp_path).dt) == (11, 10)
    files[5].unlink()
    with pytest.raises(InputError, match=r"not evenly spaced.*f_40.*f_60"):
        load_trajectory(tmp_path)


def test_varying_steps_are_resampled(tmp_path):
    times = np.cumsum(np.random.default_rng(0).uniform(0.07, 0.13, 20))
    rows = [[t, k, k + t**2, t] for t in times for k in range(3)]
    (tmp_path / "a.csv").write_text("time,id,x,y\n" + format_rows(np.array(rows)))
    trajectory = load_trajectory(tmp_path)
    assert trajectory.dt == 0.1
    np.testing.assert_allclose(
        trajectory.position[:, 0, 0], (times[0] + 0.1 * np.arange(trajectory.frames)) ** 2
    )


@pytest.mark.parametrize("change", ["all shuffled", "two swapped", "sorted", "one removed"])
def test_reordered_rows_without_ids_are_rejected(tmp_path, change):
    rng = np.random.default_rng(0)
    for frame, rows in enumerate(make_falling_block(speed=0.002, gravity=-1e-4).position):
        if change == "all shuffled":
            rows = rng.permutation(rows)
        elif change == "sorted":
            rows = rows[np.lexsort((rows[:, 1], np.floor(rows[:, 0] / 0.04)))]
        elif frame > 6:
            rows = rows[:-1] if change == "one removed" else rows[[1, 0, *range(2, 36)]]
        (tmp_path / f"{frame}.csv").write_text("x,y\n" + format_rows(rows))
    with pytest.raises(InputError, match="cannot be matched without identifiers"):
        load_trajectory(tmp_path)


@pytest.mark.parametrize(
    "data", [make_gas(), make_falling_block(speed=0.05, floor=0.0), make_gas(dim=3, side=4)]
)
def test_fast_or_periodic_rows_in_constant_order_are_accepted(tmp_path, data):
    np.savez(tmp_path / "a.npz", position=data.position)
    np.testing.assert_array_equal(load_trajectory(tmp_path).position, data.position)


def test_time_step_is_inferred_from_velocities(tmp_path):
    np.savez(
        tmp_path / "a.npz",
        pos=POSITION_2D,
        vel=np.gradient(POSITION_2D, 0.025, axis=0),
        viscosity=2.0,
    )
    trajectory = load_trajectory(tmp_path)
    assert (trajectory.dt, trajectory.parameters) == (0.025, {"viscosity": 2})


def test_cell_data_is_averaged_and_unsupported_cells_are_triangulated(tmp_path):
    for frame in range(3):
        grid = pyvista.ImageData(dimensions=(4, 3, 1))
        grid.cell_data["heat"] = np.full(6, frame + 0.5)
        grid.save(tmp_path / f"image{frame}.vti")
    trajectory = load_trajectory(tmp_path)
    np.testing.assert_array_equal(trajectory.fields["heat"][:, 5, 0], [0.5, 1.5, 2.5])
    assert (trajectory.dim, trajectory.cells[0].tolist()) == (2, [0, 1, 5, 4])
    pyvista.PolyData(pyvista.Polygon(n_sides=7).points, [7, *range(7)]).save(
        tmp_path / "polygon.vtp"
    )
    assert load_trajectory(tmp_path / "polygon.vtp").cells.shape == (5, 3)
    pyvista.examples.cells.QuadraticTetrahedron().save(tmp_path / "curved.vtu")
    assert set(load_trajectory(tmp_path / "curved.vtu").cells.ravel()) == set(range(10))


def test_mesh_one_cell_thick_is_reduced_to_2d(tmp_path):
    points, cells = make_grid_mesh((4, 2, 3))
    for frame in range(3):
        grid = pyvista.UnstructuredGrid({pyvista.CellType.HEXAHEDRON: cells}, points)
        grid["U"] = frame * points * [1, 0, 2]
        grid.save(tmp_path / f"case_{frame}.vtu")
    trajectory = load_trajectory(tmp_path)
    assert (trajectory.nodes, trajectory.cells.shape) == (12, (6, 4))
    np.testing.assert_array_equal(trajectory.fields["U"][1], trajectory.position[0] * [1, 2])


@pytest.mark.parametrize("name", ["a.vtk", "a.vtu"])
def test_truncated_vtk_error_reports_file_name(tmp_path, name, capfd):
    make_point_cloud(POSITION_3D[0], heat=np.arange(216.0)).cast_to_unstructured_grid().save(
        tmp_path / name
    )
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-900])
    with pytest.raises(InputError, match=name):
        load_trajectory(tmp_path)
    assert not capfd.readouterr().err


MEMORY_LIMITED_SCRIPT = """
import pathlib, resource, sys, simgnn
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
for file in pathlib.Path(sys.argv[1]).iterdir():
    try:
        simgnn.save(file, file.with_suffix(".out"))
    except simgnn.InputError as error:
        print(error)
"""


def test_oversized_header_is_rejected_under_memory_limit(tmp_path):
    templates = {
        "a.vtk": "# vtk DataFile Version 3.0\nx\nASCII\nDATASET POLYDATA\nPOINTS {} float\n0 0 0",
        "a.vtu": '<VTKFile type="UnstructuredGrid"><UnstructuredGrid><Piece NumberOfPoints="{}">',
        "a.xdmf": '<Xdmf><DataItem Dimensions="{} 3">0</DataItem></Xdmf>',
        "a.dump": format_lammps_dump([np.ones((1, 5))]).replace("ATOMS\n1", "ATOMS\n{}"),
    }
    for name, text in templates.items():
        (tmp_path / name).write_text(text.format(10**12))
    shape = (3, 10**12, 2)
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs.update(format="simgnn", version=1, dt=1.0)
        file.create_dataset("train/00000/position", shape, "f4", chunks=(1, 9, 2))
    result = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, tmp_path], capture_output=True, timeout=60
    )
    messages = result.stdout.decode().splitlines()
    assert not result.returncode and len(messages) == 6, result.stderr
    assert all("limit" in message or "declares the shape" in message for message in messages)


@pytest.mark.parametrize("style", ["x y z", "xs ys zs", "xu yu zu", "gzip", "one file per frame"])
def test_lammps_dump_styles_load(tmp_path, style):
    coordinates = (POSITION_3D + 1) / [2, 2, 4] if style == "xs ys zs" else POSITION_3D
    frames, box = shuffle_rows(coordinates), "pp pp ff\n-1 1\n-1 1\n-1 3"
    text = format_lammps_dump(frames, f"id {style if style[0] == 'x' else 'x y z'}", box)
    if style == "one file per frame":
        for index, section in enumerate(text.split("ITEM: TIMESTEP")[1:]):
            (tmp_path / f"dump.{10 * index}").write_text("ITEM: TIMESTEP" + section)
    else:
        is_gzipped = style == "gzip"
        (tmp_path / ("d.gz" if is_gzipped else "d")).write_bytes(
            (gzip.compress if is_gzipped else bytes)(text.encode())
        )
    trajectory = load_trajectory(tmp_path)
    np.testing.assert_allclose(trajectory.position, POSITION_3D, atol=1e-14)
    assert (trajectory.box.period.tolist(), trajectory.dt) == ([2, 2, 0], 10)


def test_tilted_box_is_unscaled_or_rejected_if_periodic(tmp_path):
    box = "xy xz yz pp {} ff\n0 1.5 0.5\n0 1 0\n0 1 0"
    frames = [np.array([[1, 0, 1, 0.5], [2, 0.25, 0, 0]])] * 2
    (tmp_path / "d").write_text(format_lammps_dump(frames, "id xs ys zs", box.format("ff")))
    np.testing.assert_array_equal(
        load_trajectory(tmp_path).position[0], [[0.5, 1, 0.5], [0.25, 0, 0]]
    )
    (tmp_path / "d").write_text(format_lammps_dump(frames, "id xs ys zs", box.format("pp")))
    with pytest.raises(InputError, match="tilted"):
        load_trajectory(tmp_path)


def test_jax_sph_frames_load_with_config(tmp_path):
    tag = np.where(np.arange(36) < 34, np.arange(36) < 5, -1)
    for frame, position in enumerate(POSITION_2D):
        with h5py.File(tmp_path / f"traj_{100 * frame:05}.h5", "w") as file:
            file.update(r=position, tag=tag, mass=np.full(36, 2.0), rho=position[:, 0])
    config = "case: {pbc: [true, true, true], bounds: [[0, 1], [0, 2]]}\nsolver: {dt: 4e-4}"
    (tmp_path / "config.yaml").write_text(config)
    trajectory = load_trajectory(tmp_path)
    np.testing.assert_array_equal(trajectory.position, POSITION_2D[:, :34])
    assert (trajectory.dt, trajectory.box.period.tolist(), trajectory.mass[0]) == (0.04, [1, 2], 2)
    assert simgnn.inspect(trajectory)["findings"]["field rho"].startswith("ignored")


@pytest.mark.parametrize("suffix", ["hdf5", "npz"])
def test_pysph_particle_arrays_become_node_types(tmp_path, suffix):
    for frame, position in enumerate(POSITION_2D):
        particles = {}
        for name, (x, y) in (("fluid", position[9:].T), ("boundary", POSITION_2D[0, :9].T)):
            zero, unset = 0 * x, np.full(len(x), 2**32 - 1, np.uint32)
            arrays = {"x": x, "y": y, "z": zero, "u": y, "v": x, "w": zero, "au": zero[:0]}
            particles[name] = {"arrays": arrays | {"gid": unset, "tag": zero, "pid": zero}}
        path = tmp_path / f"dam_{50 * frame}.{suffix}"
        if suffix == "npz":
            np.savez(path, version=2, particles=particles, solver_data={"t": frame / 8})
            continue
        with h5py.File(path, "w") as file:
            file.create_group("solver_data").attrs["t"] = frame / 8
            for name, group in particles.items():
                file.create_group(f"particles/{name}/arrays").update(group["arrays"])
    trajectory = load_trajectory(tmp_path)
    np.testing.assert_array_equal(trajectory.position[:, 9:], POSITION_2D[:, 9:])
    np.testing.assert_array_equal(trajectory.fields["velocity"], trajectory.position[..., ::-1])
    assert [trajectory.declared.type_names[k] for k in trajectory.node_type[8:10]] == [
        "boundary",
        "fluid",
    ]
    assert trajectory.dt == 0.125


def test_cbgeo_mpm_rank_files_are_merged(tmp_path):
    for frame, rows in enumerate(shuffle_rows(np.pad(POSITION_2D, ((0, 0), (0, 0), (0, 2))))):
        for rank, partition in enumerate(np.split(rows, [10 + frame])):
            with h5py.File(tmp_path / f"particles-{rank}_2-{500 * frame:05}.h5", "w") as file:
                file["table"] = np.rec.fromarrays(
                    partition.T, names="id,coord_x,coord_y,coord_z,material_id"
                )
    np.testing.assert_array_equal(load_trajectory(tmp_path).position, POSITION_2D)


def test_splishsplash_fluids_and_static_body_are_merged(tmp_path):
    for name, shift in (("Water", 0), ("Oil", 0.5)):
        write_frames(tmp_path, f"ParticleData_{name}_{{}}.vtk", POSITION_3D + shift, range(1, 13))
    pyvista.Plane(i_resolution=1, j_resolution=1).triangulate().save(tmp_path / "rb_data_0_1.vtk")
    trajectory = load_trajectory(tmp_path)
    type_masks = {
        name: trajectory.node_type == k for k, name in trajectory.declared.type_names.items()
    }
    np.testing.assert_array_equal(trajectory.position[:, type_masks["Oil"]], POSITION_3D + 0.5)
    floor = trajectory.position[:, type_masks["rigid body"]]
    assert 2500 < floor.shape[1] < 4500 and not floor[..., 2].any()


def test_splishsplash_body_of_quads_is_sampled_and_one_without_faces_is_named(tmp_path):
    write_frames(tmp_path, "ParticleData_Water_{}.vtk", POSITION_3D[:3], range(1, 4))
    pyvista.Plane(i_resolution=1, j_resolution=1).save(tmp_path / "rb_data_0_1.vtk")
    pyvista.Line().save(tmp_path / "rb_data_1_1.vtk")
    trajectory = load_trajectory(tmp_path)
    assert 2500 < (trajectory.node_type == 3).sum() < 4500
    assert any("rb_data_1_*.vtk is left out" in note for note in trajectory.declared.notes)


def test_mesh_partitions_are_merged_and_cell_labels_preserved(tmp_path):
    points, cells = make_grid_mesh((5, 4), simplices=True)
    grid = pyvista.UnstructuredGrid(
        {pyvista.CellType.TRIANGLE: cells}, np.pad(points, ((0, 0), (0, 1)))
    )
    grid["heat"], grid.cell_data["material"] = points[:, 0], np.arange(24) // 12
    partitions = [grid.extract_cells(range(start, start + 12)) for start in (0, 12)]
    pyvista.MultiBlock(partitions).save(tmp_path / "a.vtm")
    trajectory = load_trajectory(tmp_path)
    assert (
        trajectory.nodes,
        len(set(trajectory.build_mesh().components)),
        trajectory.node_type.any(),
    ) == (20, 1, False)
    np.testing.assert_array_equal(trajectory.fields["heat"][0, :, 0], trajectory.position[0, :, 0])
    assert set(trajectory.fields["cell material"].ravel()) == {0, 1}
