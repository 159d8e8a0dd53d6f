"""Test what column names mean: time, runs, tensors, indices, identifiers and types."""

import numpy as np
import pytest
from synthetic import make_falling_block
from writers import load_trajectory

import simgnn
from simgnn import InputError
from simgnn.formats.assembly.columns import build_frame
from simgnn.formats.assembly.components import group_vector_components

POSITION = make_falling_block(frames=6).position.round(5)
FRAME, ID = np.indices(POSITION.shape[:2])
X, Y = POSITION[..., 0], POSITION[..., 1]


def write_table(path, **columns):
    rows = zip(*(column.ravel() for column in np.broadcast_arrays(*columns.values())), strict=True)
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [columns, *rows]))
    return path


@pytest.mark.parametrize("has_ids", [False, True])
def test_layered_temperature_is_field(tmp_path, has_ids):
    y, x = np.indices((5, 4)) * 0.1
    for frame in range(3):
        ids = {"id": np.arange(20).reshape(5, 4)} if has_ids else {}
        write_table(
            tmp_path / f"{frame}.csv", **ids, x=x + frame / 100, y=y, T=300 + 100 * y + frame
        )
    trajectory = load_trajectory(tmp_path)
    assert (trajectory.frames, trajectory.nodes) == (3, 20)
    np.testing.assert_array_equal(trajectory.fields["T"][2].ravel(), 302 + 100 * y.ravel())


@pytest.mark.parametrize("ids", [{}, {"ID": ID}])
def test_uppercase_time_column_is_time(tmp_path, ids):
    trajectory = load_trajectory(write_table(tmp_path / "a.csv", T=FRAME / 4, **ids, X=X, Y=Y))
    np.testing.assert_array_equal(trajectory.position, POSITION)
    assert trajectory.dt == 0.25


def test_time_and_temperature_columns_are_distinguished(tmp_path):
    trajectory = load_trajectory(write_table(tmp_path / "a.csv", t=FRAME / 4, x=X, y=Y, T=300 + ID))
    assert (trajectory.dt, trajectory.fields["T"][0, 7, 0]) == (0.25, 307)


def test_ambiguous_column_requires_time_setting(tmp_path):
    y, x = np.indices((5, 4)) * 0.1
    path = write_table(tmp_path / "a.csv", T=10 * y, x=x, y=y)
    with pytest.raises(InputError, match=r"data\.time=T or data\.time=none"):
        load_trajectory(path)
    assert load_trajectory(path, {"data.time": "T"}).position.shape == (5, 4, 2)
    assert load_trajectory(path, {"data.time": "none"}).fields["T"].shape == (1, 20, 1)
    assert load_trajectory(write_table(path, t=10 * y, x=x, y=y)).position.shape == (5, 4, 2)


@pytest.mark.parametrize("name", ["run", "Case", "trajectory", "simulation_id"])
def test_run_and_split_columns_give_trajectories(tmp_path, name):
    run = np.arange(3)[:, None]  # the runs' rows are interleaved
    columns = {name: 7 - run, "split": np.array(["train", "Test", "val"])[run]}
    frame, x, y = (values[:, None] for values in (FRAME, X, Y))
    data = simgnn.open_dataset(
        write_table(tmp_path / "a.csv", **columns, time=frame, x=x + run, y=y)
    )
    for offset, split in enumerate(["train", "test", "valid"]):
        (trajectory,) = data[split]
        np.testing.assert_array_equal(trajectory.position, POSITION + np.array([offset, 0]))
        assert not trajectory.fields


