"""Test the assembly of meshes that erode, are remeshed or are displaced, and of invalid fields."""

import numpy as np
import pytest
import pyvista
from synthetic import make_grid_mesh
from vtk_writers import make_grid
from writers import load_trajectory

from simgnn import InputError
from simgnn.config import DataSettings
from simgnn.formats.assembly.raw_frame import RawFrame
from simgnn.formats.assembly.stacking import stack_frames

POINTS, CELLS = make_grid_mesh((4, 4), simplices=True)
STEPS = np.arange(6)[:, None, None]
DISPLACEMENT = np.sin(STEPS / 4) * (0.5 + POINTS[:, ::-1] / 8)


def stack_series(position, fields, cells=CELLS, **settings):
    frames = [
        RawFrame(f"frame {k}", points, {name: v[k] for name, v in fields.items()}, cells=cells)
        for k, points in enumerate(np.broadcast_to(position, DISPLACEMENT.shape))
    ]
    return stack_frames(frames, DataSettings(**settings))


def get_notes(data):
    return "\n".join(data.declared.notes)


def test_eroding_input_moves(samples):
    trajectory = load_trajectory(samples.parent / "inputs" / "mesh_erosion")
    np.testing.assert_allclose(trajectory.position[-1, :, 0] - trajectory.position[0, :, 0], 1.8)
    np.testing.assert_allclose(trajectory.fields["strain"][-1, :, 0], [0, 3, 6, 9] * 4)
    assert len(trajectory.cells) == 18 and "The mesh changes" in get_notes(trajectory)


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("is_displaced", [True, False])
@pytest.mark.parametrize("direction", [1, -1])
def test_mesh_keeps_node_identity_when_nodes_are_lost_or_added(has_ids, is_displaced, direction):
    frames, survivors = [], np.arange(1, 16)
    for step, displacement in enumerate(DISPLACEMENT):
        is_intact = direction * (step - 2.5) < 0
        nodes = np.arange(16) if is_intact else survivors
        cells = CELLS if is_intact else CELLS[(CELLS > 0).all(1)] - 1
        fields = {"row": nodes[:, None] * 1.0}
        fields |= {} if is_displaced else {"displacement": displacement[nodes]}
        position, ids = (
            (POINTS + is_displaced * displacement)[nodes],
            10 * nodes if has_ids else None,
        )
        frames.append(RawFrame("frame", position, fields, ids, cells=cells))
    trajectory = stack_frames(frames, DataSettings())
    rows = trajectory.fields["row"][0, :, 0].astype(int)
    position = trajectory.position[:, np.argsort(rows)]
    np.testing.assert_allclose(position[:, 1:], (POINTS + DISPLACEMENT)[:, 1:])
    np.testing.assert_allclose(position[:, 0], (POINTS + DISPLACEMENT)[:, 0], atol=0.03)
    assert sorted(rows[trajectory.cells].tolist()) == sorted(CELLS.tolist())
    assert "1 nodes are absent" in get_notes(trajectory)


@pytest.mark.parametrize("motion", ["none", "points", "displacement", "both"])
def test_remeshed_sequence_is_never_silently_still(motion):
    frames = []
    for step, counts in enumerate([(3, 3), (4, 4), (3, 4)]):
        points, cells = make_grid_mesh(counts, simplices=True)
        fields = {"T": points[:, :1] + step, "zone": 3 * (points[:, :1] > 0.4)}
        displacement = step * (0.3 + points / 8)
        fields |= {"displacement": displacement} if motion in ("displacement", "both") else {}
        position = points + displacement * (motion in ("points", "both"))
        frames.append(RawFrame("frame", position, fields, cells=cells))
    if motion == "points":
        with pytest.raises(InputError, match="its domain moves"):
            stack_frames(frames, DataSettings())
        return
    trajectory = stack_frames(frames, DataSettings())
    expected = POINTS + 2 * (0.3 + POINTS / 8) * (motion != "none")
    np.testing.assert_allclose(trajectory.position[-1], expected, atol=1e-12)
    np.testing.assert_allclose(trajectory.fields["T"][2], POINTS[:, :1] + 2)
    assert set(trajectory.fields["zone"].ravel()) == {0, 3}
    assert "The mesh changes" in get_notes(trajectory)


