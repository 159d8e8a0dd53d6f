"""EnSight and CGNS files, whose parts each store their own points."""

import h5py
import numpy as np
import pytest
from mesh_writers import (
    add_cgns_node,
    extract_cells,
    get_type_names,
    make_grid,
    write_cgns,
    write_ensight,
)
from writers import load_trajectory

from simgnn import InputError
from simgnn.formats.meshes import cgns_tree, ensight_case

POINTS, CELLS = make_grid(5, 3, 3)
TIMES = np.arange(3) * 0.5
HEAT = POINTS[:, 0] + 10 * TIMES[:, None]
IS_LEFT = POINTS[CELLS[:, 0], 0] < 2
INLET_FACES = CELLS[POINTS[CELLS[:, 0], 0] == 0][:, [0, 3, 7, 4]]


def make_part(element_type, cells, points=POINTS):
    nodes, local_cells = extract_cells(cells)
    return points[..., nodes, :], element_type, local_cells


def check_heat(mesh, name):
    assert mesh.dt == 0.5
    expected = mesh.position[0, :, 0] + 10 * TIMES[:, None]
    np.testing.assert_allclose(mesh.fields[name][..., 0], expected, atol=1e-12)


def get_types_by_x(mesh):
    names = np.array(get_type_names(mesh))
    return [" | ".join(sorted({*names[mesh.position[0, :, 0].round() == x]})) for x in range(5)]


def write_two_part_case(path, is_binary=True):
    parts = {
        "air": make_part("hexa8", CELLS[IS_LEFT]),
        "foam": make_part("hexa8", CELLS[~IS_LEFT]),
        "inlet": make_part("quad4", INLET_FACES),
        "slice": make_part("quad4", INLET_FACES, POINTS + 0.5),
    }
    heat = {name: parts[name][0][:, 0] + 10 * TIMES[:, None] for name in ("air", "foam")}
    velocity = {"air": np.ones((3, 8, 3)), "foam": np.full((3, 8, 3), 3.0)}
    variables = {
        ("scalar per node", "T"): heat,
        ("vector per element", "U"): velocity | {"inlet": np.full((3, 4, 3), 5.0)},
        ("scalar per element", "shear"): {"inlet": np.ones((3, 4))},
    }
    write_ensight(path, parts, TIMES, variables, is_binary)
    return path


@pytest.mark.parametrize("is_binary", [True, False])
def test_ensight_parts_are_joined_and_boundaries_are_types(tmp_path, is_binary):
    path = write_two_part_case(tmp_path / "run.case", is_binary)
    mesh = load_trajectory(tmp_path)
    assert (mesh.nodes, len(mesh.cells)) == (45, 16)
    check_heat(mesh, "T")
    expected = np.array([5, 1, 2, 3, 3])[mesh.position[0, :, 0].astype(int)]
    np.testing.assert_array_equal(mesh.fields["U"][0], expected[:, None].repeat(3, 1))
    assert get_types_by_x(mesh) == ["air + inlet", "air", "air + foam", "foam", "foam"]
    notes = " ".join(mesh.declared.notes)
    assert "boundary: slice" in notes
    assert "boundaries have them: shear" in notes
    assert set(ensight_case.find_references(path)) == set(tmp_path.iterdir()) - {path}


def test_ensight_part_selection_and_missing_file(tmp_path):
    path = write_two_part_case(tmp_path / "run.encas")
    mesh = load_trajectory(path, part="foam")
    assert (mesh.nodes, mesh.position[0, :, 0].min()) == (27, 2)
    check_heat(mesh, "T")
    (tmp_path / "run.T0001").unlink()
    with pytest.raises(InputError, match=r"step 2 .* does not exist"):
        load_trajectory(path)


def test_ensight_case_on_which_vtk_would_hang_is_refused(tmp_path):
    path = write_two_part_case(tmp_path / "run.case")
    path.write_text(path.read_text().replace("VARIABLE\n", ""))
    with pytest.raises(InputError, match=r"Line 5 .* under GEOMETRY"):
        ensight_case.check_sections(path)


def test_ensight_bodies_that_separate_are_not_joined(tmp_path):
    shifts = TIMES[:, None, None] * [1, 0, 0]
    parts = {
        "anvil": make_part("hexa8", CELLS[IS_LEFT], POINTS + 0 * shifts),
        "hammer": make_part("hexa8", CELLS[~IS_LEFT], POINTS + shifts),
    }
    write_ensight(tmp_path / "run.case", parts, TIMES, {})
    expected = np.concatenate([points for points, _, _ in parts.values()], 1)
    np.testing.assert_array_equal(load_trajectory(tmp_path / "run.case").position, expected)


@pytest.mark.parametrize("has_pointers", [True, False])
def test_cgns_unstructured_zone_with_boundary(tmp_path, has_pointers):
    fields = {"Temperature": HEAT} | {f"Velocity{a}": HEAT + k for k, a in enumerate("XYZ")}
    path = tmp_path / "flow.cgns"
    boundaries = {"z": {"inlet": INLET_FACES}}
    write_cgns(
        path, {"z": (POINTS, CELLS)}, TIMES, {"z": fields}, boundaries, "Vertex", has_pointers
    )
    with h5py.File(path, "a") as file:
        add_cgns_node(file["Base/z"], "Probes", "ZoneSubRegion_t")
    mesh = load_trajectory(path)
    check_heat(mesh, "Temperature")
    np.testing.assert_array_equal(mesh.cells, CELLS)
    np.testing.assert_array_equal(mesh.fields["Velocity"], HEAT[..., None] + range(3))
    assert get_types_by_x(mesh) == ["inlet"] + ["interior"] * 4
    assert "not read: Probes" in " ".join(mesh.declared.notes)