def test_frame_files_with_several_runs_are_rejected(tmp_path):
    for frame in range(3):
        write_table(tmp_path / f"{frame}.csv", run=ID[0] // 18, x=X[frame], y=Y[frame])
    with pytest.raises(InputError, match="contains 2 runs"):
        load_trajectory(tmp_path)


def test_trajectory_column_of_particle_tracks_is_identifier(tmp_path):
    path = write_table(tmp_path / "a.csv", trajectory=ID.T, frame=FRAME.T, x=X.T, y=Y.T)
    np.testing.assert_array_equal(load_trajectory(path).position, POSITION)


@pytest.mark.parametrize("layout", ["no ids", "frame-major", "particle-major", "sorted by id"])
def test_restarting_clock_is_not_overlaid(tmp_path, layout):
    run = np.arange(3)[:, None, None]
    arrays = np.broadcast_arrays(ID, FRAME, X + run, Y)
    axes = {"particle-major": (0, 2, 1), "sorted by id": (2, 0, 1)}.get(layout, (0, 1, 2))
    columns = dict(zip(["id", "time", "x", "y"], (a.transpose(axes) for a in arrays), strict=True))
    if layout == "no ids":
        del columns["id"]
    trajectories = simgnn.open_dataset(write_table(tmp_path / "a.csv", **columns))["train"]
    np.testing.assert_array_equal([t.position[..., 0] for t in trajectories], X + run)


@pytest.mark.parametrize("layout", ["shuffled", "descending", "two groups", "particle-major"])
def test_row_order_does_not_split_one_run(tmp_path, layout):
    rows = np.arange(ID.size).reshape(ID.shape)
    order = {
        "shuffled": np.random.default_rng(0).permutation(ID.size),
        "descending": rows[::-1],
        "two groups": np.append(rows[:, :9], rows[:, 9:]),
        "particle-major": rows.T,
    }[layout]
    columns = {"time": FRAME, "x": X, "y": Y} | ({} if layout == "particle-major" else {"id": ID})
    path = write_table(tmp_path / "a.csv", **{k: v.ravel()[order] for k, v in columns.items()})
    np.testing.assert_array_equal(load_trajectory(path).position, POSITION)


@pytest.mark.parametrize(
    ("number_format", "scale", "last_value", "cut_value"),
    [
        ("{:.3f}", 1, "0.347", "0.34"),
        ("{:.3g}", 1, "0.347", "0"),
        ("{:.3g}", 1, "0.347", "0."),
        ("{:.3g}", 1, "0.347", "0.3"),
        ("{:g}", 1e-5, "3.47123e-06", "3.47123"),
        ("{:g}", 1e-5, "3.47123e-06", "3.47123e-0"),
        ("{:g}", 1000, "347.123", "3"),
        ("{:.3e}", 1, "3.470e-01", "3.470e-"),
        ("0.0015", 1, "0.0015", "0.001"),
    ],
)
def test_cut_number_drops_frame_and_complete_number_is_read(
    tmp_path, number_format, scale, last_value, cut_value
):
    heat = np.vectorize(number_format.format)(np.random.default_rng(0).random(X.shape) * scale)
    text = write_table(tmp_path / "a.csv", time=FRAME, x=X, y=Y, heat=heat).read_text()
    for value, frame_count in ((cut_value, 5), (last_value, 6)):
        (tmp_path / "a.csv").write_text(f"{text.rpartition(',')[0]},{value}")
        trajectory = load_trajectory(tmp_path)
        np.testing.assert_array_equal(trajectory.position, POSITION[:frame_count])
    assert trajectory.fields["heat"][-1, -1, 0] == float(last_value)


def test_round_last_number_without_newline_is_read(tmp_path):
    y = (0.125 * FRAME + 0.0317 * (ID - 35) + 0.375).round(6)
    text = write_table(
        tmp_path / "a.csv", time=FRAME, x=X, y=np.vectorize("{:g}".format)(y)
    ).read_text()
    (tmp_path / "a.csv").write_text(text.strip())
    assert text.endswith(",1\n") and load_trajectory(tmp_path).position[5, 35, 1] == 1


def test_cut_file_that_is_sorted_by_particle_is_rejected(tmp_path):
    path = write_table(tmp_path / "a.csv", id=ID.T, time=FRAME.T, x=X.T, y=Y.T)
    path.write_text(path.read_text()[:1000].rpartition(",")[0])
    with pytest.raises(InputError, match="is incomplete"):
        load_trajectory(path)


def test_species_fraction_is_field_and_integer_species_is_type(tmp_path):
    fraction = np.abs(ID % 2 - FRAME * (ID + 1) / 400)  # 0 or 1 in the first frame
    trajectory = load_trajectory(
        write_table(tmp_path / "a.csv", time=FRAME, x=X, y=Y, species=fraction)
    )
    np.testing.assert_array_equal(trajectory.fields["species"][..., 0], fraction)
    assert not trajectory.node_type.any()
    trajectory = load_trajectory(
        write_table(tmp_path / "a.csv", time=FRAME, x=X, y=Y, species=ID % 2)
    )
    np.testing.assert_array_equal(trajectory.node_type, ID[0] % 2)


def test_boolean_column_is_numeric_field(tmp_path):
    trajectory = load_trajectory(
        write_table(tmp_path / "a.csv", time=FRAME, x=X, y=Y, wet=ID < FRAME)
    )
    assert trajectory.fields["wet"].sum((1, 2)).tolist() == [0, 1, 2, 3, 4, 5]
    frame = build_frame("frame", {"wet": ID[0] < 3}, POSITION[0])
    assert (frame.fields["wet"] - 1).sum() == -33


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("sxx sxy", {"s": [1, 0, 0, 2, 0, 0]}),
        ("tau_xy tau_xz", {"tau": [0, 0, 0, 1, 0, 2]}),
        ("Stress.XX Stress.XY Stress.YY", {"Stress": [1, 3, 0, 2, 0, 0]}),
        ("F_xx F_xy F_yx F_yy", {"F": [1, 2, 3, 4]}),
        ("S11 S22 S33 S12", {"S": [1, 2, 3, 4]}),
        ("tau_xy sigma_xx sigma_yy sigma_zz", {"sigma": [2, 3, 4, 1]}),
        ("sx sy sxx syy", {"s": [1, 2], "s_tensor": [3, 4, 0, 0, 0, 0]}),
        ("fluxx fluxy velocityx velocityy", {"flux": [1, 2], "velocity": [3, 4]}),
        ("tau_xy C12 C13", {"tau_xy": [1], "C12": [2], "C13": [3]}),
    ],
)
def test_components_are_joined_as_tensors_or_vectors(names, expected):
    arrays = {name: np.full(36, k) for k, name in enumerate(names.split(), 1)}
    fields = build_frame("frame", arrays, POSITION[0]).fields
    assert {name: values[0].tolist() for name, values in fields.items()} == expected
    assert all(len(expected[name]) == 2 for name in group_vector_components(arrays))


