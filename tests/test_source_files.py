"""Test which files a source reads: their protection, their splits and what is left out."""

import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import pyvista
from synthetic import make_falling_block
from writers import format_lammps_dump, load_trajectory, shuffle_rows, write_index, write_table

import simgnn
from simgnn import InputError

POSITION = make_falling_block(frames=6).position


def write_cloud_series(path, position, **arrays):
    """Write the frames of `position` next to their index, `path`."""
    names = [f"{path.stem}_{frame}.vtp" for frame in range(len(position))]
    for name, points in zip(names, position, strict=True):
        cloud = pyvista.PolyData(np.pad(points, ((0, 0), (0, 1))))
        cloud.point_data.update(arrays)
        cloud.save(path.with_name(name))
    write_index(path, enumerate(names))


def get_offsets(data):
    """Return the constant by which each trajectory of each split differs from POSITION."""
    return {k: [round((t.position - POSITION).mean()) for t in split] for k, split in data.items()}


def assert_refused(run_command, command, protected_file):
    content = Path(protected_file).read_bytes()
    assert "overwrite" in run_command(command, status=2).stderr
    assert Path(protected_file).read_bytes() == content


def test_heavy_data_of_xdmf_is_not_overwritten(run_command, samples, tmp_path):
    shutil.copytree(samples / "cylinder_xdmf", tmp_path, dirs_exist_ok=True)
    assert_refused(run_command, "import mock.xdmf -o mock.h5", "mock.h5")


def test_files_that_a_source_reads_are_not_overwritten(run_command, tmp_path):
    write_cloud_series(tmp_path / "a.pvd", POSITION)
    Path("link.h5").symlink_to("a_1.vtp")
    write_table(tmp_path / "sweep" / "run1" / "a.csv", POSITION)
    Path("sweep/run1/log").write_text("converged")
    Path("cases.csv").write_text("case,friction\nrun1,2\n")
    for arguments, output in [
        ("a.pvd", "a_3.vtp"),
        ("a.pvd", "link.h5"),
        ("'a_*.vtp'", "a_0.vtp"),
        ("sweep", "sweep/run1/a.csv"),
        ("sweep", "sweep/run1/log"),
        ("sweep --cases cases.csv", "cases.csv"),
    ]:
        assert_refused(run_command, f"import {arguments} -o {output}", output)
    assert_refused(run_command, "export a.pvd -o a.pvd", "a.pvd")
    with pytest.raises(InputError, match="overwrite"):
        simgnn.save({"test": simgnn.open_dataset("a.pvd")}, "a_3.vtp")


def test_linked_hdf5_file_is_not_overwritten(run_command):
    simgnn.save(POSITION, "arrays.h5")
    with h5py.File("data.h5", "w") as file:
        file.attrs.update(format="simgnn", version=1, dt=1.0)
        file["train"] = h5py.ExternalLink("arrays.h5", "train")
    assert_refused(run_command, "import data.h5 -o arrays.h5", "arrays.h5")


def test_rollout_in_source_directory_neither_replaces_nor_joins_it(run_command, gas_file, gas_run):
    Path("d").mkdir()
    shutil.copy(gas_file, "d/data.h5")
    assert_refused(run_command, f"rollout {gas_run} d -o d/data.h5", "d/data.h5")
    assert_refused(run_command, f"fit {gas_run} d --find label -o d/data.h5", "d/data.h5")
    for _ in range(2):
        run_command(f"rollout {gas_run} d -o d/out.h5 --steps 1")
    run_command("export d/out.h5 -o d/out.pvd")
    data = simgnn.open_dataset("d")
    assert [len(split) for split in data.values()] == [3, 1, 1]
    assert data["test"][0].first_predicted is None
    assert "out.h5" in data["test"][0].declared.notes[0]


