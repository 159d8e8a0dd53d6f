"""LS-DYNA d3plot families, written by lasso-python."""

import sys

import numpy as np
import pytest
from mesh_writers import get_type_names, make_grid, write_d3plot
from writers import load_trajectory

from simgnn import InputError
from simgnn.config import DataSettings
from simgnn.formats.meshes import d3plot

POINTS, CELLS = make_grid(4, 2, 2)
TIMES = np.arange(3) * 0.5
POSITION = POINTS * (1 + TIMES[:, None, None])


@pytest.fixture
def lasso():
    return pytest.importorskip("lasso")


def write_bar(directory, **arrays):
    """Write three solids in two parts, with a stress of 1, 2 and 3 times the state number."""
    stress = np.outer(range(3), [1.0, 2, 3])[..., None, None] * np.ones(6)
    defaults = {
        "node_coordinates": POINTS,
        "node_displacement": POSITION,
        "node_velocity": POINTS + 0 * POSITION,
        "timesteps": TIMES,
        "global_kinetic_energy": TIMES,
        "element_solid_node_indexes": CELLS,
        "element_solid_part_indexes": [0, 0, 1],
        "element_solid_stress": stress,
    }
    write_d3plot(directory / "d3plot", **defaults | arrays)
    return directory / "d3plot"


def read_frames(path):
    return list(d3plot.read_frames(path, DataSettings()))


@pytest.mark.parametrize("source", [".", "d3plot*"])
def test_family_is_a_moving_mesh_with_parts_as_types(tmp_path, lasso, source):
    write_bar(tmp_path)
    mesh = load_trajectory(tmp_path / source)
    assert mesh.dt == 0.5
    np.testing.assert_array_equal(mesh.position, POSITION)
    np.testing.assert_array_equal(mesh.cells, CELLS)
    np.testing.assert_array_equal(mesh.fields["velocity"][-1], POINTS)
    assert mesh.fields["stress"][2, :4, 0].tolist() == [2, 3, 5, 6]
    assert get_type_names(mesh)[:4] == ["part 1", "part 1", "part 1 + part 2", "part 2"]
    assert "global_kinetic_energy" in " ".join(mesh.declared.notes)
    np.testing.assert_array_equal(
        load_trajectory(tmp_path / source, part="part 2").position, POSITION[:, POINTS[:, 0] >= 2]
    )


def test_eroded_element_is_removed_and_its_stress_is_not_averaged(tmp_path, lasso):
    path = write_bar(tmp_path, element_solid_is_alive=[[1.0, 1, 2], [1, 1, 2], [1, 1, 0]])
    frames = read_frames(path)
    assert [len(frame.cells) for frame in frames] == [3, 3, 2]
    assert frames[2].fields["stress"][:3, 0].tolist() == [2, 3, 4]
    np.testing.assert_array_equal(load_trajectory(path).position, POSITION)


def test_degenerate_solids_shells_and_beams(tmp_path, lasso):
    orders = [[0, 1, 3, 4, 4, 4, 4, 4], [0, 1, 2, 3, 4, 4, 7, 7], list(range(8))]
    path = write_bar(
        tmp_path,
        element_solid_node_indexes=np.take_along_axis(CELLS, np.array(orders), 1),
        element_shell_node_indexes=[[8, 9, 13, 12], [9, 10, 13, 13]],
        element_shell_part_indexes=[2, 2],
        element_shell_thickness=np.full((3, 2), 0.25),
        element_shell_is_alive=[[1.0, 1], [1, 1], [0, 0]],
        element_beam_node_indexes=[[0, 12, 5, 0, 0]],
        element_beam_part_indexes=[3],
        element_beam_axial_force=TIMES[:, None],
    )
    first, second, last = read_frames(path)
    assert first.cell_types.tolist() == [10, 13, 12, 9, 5, 3]
    assert [row[row >= 0].tolist() for row in first.cells[[0, 1, 4, 5]]] == [
        [0, 1, 4, 8], [1, 2, 9, 5, 6, 13], [9, 10, 13], [0, 12],
    ]  # fmt: skip
    assert np.flatnonzero(second.fields["beam_axial_force"] == 0.5).tolist() == [0, 12]
    assert np.flatnonzero(second.fields["shell_thickness"] == 0.25).tolist() == [8, 9, 10, 12, 13]
    assert not last.fields["shell_thickness"].any()


def test_missing_package_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lasso.dyna", None)
    with pytest.raises(InputError, match=r"simgnn\[lsdyna\]"):
        read_frames(tmp_path / "d3plot")


def test_sph_particles_are_deleted(tmp_path, monkeypatch):
    arrays = {  # lasso cannot write SPH particles
        "node_coordinates": POINTS,
        "node_displacement": POSITION,
        "node_ids": np.arange(16),
        "timesteps": TIMES,
        "sph_node_indexes": np.arange(16),
        "sph_node_material_index": np.zeros(16, int),
        "sph_deletion": np.arange(16) < np.c_[[0, 0, 2]],
        "sph_pressure": POSITION[..., 0],
    }
    monkeypatch.setattr(d3plot, "_read_arrays", lambda path: (arrays, []))
    last = read_frames(tmp_path / "d3plot")[-1]
    assert last.cells is None
    np.testing.assert_array_equal(last.position, POSITION[-1, 2:])
    np.testing.assert_array_equal(last.fields["sph_pressure"], POSITION[-1, 2:, :1])


def test_rigid_shells_have_no_results(tmp_path):
    arrays = {
        "timesteps": TIMES,
        "node_coordinates": POINTS,
        "part_material_type": np.array([20, 1]),
        "element_shell_node_indexes": CELLS[:, :4],
        "element_shell_part_indexes": np.array([0, 1, 1]),
        "element_shell_thickness": np.tile([0.25, 0.5], (3, 1)),
    }
    elements = d3plot._read_elements(tmp_path, arrays, "shell", np.ones(2, bool))
    assert elements.results["shell_thickness"][0].tolist() == [0, 0.25, 0.5]