def test_mpm_tensors_are_joined_and_cell_index_is_ignored(samples):
    trajectory = load_trajectory(samples.parent / "inputs/mpm_tensor_columns")
    expected = [0.89680123, 0.20216809, 0, 0.08132369, 0, 0]
    np.testing.assert_allclose(trajectory.fields["stress"][1, 0], expected, atol=1e-8)
    widths = {name: values.shape[2] for name, values in trajectory.fields.items()}
    assert (widths["strain"], widths["svars"], widths["velocity"]) == (6, 20, 2)
    assert not [name for name in widths if name.startswith(("tau", "gamma"))]
    assert trajectory.declared.derived == ("cell_id",)


def test_only_integer_indices_are_declared_derived():
    arrays = dict.fromkeys(["cellID", "proc_id", "phase_id", "refractive_index", "element"], ID[0])
    frame = build_frame("frame", arrays | {"index": X[0]}, POSITION[0])
    assert (frame.declared.derived, frame.node_type) == (("cellID", "proc_id", "element"), None)


def test_sphinxsys_rows_are_aligned_by_unsorted_identifier(samples):
    trajectory = load_trajectory(samples.parent / "inputs/sphinxsys_ids")
    assert trajectory.position.shape == (8, 27, 3)
    assert np.abs(np.diff(trajectory.position, 2, axis=0)).max() < 1e-6  # each moves uniformly


def test_repeated_identifier_is_named_as_written(samples, tmp_path):
    with pytest.raises(InputError, match="identifier 0 more than once"):
        load_trajectory(samples.parent / "inputs/emitter_ids_zero")
    with pytest.raises(InputError, match="identifier ball more than once"):
        load_trajectory(write_table(tmp_path / "a.csv", id="ball", x=X[0], y=Y[0]))
