"""Test XDMF: includes, collections, finite element functions, and the kinds of grids and arrays."""

import numpy as np
import pytest
from synthetic import make_grid_mesh
from vtk_writers import INCLUDE_MESH, XdmfWriter, format_grid, format_series
from writers import load_trajectory

from simgnn import InputError
from simgnn.formats.xdmf.document import find_references

POINTS, CELLS = make_grid_mesh((4, 3), simplices=True)
X, STEPS = POINTS[:, 0], np.arange(3)


def average_cells(values):
    return np.bincount(CELLS.ravel(), values.repeat(3)) / np.bincount(CELLS.ravel())


@pytest.mark.parametrize(("name", "count"), [("xdmf_https_include", 6), ("xdmf_dg_checkpoint", 5)])
def test_fenics_inputs_have_their_values(samples, name, count):
    trajectory = load_trajectory(samples.parent / "inputs" / name)
    expected = trajectory.position[0, :, 0] + np.arange(count)[:, None]
    np.testing.assert_array_equal(trajectory.fields["u"][..., 0], expected)
    assert trajectory.dt == 0.1


@pytest.mark.parametrize("storage", ["XML", "HDF", "Binary"])
def test_dolfinx_functions_and_mesh_tags_share_one_mesh(tmp_path, storage):
    writer, geometry = XdmfWriter(tmp_path, storage), "xpointer(/Xdmf/Domain/Grid/Geometry)"
    left, centers = np.flatnonzero(X == 0), X[CELLS].mean(1)

    def format_tags(name, cells, kind, values):
        attribute = writer.format_attribute(name, values, "Cell")
        include = f'<xi:include xpointer="{geometry}"/>'
        return format_grid(name, include, writer.format_topology(cells, kind), attribute)

    def format_function(name, series, center="Node"):
        return format_series(
            name, [INCLUDE_MESH + writer.format_attribute(name, v, center) for v in series]
        )

    path = writer.save(
        format_grid("mesh", writer.format_mesh(POINTS, CELLS)),
        format_tags("materials", CELLS[::-1], "Triangle", 1 + 4 * (centers[::-1] > 0.7)),
        format_tags("inlet", np.column_stack([left[:-1], left[1:]]), "PolyLine", [7, 7]),
        format_function("kappa", [1 + X]),
        format_grid("error", INCLUDE_MESH, writer.format_attribute("error", X), time=0.5),
        format_function("velocity", [POINTS * step for step in STEPS]),
        format_function("q", [centers + step for step in STEPS], "Cell"),
    )
    trajectory = load_trajectory(path)
    fields = trajectory.fields
    np.testing.assert_array_equal(trajectory.cells, CELLS)
    np.testing.assert_array_equal(fields["velocity"], POINTS * STEPS[:, None, None])
    np.testing.assert_allclose(fields["q"][..., 0], average_cells(centers) + STEPS[:, None])
    np.testing.assert_array_equal(fields["kappa"][..., 0], [1 + X])
    np.testing.assert_array_equal(fields["cell inlet"][0, :, 0], 7 * (X == 0))
    np.testing.assert_array_equal(trajectory.node_type != 0, X == 0)
    materials = fields["cell materials"][0, :, 0]
    assert set(materials[X < 0.5]) == {1} and set(materials[X == 1]) == {5}
    assert "error" not in fields and "'error' is left out" in " ".join(trajectory.declared.notes)
    assert set(materials) == {1, 5} and trajectory.dt == 0.25
    assert set(find_references(path)) == set(tmp_path.iterdir()) - {path}


def test_checkpoint_functions_are_read_or_named(tmp_path):
    writer, corners = XdmfWriter(tmp_path), POINTS[CELLS]  # [cells, 3, 2]
    quadratic = np.concatenate([corners, np.full_like(corners, 99)], 1)
    bodies = [
        writer.format_mesh(POINTS, CELLS)
        + writer.format_function("w", "CG2", step * quadratic.transpose(0, 2, 1).reshape(-1, 12))
        + writer.format_function("q", "DG0", step + corners[:, :1, 0])
        + writer.format_function("jump", "DG1", step + corners[:, :1, 0].repeat(3, 1))
        + writer.format_function("flux", "RT1", corners[..., 0])
        for step in STEPS
    ]
    trajectory = load_trajectory(writer.save(format_series("w", bodies)))
    np.testing.assert_array_equal(trajectory.fields["w"], POINTS * STEPS[:, None, None])
    for name in ("q", "jump"):
        expected = average_cells(corners[:, 0, 0]) + STEPS[:, None]
        np.testing.assert_allclose(trajectory.fields[name][..., 0], expected)
    assert any("'flux' is left out" in note for note in trajectory.declared.notes)