def test_displacement_inputs_are_moving_meshes(samples):
    inputs = samples.parent / "inputs"
    trajectory = load_trajectory(inputs / "fem_displacement")
    grid = pyvista.read(inputs / "fem_displacement" / "u_023.vtu")
    np.testing.assert_array_equal(
        trajectory.position[23], (grid.points + grid["displacement"])[:, :2]
    )
    np.testing.assert_array_equal(trajectory.rest_position, grid.points[:, :2])
    trajectory = load_trajectory(inputs / "vtp_time_in_names")
    grid = pyvista.read(inputs / "vtp_time_in_names" / "run1.vtp")
    np.testing.assert_array_equal(
        trajectory.position[5], grid.points + grid["displacement_t50.000"]
    )
    assert (trajectory.frames, trajectory.dt, trajectory.fields) == (6, 10, {})


def test_times_in_array_names_are_frames_but_tangential_components_are_not(tmp_path):
    cell_data = {f"stress @ t={k / 2}": np.full(len(CELLS), k + 0.5) for k in range(3)}
    make_grid(POINTS, CELLS, cell_data, slip_t1=POINTS, slip_t2=POINTS).save(tmp_path / "a.vtu")
    trajectory = load_trajectory(tmp_path)
    assert trajectory.fields["stress"][:, 0, 0].tolist() == [0.5, 1.5, 2.5]
    assert (trajectory.dt, len(trajectory.fields["slip_t2"])) == (0.5, 1)


@pytest.mark.parametrize(
    ("names", "setting", "is_moved"),
    [
        (["Displacement"], None, True),
        (["Displacement"], "none", False),
        (["U"], None, False),
        (["U"], "U", True),
        (["U", "V"], None, True),
        (["U", "acceleration"], None, False),
    ],
)
def test_displacement_is_found_by_name_setting_or_velocity(names, setting, is_moved):
    fields = dict(zip(names, (DISPLACEMENT, np.gradient(DISPLACEMENT, axis=0)), strict=False))
    trajectory = stack_series(POINTS, fields, displacement=setting)
    np.testing.assert_array_equal(trajectory.position[-1], POINTS + is_moved * DISPLACEMENT[-1])
    assert (names[0] in trajectory.fields) != is_moved
    assert setting == "none" or "data.displacement" in get_notes(trajectory)


@pytest.mark.parametrize("cells", [CELLS, None])
def test_displacement_is_not_added_to_points_that_move(cells):
    trajectory = stack_series(POINTS + DISPLACEMENT + 1, {"disp": DISPLACEMENT + 1}, cells)
    np.testing.assert_array_equal(trajectory.position, POINTS + DISPLACEMENT + 1)
    if cells is not None:
        np.testing.assert_allclose(trajectory.rest_position, POINTS, atol=1e-15)


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"disp": DISPLACEMENT, "displacement": DISPLACEMENT}, {}, "Set data.displacement"),
        ({"disp": DISPLACEMENT * np.nan}, {}, "'disp' is missing or NaN"),
        ({"w": DISPLACEMENT}, {"displacement": "u"}, "Choose from: w"),
        ({"w": DISPLACEMENT}, {"ignore": "T"}, "data.ignore 'T'.*Choose from: w"),
    ],
)
def test_undecidable_or_unknown_field_names_the_setting(fields, settings, message):
    with pytest.raises(InputError, match=message):
        stack_series(POINTS, fields, **settings)


def test_nan_and_ignored_fields_are_left_out_with_notes(samples):
    trajectory = load_trajectory(samples.parent / "inputs" / "vtu_nan_field")
    assert list(trajectory.fields) == ["T"] and "'flow' is left out" in get_notes(trajectory)
    np.testing.assert_array_equal(trajectory.fields["T"][1, :, 0], trajectory.position[0, :, 0])
    trajectory = stack_series(POINTS, {"a": DISPLACEMENT, "b": DISPLACEMENT}, ignore="a")
    assert list(trajectory.fields) == ["b"] and "data.ignore: a" in get_notes(trajectory)
