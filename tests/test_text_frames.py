"""Test LAMMPS dumps and XYZ files: cells, compression, truncation and several runs in one file."""

import pickle
from compression import bz2, gzip, lzma, zstd

import numpy as np
import pytest
from writers import format_lammps_dump

import simgnn
from simgnn import InputError

_RNG = np.random.default_rng(0)
START, VELOCITY = _RNG.uniform(0.2, 0.8, (12, 3)), _RNG.normal(0, 0.003, (12, 3))
POSITION = (START + np.arange(8)[:, None, None] * VELOCITY).round(6)
CODECS = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}


def format_rows(position, prefix):
    return "".join(f"{prefix.format(k)}{x:g} {y:g} {z:g}\n" for k, (x, y, z) in enumerate(position))


def format_dump(series, steps, box="pp pp pp\n0 1\n0 1\n0 1", names="id x y z"):
    return "".join(
        f"ITEM: TIMESTEP\n{step}\nITEM: NUMBER OF ATOMS\n{len(position)}\nITEM: BOX BOUNDS {box}\n"
        f"ITEM: ATOMS {names}\n{format_rows(position, '{} ')}"
        for step, position in zip(steps, series, strict=True)
    )


def format_xyz(series, steps, comment="Atoms. Timestep: {}"):
    return "".join(
        f"{len(position)}\n{comment.format(step)}\n{format_rows(position, 'Ar ')}"
        for step, position in zip(steps, series, strict=True)
    )


def format_csv(series, steps):
    frames = (format_rows(p, f"{step} {{}} ") for step, p in zip(steps, series, strict=True))
    return ("step id x y z\n" + "".join(frames)).replace(" ", ",")


FORMATTERS = {"a.dump": format_dump, "a.xyz": format_xyz, "a.csv": format_csv}


def load_all(path, text=None):
    if text is not None:
        codec = CODECS.get(path.suffix)
        path.write_bytes(codec.compress(text.encode()) if codec else text.encode())
    return list(pickle.loads(pickle.dumps(simgnn.open_dataset(path)))["train"])


def test_liggghts_dump_with_repeated_type_column(samples):
    (trajectory,) = load_all(samples.parent / "inputs/liggghts_type_twice")
    table = np.loadtxt(samples.parent / "inputs/liggghts_type_twice/dump1400.chute", skiprows=9)
    assert (trajectory.frames, trajectory.nodes, set(trajectory.node_type)) == (8, 27, {1})
    np.testing.assert_array_equal(trajectory.position[-1], table[:, 3:6])


def test_repeated_column_with_different_values_is_rejected(tmp_path):
    text = format_lammps_dump([np.array([[1, 2, 0.1, 0.2, 0.3]])], "type type x y z")
    with pytest.raises(InputError, match="two columns named 'type'"):
        load_all(tmp_path / "a.dump", text)


def test_general_triclinic_cell(tmp_path):
    vectors, origin = np.array([[0, -2, 0], [3, 0, 0], [1, 1, 4]]), np.array([1, 2, 3])
    box = "abc origin pp pp {}\n0 -2 0 1\n3 0 0 2\n1 1 4 3"
    text = format_dump(POSITION, range(8), box.format("ff"), "id xs ys zs")
    (trajectory,) = load_all(tmp_path / "a.dump", text)
    np.testing.assert_allclose(trajectory.position, origin + POSITION @ vectors)
    assert trajectory.bounds.tolist() == [[1, 4], [0, 2], [3, 7]]
    assert trajectory.periodic.tolist() == [True, True, False]
    with pytest.raises(InputError, match="tilted periodic box"):
        load_all(tmp_path / "a.dump", format_dump(POSITION, range(8), box.format("pp")))


def test_shared_general_triclinic_dump(samples):
    (trajectory,) = load_all(samples.parent / "inputs/lammps_general_triclinic")
    assert trajectory.box.period.tolist() == [4, 4, 4]
    assert trajectory.position[0, 1].tolist() == [0.5, 0.5, 1.5]