def test_cgns_structured_zones_are_joined_despite_round_off(tmp_path):
    points = make_grid(3, 3)[0]
    zones = {"a": (points, (3, 3)), "b": (np.add(points, [2 + 1e-14, 0]), (3, 3))}
    pressure = {
        name: {"Pressure": TIMES[:, None] + np.full(4, k)}
        for name, k in zip("ab", (0, 2), strict=True)
    }
    boundaries = {"a": {"inlet": [[1, 1], [1, 3]]}, "b": {"outlet": [[3, 1], [3, 3]]}}
    write_cgns(tmp_path / "flow.cgns", zones, TIMES, pressure, boundaries, "CellCenter")
    mesh = load_trajectory(tmp_path / "flow.cgns")
    assert (mesh.nodes, len(mesh.cells), mesh.dim) == (15, 8, 2)
    expected = np.clip(mesh.position[0, :, 0] - 1, 0, 2) + TIMES[:, None]
    np.testing.assert_allclose(mesh.fields["Pressure"][..., 0], expected, atol=1e-12)
    assert get_types_by_x(mesh) == ["inlet", "interior", "interior", "interior", "outlet"]
    assert load_trajectory(tmp_path / "flow.cgns", part="b").position[0, :, 0].min() > 2


def test_cgns_moving_grid(tmp_path):
    position = POINTS * (1 + TIMES[:, None, None])
    write_cgns(tmp_path / "a.cgns", {"z": (position, CELLS)}, TIMES, {"z": {"Density": HEAT}})
    np.testing.assert_array_equal(load_trajectory(tmp_path / "a.cgns").position, position)


def test_cgns_series_with_a_linked_grid(tmp_path):
    write_cgns(tmp_path / "grid.cgns", {"z": (POINTS, CELLS)}, None, {"z": {"Density": HEAT[:1]}})
    for step, time in enumerate(TIMES):
        path = tmp_path / f"flow_{step}.cgns"
        write_cgns(path, {"z": (POINTS, CELLS)}, [time], {"z": {"Density": HEAT[step, None]}})
        with h5py.File(path, "a") as file:
            del file["Base/z/GridCoordinates"]
            link = add_cgns_node(file["Base/z"], "GridCoordinates", "")
            link.attrs["type"] = np.array("LK", "S3")
            link[" file"] = np.frombuffer(b"grid.cgns\0", np.int8)
            link[" path"] = np.frombuffer(b"/Base/z/GridCoordinates\0", np.int8)
            link[" link"] = h5py.ExternalLink("grid.cgns", "/Base/z/GridCoordinates")
    check_heat(load_trajectory(tmp_path), "Density")
    assert cgns_tree.find_references(path) == [tmp_path / "grid.cgns"]


@pytest.mark.parametrize("has_offsets", [True, False])
@pytest.mark.parametrize("element_type", [20, 22])  # MIXED and NGON_n
def test_cgns_boundary_faces_of_varying_size(tmp_path, element_type, has_offsets):
    faces = [[1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]
    if element_type == 20 or not has_offsets:
        faces = [[2 * len(f) - 1 if element_type == 20 else len(f), *f] for f in faces]
    with h5py.File(tmp_path / "a.cgns", "w") as file:
        zone = add_cgns_node(file, "z", "Zone_t", [[10], [1], [0]])
        section = add_cgns_node(zone, "faces", "Elements_t", [element_type, 0])
        add_cgns_node(section, "ElementRange", "IndexRange_t", [11, 13])
        add_cgns_node(section, "ElementConnectivity", "DataArray_t", np.concatenate(faces))
        if has_offsets:
            offsets = np.cumsum([0, *map(len, faces)])
            add_cgns_node(section, "ElementStartOffset", "DataArray_t", offsets)
        condition = add_cgns_node(add_cgns_node(zone, "ZoneBC", "ZoneBC_t"), "bc", "BC_t", "BCWall")
        add_cgns_node(condition, "GridLocation", "GridLocation_t", "FaceCenter")
        add_cgns_node(condition, "FamilyName", "FamilyName_t", "wing")
        add_cgns_node(condition, "PointList", "IndexArray_t", [[11], [13]])
        ((name, nodes),) = cgns_tree.read_boundaries(zone)
    assert (name, nodes.tolist()) == ("wing", [0, 1, 2, 7, 8, 9])


def test_cgns_rind_layers_are_removed(tmp_path):
    points, path = make_grid(3, 2)[0], tmp_path / "a.cgns"
    write_cgns(path, {"z": (points, (3, 2))}, None, {"z": {"Density": np.zeros((1, 6))}})
    with h5py.File(path, "a") as file:
        solution = file["Base/z/Solution10"]
        del solution["Density"]
        add_cgns_node(solution, "Rind", "Rind_t", [1, 0, 0, 2])
        add_cgns_node(solution, "Density", "DataArray_t", np.arange(16.0).reshape(4, 4))
    assert load_trajectory(path).fields["Density"].ravel().tolist() == [1, 2, 3, 5, 6, 7]
