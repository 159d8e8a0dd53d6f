"""Exodus II files, written by their specification and by VTK."""

import numpy as np
import pytest
import pyvista
from mesh_writers import extract_cells, get_type_names, make_grid, write_exodus
from vtkmodules.vtkIOExodus import vtkExodusIIWriter
from writers import load_trajectory

from simgnn import InputError
from simgnn.formats.meshes import exodus_files

POINTS, CELLS = make_grid(5, 3)
TIMES = np.arange(4) * 0.25
HEAT = POINTS[:, 0] + 10 * TIMES[:, None]
BLOCKS = {"Steel": ("QUAD4", CELLS[[0, 1, 4, 5]]), "rubber": ("QUAD4", CELLS[[2, 3, 6, 7]])}


def write_plate(path, times=TIMES, **options):
    heat = POINTS[:, 0] + 10 * np.asarray(times)[:, None]
    write_exodus(path, POINTS, BLOCKS, times, {"T": heat}, **options)
    return path


def test_blocks_sets_and_variables_keep_their_values(tmp_path):
    points = POINTS + 1e6 + 0.001  # not representable in float32
    rate = {"Steel": np.full((4, 4), 2.0), "rubber": np.full((4, 4), 4.0)}
    write_exodus(
        tmp_path / "out.e",
        points,
        BLOCKS,
        TIMES,
        nodal={"T": HEAT, "vel_x": HEAT + 1, "vel_y": HEAT + 2},
        elemental={"rate": rate, "creep": {"Steel": np.full((4, 4), 7.0)}},
        node_sets={"left": [0, 5, 10]},
        side_sets={"left": ([0, 2], [4, 4]), "bottom": ([0, 1], [1, 1])},
        global_variables={"energy": TIMES},
    )
    mesh = load_trajectory(tmp_path / "out.e")
    assert (mesh.dt, len(mesh.cells)) == (0.25, 8)
    np.testing.assert_array_equal(mesh.position, points[None])
    np.testing.assert_array_equal(mesh.fields["T"][..., 0], HEAT)
    np.testing.assert_array_equal(mesh.fields["vel"], HEAT[..., None] + [1, 2])
    assert mesh.fields["rate"][0, :5, 0].tolist() == [2, 2, 3, 4, 4]
    assert mesh.fields["creep"][0, :5, 0].tolist() == [7, 7, 7, 0, 0]
    assert get_type_names(mesh)[:7] == [
        "Steel + bottom + left", "Steel + bottom", "Steel + bottom + rubber", "rubber", "rubber",
        "Steel + left", "Steel",
    ]  # fmt: skip
    notes = " ".join(mesh.declared.notes)
    assert "global variables: energy" in notes
    assert "'creep' is 0" in notes


def test_part_selects_a_block(tmp_path):
    path = write_plate(tmp_path / "out.exo", node_sets={"left": [0, 5, 10], "right": [4, 9, 14]})
    mesh = load_trajectory(path, part="rubber")
    np.testing.assert_array_equal(mesh.fields["T"][..., 0], HEAT[:, POINTS[:, 0] >= 2])
    assert get_type_names(mesh)[:3] == ["interior", "interior", "right"]
    assert "other blocks: Steel" in " ".join(mesh.declared.notes)
    with pytest.raises(InputError, match="Steel, rubber"):
        load_trajectory(path, part="copper")


def test_displacement_is_applied_once_and_touching_bodies_stay_separate(tmp_path):
    points, cells = make_grid(3, 2)
    blocks = {"a": ("QUAD4", cells), "b": ("QUAD4", cells + 6)}
    points = np.concatenate([points, np.add(points, [2, 0])])
    shift = TIMES[:, None] * (np.arange(12) >= 6)
    write_exodus(tmp_path / "out.e", points, blocks, TIMES, {"disp_x": shift, "disp_y": 0 * shift})
    mesh = load_trajectory(tmp_path / "out.e")
    np.testing.assert_array_equal(mesh.position, points + shift[..., None] * [1, 0])


@pytest.mark.parametrize("source", [".", "out.e*", "out.e"])
def test_continuation_files_are_one_trajectory(tmp_path, source):
    write_exodus(tmp_path / "mesh_in.e", POINTS, BLOCKS)
    write_plate(tmp_path / "out.e", TIMES[:2])
    points, cells = make_grid(9, 5)
    for number, time in ((2, 0.5), (3, 0.75)):
        heat = {"T": points[None, :, 0] / 2 + 10 * time}
        path = tmp_path / f"out.e-s{number:03}"
        write_exodus(path, points / 2, {"Steel": ("QUAD4", cells)}, [time], heat)
    mesh = load_trajectory(tmp_path / source)
    expected = mesh.position[0, :, 0] + 10 * TIMES[:, None]
    np.testing.assert_allclose(mesh.fields["T"][..., 0], expected, atol=1e-12)
    references = exodus_files.find_references(tmp_path / "out.e")
    assert [file.name for file in references] == ["out.e-s002", "out.e-s003"]


@pytest.mark.parametrize("source", [".", "out.e.2.*", "out.e.2.1"])
def test_pieces_equal_the_undivided_mesh(tmp_path, source):
    for rank, (_, cells) in enumerate(BLOCKS.values()):
        nodes, local_cells = extract_cells(cells)
        write_exodus(
            tmp_path / f"out.e.2.{rank}",
            POINTS[nodes],
            {"plate": ("QUAD4", local_cells)},
            TIMES,
            {"T": HEAT[:, nodes]},
            {"rate": {"plate": np.full((4, 4), 2.0 * rank)}},
            node_sets={"bottom": [0, 1, 2]},
            node_ids=nodes + 1,
        )
    mesh = load_trajectory(tmp_path / source)
    np.testing.assert_array_equal(mesh.position[0], POINTS)
    np.testing.assert_array_equal(mesh.fields["T"][..., 0], HEAT)
    assert mesh.fields["rate"][0, :5, 0].tolist() == [0, 0, 1, 2, 2]
    assert get_type_names(mesh) == ["bottom"] * 5 + ["interior"] * 10
    assert sorted(mesh.cells.tolist()) == CELLS.tolist()
    (tmp_path / "out.e.2.0").unlink()
    with pytest.raises(InputError, match="one of 2 pieces"):
        load_trajectory(tmp_path / source)


def test_truncated_file_and_second_run_are_refused(tmp_path):
    path = write_plate(tmp_path / "out.e")
    path.write_bytes(path.read_bytes()[:-16])
    with pytest.raises(InputError, match="truncated"):
        load_trajectory(path)
    with pytest.raises(InputError, match="more than one run"):
        load_trajectory(write_plate(path, [0, 1, 2, 1, 2, 3]))
    mesh = load_trajectory(write_plate(path, [0, 1, 2, 2]))
    assert mesh.fields["T"][:, 0, 0].tolist() == [0, 10, 20]
    assert "repeat the preceding time" in " ".join(mesh.declared.notes)


def test_file_from_vtk_writer(tmp_path):
    points, cells = make_grid(3, 3, 3)
    grid = pyvista.UnstructuredGrid({pyvista.CellType.HEXAHEDRON: cells}, points)
    grid.point_data["flux"] = 2 * points
    writer = vtkExodusIIWriter(file_name=str(tmp_path / "a.ex2"), input_data=grid)
    writer.Write()
    del writer  # closes the file
    mesh = load_trajectory(tmp_path / "a.ex2")
    np.testing.assert_array_equal(mesh.position[0][mesh.cells], points[cells])
    np.testing.assert_array_equal(mesh.fields["flux"], 2 * mesh.position)