@pytest.mark.parametrize("suffix", ["csv", "h5"])
def test_import_into_source_directory_can_be_repeated(run_command, suffix):
    for run in range(3):
        if suffix == "csv":
            write_table(Path(f"m/run{run}/a.csv"), POSITION + run)
        else:
            simgnn.save(POSITION + run, f"m/run{run}.h5")
        run_command("import m -o m/data.h5")
        assert get_offsets(simgnn.open_dataset("m/data.h5")) == {"train": [*range(run + 1)]}
    assert get_offsets(simgnn.open_dataset("m")) == {"train": [0, 1, 2]}


def test_output_replaces_only_earlier_output_of_its_kind(run_command, gas_file, gas_run):
    Path("d/raw").mkdir(parents=True)
    shutil.copy(gas_file, "d/raw/gas.h5")
    run_command("import d/raw -o d/imported/data.h5")
    assert len(simgnn.open_dataset("d")["train"]) == 3
    assert_refused(run_command, f"rollout {gas_run} d -o d/imported/data.h5", "d/imported/data.h5")
    run_command(f"rollout {gas_run} d -o d/out.h5 --steps 1")
    assert_refused(run_command, "import d -o d/out.h5", "d/out.h5")


def test_top_level_file_does_not_hide_sweep(tmp_path):
    for run in range(2):
        write_table(tmp_path / f"run{run}" / "a.csv", POSITION + run)
    write_table(tmp_path / "probes.csv", POSITION[:, :2])
    data = simgnn.open_dataset(tmp_path)
    assert get_offsets(data) == {"train": [0, 1]}
    assert "probes.csv" in data["train"][1].declared.notes[-1]
    simgnn.save(POSITION, tmp_path / "other.h5")
    with pytest.raises(InputError, match=r"both in other\.h5 and in the subdirectories run0, run1"):
        simgnn.open_dataset(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        "train.npy valid.npy test.npy",
        "Train.csv VAL.csv testing.csv",
        "run1.csv validation_1.csv test_1.csv",
        "water_train.npy water_val.npy water_test.npy",
        "train.h5 valid.h5 test.h5",
        "train.npy valid.csv test.h5",
        "training/a.npy val/a.npy testing/a.npy",
        "mu0.3_train.npy mu0.4_val.npy mu0.5_test.npy",
        "train/a.npy val/a.npy test.npy",
        "run1.npy valid/a.npy test/a.npy",
        "drop_test/train/a.npy drop_test/valid/a.npy sand/test/a.npy",
        "TrainSet/a.csv validation/test.csv test_data/a.csv",
    ],
)
@pytest.mark.parametrize("is_listed", [False, True])
def test_names_declare_splits(tmp_path, names, is_listed):
    files = [tmp_path / name for name in names.split()]
    for offset, file in enumerate(files):
        file.parent.mkdir(exist_ok=True, parents=True)
        writers = {".npy": np.save, ".csv": write_table, ".h5": lambda f, x: simgnn.save(x, f)}
        writers[file.suffix](file, POSITION + offset)
    data = simgnn.open_dataset(files if is_listed else tmp_path)
    assert get_offsets(data) == {"train": [0], "valid": [1], "test": [2]}


@pytest.mark.parametrize("names", ["test1 test2", "impact_test drop", "contest latest", "test"])
def test_other_names_declare_no_split(tmp_path, names):
    for name in names.split():
        np.save(tmp_path / name, POSITION)
    assert list(simgnn.open_dataset(tmp_path)) == ["train"]


def test_frames_that_an_index_omits_are_named(samples):
    directory = samples.parent / "inputs" / "pvd_after_restart"
    for source in (directory, directory / "out.pvd", sorted(directory.glob("out[._]*"))[:1]):
        trajectory = load_trajectory(source)
        assert trajectory.frames == 5
        assert "out_000.vtu to out_004.vtu (5)" in trajectory.declared.notes[-1]
    assert load_trajectory(directory / "out_*.vtu").frames == 10


def test_index_and_its_frames_are_read_once(tmp_path):
    write_cloud_series(tmp_path / "a.pvd", POSITION)
    np.testing.assert_array_equal(load_trajectory(tmp_path / "*").position, POSITION)