def test_slab_with_unwrapped_plane_coordinates_stays_3d(tmp_path):
    text = format_dump(POSITION, range(8), "pp pp ff\n0 1\n0 1\n0 1", "id xu yu z")
    np.testing.assert_array_equal(load_all(tmp_path / "a.dump", text)[0].position, POSITION)


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize("name", FORMATTERS)
def test_compressed_file_equals_plain_file(tmp_path, name, suffix):
    load_all(tmp_path / (name + suffix), FORMATTERS[name](POSITION, range(8)))
    np.testing.assert_array_equal(load_all(tmp_path)[0].position, POSITION)


def test_unfinished_compressed_stream_keeps_complete_frames(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(format_dump(POSITION, range(8)).encode())[:-60])
    (trajectory,) = load_all(tmp_path)
    np.testing.assert_array_equal(trajectory.position, POSITION[:7])
    assert "frame 7 is incomplete" in " ".join(trajectory.declared.notes)


@pytest.mark.parametrize("name", FORMATTERS)
def test_file_cut_in_last_frame_loses_only_that_frame(tmp_path, name):
    text = FORMATTERS[name](POSITION, range(8))
    last_frame_start = len(FORMATTERS[name](POSITION[:7], range(7)))
    # With only its last digits missing, a number is indistinguishable from a complete one.
    for length in [
        *range(last_frame_start + 1, len(text) - 32, 23),
        *range(len(text) - 32, len(text) - 3),
    ]:
        (trajectory,) = load_all(tmp_path / name, text[:length])
        np.testing.assert_array_equal(trajectory.position, POSITION[:7], err_msg=str(length))
        assert "left out" in " ".join(trajectory.declared.notes)
    np.testing.assert_array_equal(load_all(tmp_path / name, text[:-1])[0].position, POSITION)


def test_sequence_loses_its_incomplete_last_file(tmp_path):
    for step in range(8):
        text = format_dump(POSITION[step : step + 1], [step])
        (tmp_path / f"dump.{step}").write_text(text[:-8] if step == 7 else text)
    (trajectory,) = load_all(tmp_path)
    np.testing.assert_array_equal(trajectory.position, POSITION[:7])
    assert "dump.7 is incomplete" in " ".join(trajectory.declared.notes)


def test_restart_appended_to_interrupted_row_is_one_trajectory(tmp_path):
    text = format_dump(POSITION[:6], range(6))[:-45] + format_dump(POSITION[3:], range(3, 8))
    (trajectory,) = load_all(tmp_path / "a.dump", text)
    np.testing.assert_array_equal(trajectory.position, POSITION)


@pytest.mark.parametrize("first_step", [0, 20, 25, 70])
@pytest.mark.parametrize("name", [*FORMATTERS, "a.dump.gz"])
def test_new_run_in_same_file_is_own_trajectory(tmp_path, name, first_step):
    other = POSITION[:5, ::-1]
    steps = [*range(0, 80, 10), *range(first_step, first_step + 50, 10)]
    text = FORMATTERS[name.removesuffix(".gz")]([*POSITION, *other], steps)
    first, second = load_all(tmp_path / name, text.replace("\n", "\r\n"))
    np.testing.assert_array_equal(first.position, POSITION)
    np.testing.assert_array_equal(second.position, other)


@pytest.mark.parametrize(
    "order", ["0 1 2 3 4 5 3 4 5 6 7", "0 1 2 3 3 4 5 6 7", "0 0 1 2 3 4 5 6 7", "0 1 6 7 2 3 4 5"]
)
@pytest.mark.parametrize("name", FORMATTERS)
def test_repeated_or_unsorted_frames_of_one_run_are_one_trajectory(tmp_path, name, order):
    steps = list(map(int, order.split()))
    (trajectory,) = load_all(tmp_path / name, FORMATTERS[name](POSITION[steps], steps))
    np.testing.assert_array_equal(trajectory.position, POSITION)