def test_subdomains_on_shared_points_keep_all_cells(tmp_path):
    writer, mixed = XdmfWriter(tmp_path), np.insert(CELLS, 0, 4, axis=1).reshape(2, -1)
    steps = [
        format_grid(
            "step",
            *(
                format_grid(
                    name,
                    writer.format_mesh(POINTS, cells, "Mixed"),
                    writer.format_attribute("T", X + step),
                )
                for name, cells in zip(("steel", "rubber"), mixed, strict=True)
            ),
            collection="Spatial",
        )
        for step in STEPS
    ]
    times = f'<Time TimeType="HyperSlab">{writer.format_item([1.0, 0.5, 3.0])}</Time>'
    trajectory = load_trajectory(
        writer.save(format_grid("run", times, *steps, collection="Temporal"))
    )
    np.testing.assert_array_equal(trajectory.cells, CELLS)
    np.testing.assert_array_equal(trajectory.fields["T"][..., 0], X + STEPS[:, None])
    assert (trajectory.dt, set(trajectory.declared.type_names.values())) == (
        0.5,
        {"steel", "rubber"},
    )


def test_structured_grid_reads_hyperslabs_functions_and_references(tmp_path):
    writer, series = XdmfWriter(tmp_path, "HDF"), np.arange(108.0).reshape(3, 3, 3, 4)
    mesh = (
        '<Topology TopologyType="3DCoRectMesh" Dimensions="3 3 4"/>'
        f'<Geometry GeometryType="ORIGIN_DXDYDZ">{writer.format_item([3.0, 2, 1])}'
        f"{writer.format_item([4.0, 0.5, 0.25])}</Geometry>"
    )
    reference = '<DataItem Reference="XML">/Xdmf/Domain/DataItem[1]</DataItem>'
    bodies = [
        '<Topology Reference="/Xdmf/Domain/Topology[1]"/><xi:include xpointer="element(/1/1/2)"/>'
        '<Attribute Name="w"><DataItem ItemType="Function" Function="JOIN($0, 1 - 2 * $0)">'
        '<DataItem ItemType="HyperSlab" Dimensions="3 3 4">'
        f"{writer.format_item([[step, 0, 0, 0], [1] * 4, [1, 3, 3, 4]])}{reference}"
        '</DataItem></DataItem></Attribute><Attribute Name="drag" Center="Grid"/>'
        for step in STEPS
    ]
    trajectory = load_trajectory(
        writer.save(mesh, writer.format_item(series), format_series("run", bodies))
    )
    assert trajectory.position[0, [1, 4, 12]].tolist() == [[1.25, 2, 3], [1, 2.5, 3], [1, 2, 7]]
    values = series.reshape(3, 36)
    np.testing.assert_array_equal(trajectory.fields["w"], np.stack([values, 1 - 2 * values], -1))
    assert any("'drag' is left out" in note for note in trajectory.declared.notes)


def test_particle_steps_are_included_from_other_files(tmp_path):
    writer = XdmfWriter(tmp_path)
    for step in STEPS:
        mesh = writer.format_mesh(POINTS + step / 64, np.arange(12), "Polyvertex")
        writer.save(format_grid("grains", mesh, time=2 * step)).rename(tmp_path / f"{step}.xml")
    includes = (
        f'<xi:include href="{k}.xml" xpointer="xpointer(//Xdmf/Domain/Grid)"/>' for k in STEPS
    )
    path = writer.save(format_grid("run", *includes, collection="Temporal"))
    trajectory = load_trajectory(path)
    np.testing.assert_array_equal(trajectory.position, POINTS + STEPS[:, None, None] / 64)
    assert (trajectory.dt, trajectory.kind, len(find_references(path))) == (2, "particles", 3)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('<xi:include href="file:///mesh.xmf"/>', "Only local files"),
        ('<xi:include href="absent.xmf"/>', "absent.xmf does not exist"),
        ('<xi:include xpointer="xpointer(/Xdmf/Domain/Grid)"/>', "cycle"),
        ('<xi:include xpointer="xpointer(/Xdmf/Domain/Grid/*)"/>', "cycle"),
        ('<xi:include xpointer="xpointer(/Xdmf/Mesh)"/>', "matches nothing"),
        ('{mesh}<Attribute Name="T"><DataItem>1 2</DataItem></Attribute>', "2 values, for 12"),
        (
            '{mesh}<Attribute><DataItem ItemType="Function" Function="exit(1)"/></Attribute>',
            "not supported",
        ),
    ],
)
def test_invalid_document_reports_its_cause(tmp_path, body, message):
    writer = XdmfWriter(tmp_path)
    path = writer.save(format_grid("a", body.format(mesh=writer.format_mesh(POINTS, CELLS))))
    with pytest.raises(InputError, match=message):
        load_trajectory(path)