def test_separately_written_parts_and_fields_are_joined(samples):
    inputs = samples.parent / "inputs"
    trajectory = load_trajectory(inputs / "pvd_fluid_and_wall")
    for node_type, name in trajectory.declared.type_names.items():
        expected = pyvista.read(inputs / "pvd_fluid_and_wall" / f"{name}_1_7.vtk").points
        actual = trajectory.position[7, trajectory.node_type == node_type]
        np.testing.assert_array_equal(actual, expected)
    assert sorted(trajectory.declared.type_names.values()) == ["boundary", "fluid"]
    trajectory = load_trajectory(inputs / "pvd_per_field")
    expected = pyvista.read(inputs / "pvd_per_field" / "pressure000003.vtu")["pressure"]
    np.testing.assert_array_equal(trajectory.fields["pressure"][3, :, 0], expected)
    assert sorted(trajectory.fields) == ["pressure", "velocity"]


def test_each_run_in_one_directory_gets_its_own_wall(tmp_path):
    wall = np.repeat(POSITION[:1, :6] - 1, len(POSITION), 0)
    for run in (1, 2):
        write_cloud_series(tmp_path / f"run{run}_water.pvd", POSITION + run)
        write_cloud_series(tmp_path / f"run{run}_floor.pvd", wall + run)
    first, second = simgnn.open_dataset(tmp_path)["train"]
    np.testing.assert_array_equal(first.node_type, second.node_type)
    np.testing.assert_array_equal(second.position, np.hstack([wall, POSITION]) + 2)


def test_runs_are_joined_only_as_set_where_unclear(tmp_path):
    write_cloud_series(tmp_path / "oil.pvd", POSITION)
    write_cloud_series(tmp_path / "water.pvd", POSITION + 1)
    assert get_offsets(simgnn.open_dataset(tmp_path)) == {"train": [0, 1]}
    write_cloud_series(tmp_path / "wall.pvd", np.repeat(POSITION[:1] - 1, len(POSITION), 0))
    with pytest.raises(InputError, match=r"data\.join"):
        simgnn.open_dataset(tmp_path)
    assert load_trajectory(tmp_path, {"data.join": True}).nodes == 3 * 36
    with pytest.raises(InputError, match="Pass it to open_dataset"):
        simgnn.open_dataset(simgnn.open_dataset(tmp_path / "oil.pvd"), {"data.join": True})


def test_dumps_of_each_process_are_one_trajectory(tmp_path, samples):
    frames = shuffle_rows(POSITION)
    for rank in range(3):  # the last process starts without atoms
        partitions = [np.split(rows, [10, 36 - frame])[rank] for frame, rows in enumerate(frames)]
        (tmp_path / f"dump.{rank}").write_text(format_lammps_dump(partitions, "id x y"))
    np.testing.assert_array_equal(load_trajectory(tmp_path).position, POSITION)
    trajectory = load_trajectory(samples.parent / "inputs" / "lammps_per_process")
    assert (trajectory.frames, trajectory.nodes, trajectory.alive) == (21, 256, None)


def write_dump(path, position, first_frame=0, first_id=0):
    rows = [np.insert(x, 0, first_id + np.arange(len(x)), axis=1) for x in position]
    text = format_lammps_dump([rows[0]] * first_frame + rows, "id x y", "ff ff pp" + "\n-9 9" * 3)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("ITEM: TIMESTEP".join(["", *text.split("ITEM: TIMESTEP")[1 + first_frame :]]))


@pytest.mark.parametrize(
    "name", ["dump.{step}.{rank}", "dump.{rank}.{step}", "rank{rank}/dump.{step}"]
)
def test_file_for_each_step_and_process_gives_one_trajectory(tmp_path, name):
    for frame, rank in np.ndindex(len(POSITION), 2):
        path = tmp_path / name.format(step=100 * frame, rank=rank)
        write_dump(path, POSITION[frame, None, 18 * rank :][:, :18], frame, 18 * rank)
    np.testing.assert_array_equal(load_trajectory(tmp_path).position, POSITION)