def test_process_files_with_two_runs_are_not_separate_trajectories(tmp_path):
    series = np.concatenate([POSITION[:3, ::-1], POSITION])
    rows = np.dstack([np.indices(series.shape[:2])[1], series])
    for rank, partition in enumerate(np.split(rows, 2, axis=1)):
        text = "".join(format_lammps_dump(run, "id x y z") for run in np.split(partition, [3]))
        (tmp_path / f"dump.{rank}").write_text(text)
    np.testing.assert_array_equal(load_all(tmp_path)[-1].position, POSITION)


def test_reset_timestep_starts_new_trajectory(samples):
    first, second = load_all(samples.parent / "inputs/lammps_reset_timestep")
    assert (first.frames, second.frames, first.position[1, 0, 0]) == (31, 11, 6.7375)
    assert second.position[[0, -1], 0, 0].tolist() == [0.056539, 0.132499]


def test_shared_extended_xyz(samples):
    (trajectory,) = load_all(samples.parent / "inputs/extxyz")
    assert (trajectory.frames, trajectory.dt, trajectory.box.period.tolist()) == (8, 0.1, [4, 4, 4])
    assert trajectory.node_id.tolist() == list(range(1, 28))
    assert trajectory.fields["velocity"][0, 0].tolist() == [0.012573, -0.0132105, 0.0640423]
    assert list(trajectory.declared.type_names.values()) == ["Ar"]


def test_extended_xyz_properties_and_cell(tmp_path):
    comment = (
        'Lattice="2 0 0 0 3 0 0 0 0" pbc="T T F" Origin="-1 -2 0" energy=-1.5 T=300 time={} '
        'note="__import__(1)" Properties=id:I:1:species:S:1:fixed:L:1:pos:R:3'
    )
    text = ""
    for frame, position in enumerate(POSITION):
        rows = [
            f"{k} {'HO'[k % 2]} {'FT'[k < 3]} {x} {y} {z}\n" for k, (x, y, z) in enumerate(position)
        ]
        text += f"12\n{comment.format(frame / 4)}\n" + "".join(rows[frame:] + rows[:frame])
    (trajectory,) = load_all(tmp_path / "a.extxyz", text)
    np.testing.assert_array_equal(trajectory.position, POSITION)
    assert trajectory.bounds.tolist() == [[-1, 1], [-2, 1], [-np.inf, np.inf]]
    assert (trajectory.dt, trajectory.periodic.tolist()) == (0.25, [True, True, False])
    assert trajectory.fields["fixed"].ravel().tolist() == [1] * 3 + [0] * 9
    assert [trajectory.declared.type_names[k] for k in trajectory.node_type[:2]] == ["H", "O"]
    assert "energy, T, note" in " ".join(trajectory.declared.notes)


@pytest.mark.parametrize(
    ("comment", "dt"),
    [(" i = {0}, time = {0}.0e-1, E = -3.4", 0.5), ("Step {}", 5), ("", 1), ("T=3{} 12:30", 1)],
)
def test_xyz_comment_gives_frame_time(tmp_path, comment, dt):
    (trajectory,) = load_all(tmp_path / "a.xyz", format_xyz(POSITION, range(0, 40, 5), comment))
    np.testing.assert_array_equal(trajectory.position, POSITION)
    assert trajectory.dt == dt


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n\nAr 0 0 0\nAr 1 1 1\n", "frame 1 must start with its number of atoms"),
        ("9\n\nAr 0 0 0\n1\n\nAr 1 1 1\n", "fewer rows"),
        ("1\nProperties=species:S:1:pos:R:2\nAr 0 0 0\n", "4 columns"),
        ('1\nLattice="1 0 0 1 1 0 0 0 1"\nAr 0 0 0\n', "tilted"),
        ("1000000000000\n\nAr 0 0 0\n", "limit"),
    ],
)
def test_invalid_xyz_error_reports_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_all(tmp_path / "a.xyz", text)