def test_numbered_runs_stay_apart_with_distinct_identifiers(tmp_path):
    write_dump(tmp_path / "run0.dump", POSITION[:1])  # crashed
    for run in (1, 2):
        write_dump(tmp_path / f"run{run}.dump", POSITION + run, first_id=36 * run)
    data = simgnn.open_dataset(tmp_path)
    assert get_offsets(data) == {"train": [1, 2]}
    assert "run0.dump" in data["train"][0].declared.notes[-1]


def test_later_frames_named_as_test_are_not_a_restart(tmp_path):
    write_dump(tmp_path / "train.dump", POSITION[:3])
    write_dump(tmp_path / "test.dump", POSITION[3:], first_frame=3)
    np.testing.assert_array_equal(simgnn.open_dataset(tmp_path)["test"][0].position, POSITION[3:])


@pytest.mark.parametrize(
    "name",
    ["box.vtk", "mesh/box.vtk", "types.npy", "velocities.npy", "energy.npz", "latest"],
)
def test_other_file_is_named_and_does_not_replace_the_data(tmp_path, name):
    np.save(tmp_path / "run.npy", POSITION)
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    {
        ".vtk": lambda: pyvista.Box().save(path),
        ".npy": lambda: np.save(path, POSITION if "vel" in name else np.zeros(36)),
        ".npz": lambda: np.savez(path, energy=np.zeros(6)),
        "": lambda: path.symlink_to("run.npy"),
    }[path.suffix]()
    trajectory = load_trajectory(tmp_path)
    np.testing.assert_array_equal(trajectory.position, POSITION)
    assert any(part in trajectory.declared.notes[-1] for part in name.split("/"))


def test_table_of_cases_names_omitted_runs_and_keeps_named_splits(tmp_path):
    for offset, name in enumerate(["train/a", "train/b", "train/c", "test/d"]):
        write_table(tmp_path / "sweep" / f"{name}.csv", POSITION + offset)
    (tmp_path / "cases.csv").write_text("case,split\ntrain/a.csv,\ntrain/b.csv,val\ntest/d.csv,\n")
    data = simgnn.open_dataset(tmp_path / "sweep", cases=tmp_path / "cases.csv")
    assert get_offsets(data) == {"train": [0], "valid": [1], "test": [3]}
    assert "no row for them: c.csv" in data["test"][0].declared.notes[-1]


def test_every_command_prints_stored_notes(run_command, gas_file, gas_run):
    trajectory = simgnn.open_dataset(gas_file)["test"][0].with_notes("A stored note.")
    simgnn.save(trajectory, "a.h5")
    for command in [
        "import a.h5 -o b.h5",
        "inspect b.h5",
        "train b.h5 -o run --steps 1",
        f"rollout {gas_run} b.h5 -o out.h5 --steps 1",
        f"evaluate {gas_run} b.h5",
        "export b.h5 -o b.vtkhdf",
        "render b.h5 -o b.html",
    ]:
        assert run_command(command).output.count("A stored note.") == 1, command


def test_import_ignores_a_field_as_set(run_command, gas_file):
    run_command(f"import {gas_file} -o a.h5 --set fields.heat=ignored")
    assert not simgnn.open_dataset("a.h5")["train"][0].fields


@pytest.mark.parametrize("names", [["E", "E/m"], ["E/m", "E"], ["..", "%41", "a\0b", "/x/", ""]])
def test_native_file_stores_any_name(tmp_path, names):
    fields = {name: POSITION + index for index, name in enumerate(names)}
    pairs = {"f/g": simgnn.Pairs(np.array([[0, 1, 2]]), np.ones((1, 1)))}
    trajectory = simgnn.Trajectory(POSITION, fields=fields, pairs=pairs)
    simgnn.save(replace(trajectory, parameters=dict.fromkeys(names, 2.0)), tmp_path / "a.h5")
    actual = load_trajectory(tmp_path / "a.h5")
    np.testing.assert_equal(actual.fields, fields)
    assert (sorted(actual.parameters), list(actual.pairs)) == (sorted(names), ["f/g"])
