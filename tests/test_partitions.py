"""Test VTK indices, partitions with ghosts, named blocks and cell data."""

import h5py
import numpy as np
import pytest
import pyvista
from synthetic import make_grid_mesh
from vtk_writers import make_grid, split_grid, write_partitions, write_pvd
from vtkmodules.vtkFiltersCore import vtkAppendFilter
from vtkmodules.vtkImagingCore import vtkRTAnalyticSource
from vtkmodules.vtkIOParallelXML import vtkXMLPImageDataWriter
from vtkmodules.vtkIOXML import vtkXMLUnstructuredGridWriter
from writers import load_trajectory

from simgnn import InputError
from simgnn.config import DataSettings
from simgnn.formats.assembly.raw_frame import RawFrame, merge_parts
from simgnn.formats.assembly.stacking import stack_frames
from simgnn.formats.vtk import index as vtk_index
from simgnn.formats.vtk.cells import convert_to_frame

POINTS, CELLS = make_grid_mesh((5, 3), simplices=True)
X = POINTS[:, 0]


@pytest.fixture
def inputs(samples):
    return samples.parent / "inputs"


def get_notes(data):
    return "\n".join(data.declared.notes)


def assert_equal_up_to_node_order(actual, expected):
    orders = [np.lexsort(t.position[0].T) for t in (actual, expected)]
    assert (actual.fields.keys(), actual.dt) == (expected.fields.keys(), expected.dt)
    series = [(v, expected.fields[name]) for name, v in actual.fields.items()]
    for a, b in [(actual.position, expected.position), *series]:
        np.testing.assert_allclose(a[:, orders[0]], b[:, orders[1]], atol=1e-12)
    np.testing.assert_array_equal(actual.node_type[orders[0]], expected.node_type[orders[1]])
    assert actual.kind == expected.kind
    if expected.cells is not None:
        ranks = map(np.argsort, orders)
        cells = [
            sorted(r[t.cells].tolist()) for r, t in zip(ranks, (actual, expected), strict=True)
        ]
        assert cells[0] == cells[1]


@pytest.mark.parametrize("container", ["pvtu", "vtm", "pvd"])
@pytest.mark.parametrize("seed", range(6))
def test_partitioned_trajectory_equals_undivided_one(tmp_path, container, seed):
    """The seeds cover still and moving meshes and particles, which change pieces in each frame."""
    rng, is_mesh, speed = (
        np.random.default_rng([seed, len(container)]),
        seed < 4,
        seed % 2 + seed // 4,
    )
    points, cells = make_grid_mesh(rng.integers(3, 5, 2 + seed % 4 // 2), seed % 3 > 0, 0.05)
    cells, grids, frames = cells if is_mesh else None, [], []
    cell_count, node_count = len(points if cells is None else cells), len(points)
    cell_data = {"material": rng.integers(3, size=cell_count)} if is_mesh else {}
    labels = {"type": rng.integers(2, size=node_count)} | (
        {} if is_mesh else {"id": np.arange(node_count)}
    )
    ghost_array = ["vtkGhostType", "ghostRank", None][(seed + len(container)) % 3]
    for step in range(3):
        position = points + 0.02 * speed * step * (1 + points[:, ::-1])
        arrays = labels | {"T": rng.random(node_count)}
        grids.append(
            make_grid(position, cells, cell_data | {"p": rng.random(cell_count)}, **arrays)
        )
        owners = rng.permutation(np.arange(cell_count) % 3)
        frames.append(split_grid(grids[-1], owners, rng, ghost_array))
    assert_equal_up_to_node_order(
        load_trajectory(write_partitions(tmp_path / "pieces", container, frames)),
        load_trajectory(write_partitions(tmp_path / "whole", "pvd", [[grid] for grid in grids])),
    )


def test_parallel_inputs_have_undivided_values(inputs):
    particles = load_trajectory(inputs / "pvtp_series")
    piece = pyvista.read(inputs / "pvtp_series" / "f2_0.vtp")
    assert (particles.frames, particles.nodes) == (3, 20)
    np.testing.assert_array_equal(particles.fields["T"][2, :, 0], piece["T"])
    particles = load_trajectory(inputs / "pvtu_ghost_points")
    assert len(np.unique(particles.position[0], axis=0)) == particles.nodes == 40
    mesh = load_trajectory(inputs / "pvtu_ghost_cells")
    assert mesh.fields["p"][0, mesh.position[0, :, 0] == 2, 0].tolist() == [2, 2, 2]
    for name in ("vtm_ghost_rank", "vtm_shared_points"):
        mesh = load_trajectory(inputs / name)
        assert (len(np.unique(np.sort(mesh.cells), axis=0)), len(mesh.cells)) == (32, 32)
        assert (mesh.nodes, list(mesh.fields)) == (25, ["T"])


def test_seams_are_joined_despite_rounding_and_cracks_stay_open():
    points = np.concatenate([POINTS, POINTS[:1]])  # the last node doubles a corner of two cells
    cells = CELLS.copy()
    cells[0, cells[0] == 0] = len(POINTS)
    assert (cells == 0).any()
    is_left = X[CELLS].mean(1) < 0.5
    left, right = (make_grid(points, cells).extract_cells(mask) for mask in (is_left, ~is_left))
    right.points = np.nextafter(right.points, 2)
    frame = convert_to_frame("mesh", pyvista.MultiBlock([left, right]))
    assert (len(frame.position), len(frame.cells)) == (len(points), len(cells))


def test_polyhedra_are_joined_before_they_are_split():
    points, cells = make_grid_mesh((3, 2, 2))
    faces = [(0, 4, 7, 3), (1, 2, 6, 5), (0, 1, 5, 4), (3, 7, 6, 2), (0, 3, 2, 1), (4, 5, 6, 7)]
    stream = [31, 6, *np.insert(faces, 0, 4, axis=1).ravel()]
    pieces = [pyvista.UnstructuredGrid(stream, [42], points[cell]) for cell in cells]
    frame = convert_to_frame("mesh", pyvista.MultiBlock(pieces))
    assert len(frame.position) == len(np.unique(frame.cells[frame.cells >= 0])) == 12


def test_labels_are_never_averaged_and_unused_arrays_are_named(tmp_path, inputs):
    assert set(load_trajectory(inputs / "vtu_float_material").node_type) == {0, 1}
    labels, cell_count = np.where(X[CELLS].mean(1) < 0.5, 2, 8), len(CELLS)
    cell_data = {"zone": labels, "RegionId": labels * 1.0, "p": labels * 1.0, "T": labels * 1.0}
    cell_data |= {"number": np.arange(cell_count), "remark": np.full(cell_count, "a")}
    grid = make_grid(POINTS, CELLS, cell_data, T=X)
    grid.field_data["viscosity"] = [2.0]
    grid.save(tmp_path / "a.vtu")
    trajectory = load_trajectory(tmp_path)
    for name in ("cell zone", "RegionId"):
        values = trajectory.fields[name][0, :, 0]
        assert (set(values), set(values[X < 0.5]), set(values[X > 0.5])) == ({2, 8}, {2}, {8})
    assert 5 in trajectory.fields["p"]
    assert all(name in get_notes(trajectory) for name in ("'T'", "number", "remark", "viscosity"))


def test_thin_layer_survives_and_local_identifiers_are_left_out():
    points, cells = make_grid_mesh((6, 3))
    is_layer = np.isclose(points[cells, 0].mean(1), 0.5)
    grid = make_grid(points, cells, {"MaterialIDs": 1.0 + is_layer})
    blocks = {"glue": grid.extract_cells(is_layer), "wood": grid.extract_cells(~is_layer)}
    for block in blocks.values():
        block["id"] = np.arange(block.n_points)
    frame = convert_to_frame("mesh", pyvista.MultiBlock(blocks))
    is_glue = np.abs(frame.position[:, 0] - 0.5) < 0.2
    assert [frame.declared.type_names[k] == "glue" for k in frame.node_type] == is_glue.tolist()
    np.testing.assert_array_equal(frame.fields["MaterialIDs"][:, 0], 1 + is_glue)
    assert (frame.ids, len(frame.position)) == (None, 18)


def test_absurd_component_count_is_rejected_before_vtk_allocates_it(tmp_path):
    make_grid(POINTS, CELLS).save(tmp_path / "a.vtu", binary=False)
    text = (tmp_path / "a.vtu").read_text()
    (tmp_path / "a.vtu").write_text(text.replace('Components="3"', f'Components="{10**12}"'))
    with pytest.raises(InputError, match="1,000,000,000,000 components"):
        load_trajectory(tmp_path)


def test_latin1_names_and_bit_arrays_are_read(tmp_path):
    make_grid(POINTS, CELLS, NAME=X).save(tmp_path / "a.vtk", binary=False)
    text = (tmp_path / "a.vtk").read_text().replace("NAME", "température")
    text += "\nFIELD FieldData 1\nflag 1 15 bit\n" + "1 0 0 " * 5
    (tmp_path / "a.vtk").write_text(text, "latin-1")
    fields = load_trajectory(tmp_path).fields
    np.testing.assert_array_equal(fields["température"][0, :, 0], X)
    assert fields["flag"].ravel().tolist() == [1, 0, 0] * 5


def test_named_blocks_become_types_and_data_part_selects_one(tmp_path):
    for step in range(3):
        fluid = make_grid(POINTS[::-1] + step / 64, id=np.arange(15)[::-1], T=X[::-1])
        blocks = pyvista.MultiBlock({"fluid": fluid, "wall": make_grid(POINTS[:4] - 2)})
        blocks.field_data["TimeValue"] = [step / 2]
        blocks.save(tmp_path / f"step_{step}.vtm")
    trajectory, fluid = load_trajectory(tmp_path), load_trajectory(tmp_path, part="fluid")
    masks = {v: trajectory.node_type == k for k, v in trajectory.declared.type_names.items()}
    np.testing.assert_array_equal(trajectory.position[2, masks["fluid"]], POINTS + 2 / 64)
    np.testing.assert_array_equal(trajectory.position[2, masks["wall"]], POINTS[:4] - 2)
    np.testing.assert_array_equal(fluid.position, trajectory.position[:, masks["fluid"]])
    assert trajectory.dt == 0.5 and "'T' is 0" in get_notes(trajectory)
    assert "wall" in get_notes(fluid)
    with pytest.raises(InputError, match="fluid, wall"):
        load_trajectory(tmp_path, part="solid")


def test_merged_parts_keep_unique_source_ids_and_need_constant_rows():
    def stack_parts(*part_ids, wall_counts=(2, 2)):
        frames = [
            merge_parts(
                [
                    RawFrame("fluid", POINTS[:2], ids=part_ids[0]),
                    RawFrame("wall", POINTS[4 : 4 + count], ids=part_ids[1]),
                ],
                ["fluid", "wall"],
            )
            for count in wall_counts
        ]
        return stack_frames(frames, DataSettings())

    assert stack_parts(np.array([5, 6]), np.array([1, 2])).node_id.tolist() == [1, 2, 5, 6]
    assert len(set(stack_parts(np.array([1, 2]), np.array([1, 2])).node_id)) == 4
    with pytest.raises(InputError, match="'wall' has 2 nodes"):
        stack_parts(np.array([1, 2]), None, wall_counts=(2, 3))


def test_linear_pressure_is_interpolated_to_quadratic_velocity_mesh(tmp_path):
    fine_points, fine_cells = make_grid_mesh((9, 5), simplices=True)
    make_grid(POINTS, CELLS).save(tmp_path / "mesh.vtu")
    entries = [(0, "mesh.vtu", 'part="0"')]
    for step in range(2):
        make_grid(POINTS, CELLS, p=X + step).save(tmp_path / f"{2 * step}.vtu")
        make_grid(fine_points, fine_cells, w=fine_points * step).save(
            tmp_path / f"{2 * step + 1}.vtu"
        )
        entries += [(step, f"{2 * step + k}.vtu", 'part="0"') for k in range(2)]
    index = write_pvd(tmp_path / "a.pvd", entries)
    by_field = [write_pvd(tmp_path / f"{n}.pvd", entries[k::2]) for k, n in enumerate("pw", 1)]
    for trajectory in map(load_trajectory, (index, by_field)):
        np.testing.assert_array_equal(trajectory.fields["w"][1], fine_points)
        np.testing.assert_allclose(trajectory.fields["p"][1, :, 0], fine_points[:, 0] + 1)


@pytest.mark.parametrize(
    ("listing", "expected"),
    [
        ("0:a0 1:a1 2:a2 1:b1 2:b2", "a0 a1 a2 b1 b2"),  # a restart
        ("0:a0 1:a1 1:b1 2:b2", "a0 a1 b1 b2"),  # a restart from the last step
        ("0:a0 1:a1 2:a2 1:a1", "a0 a1 a2 a1"),  # a restart that overwrites a file
        ("0:a0:0 1:a1:0 0:b0:1 1:b1:1", "a0+b0 a1+b1"),  # part by part
        ("0:a0 0:b0 1:a1 1:b1 1:c1 1:d1", "a0+b0 a1+b1 c1+d1"),  # parts without numbers
        ("0:a0:0 1:a1:0 1:b1:0 1:c1:1", "a0 a1 b1+c1"),  # a restart on more ranks
        ("0:a0 0:a1 0:a2", "a0 a1 a2"),  # no clock
        ("0:a0 10:a10 20:a20 5:a5 15:a15", "a0 a5 a10 a15 a20"),  # a script's order
        ("0:a0:0 0:w0:1 1:a1:0 2:a2:0", "a0+w0 a1+w0 a2+w0"),  # a wall that is written once
    ],
)
def test_index_entries_are_grouped_into_steps(tmp_path, listing, expected):
    rows = (entry.split(":") for entry in listing.split())
    entries = [(time, f"{name}.vtu", *(f'part="{k}"' for k in part)) for time, name, *part in rows]
    steps, static_entries = vtk_index.read_steps(write_pvd(tmp_path / "a.pvd", entries))
    names = ["+".join(entry.file.stem for entry in step + static_entries) for step in steps]
    assert names == expected.split()


def test_steps_whose_files_were_overwritten_are_left_out(tmp_path):
    for number, time in enumerate([3, 1, 2]):
        make_grid(POINTS, CELLS, T=X + time).save(tmp_path / f"{number}.vtu")
    trajectory = load_trajectory(
        write_pvd(tmp_path / "a.pvd", [(k, f"{k % 3}.vtu") for k in range(4)])
    )
    assert trajectory.fields["T"][:, 0, 0].tolist() == [1, 2, 3]
    assert "overwrote" in get_notes(trajectory)


@pytest.mark.parametrize("suffix", ["pvti", "vtu"])
def test_pieces_that_vtk_writes_are_joined(tmp_path, suffix):
    source = vtkRTAnalyticSource(whole_extent=(0, 4, 0, 3, 0, 2))
    pipeline = source if suffix == "pvti" else (source >> vtkAppendFilter()).last
    writer = {"pvti": vtkXMLPImageDataWriter(end_piece=2), "vtu": vtkXMLUnstructuredGridWriter()}[
        suffix
    ]
    writer.SetInputConnection(pipeline.GetOutputPort())
    writer.SetNumberOfPieces(3)
    writer.SetFileName(str(tmp_path / f"a.{suffix}"))
    writer.Write()
    pipeline.UpdatePiece(0, 1, 0)
    pyvista.wrap(pipeline.GetOutput()).save(tmp_path / f"b.{suffix[-3:]}")
    actual, expected = (load_trajectory(tmp_path / k) for k in (f"a.{suffix}", f"b.{suffix[-3:]}"))
    assert_equal_up_to_node_order(actual, expected)
    assert actual.nodes == 60


def test_restarted_indices_give_the_later_frames(inputs):
    mesh = load_trajectory(inputs / "pvd_restart_overlap" / "out.pvd")
    assert mesh.fields["u"][:, 0, 0].tolist() == [0, 1, 2, *range(103, 109)]
    particles = load_trajectory(inputs / "pvd_stale_tail" / "out.pvd")
    expected = [pyvista.read(inputs / "pvd_stale_tail" / f"b_{k}.vtp").points for k in range(6)]
    np.testing.assert_array_equal(particles.position, expected)
    assert load_trajectory(inputs / "pvd_absolute_paths").frames == 5


@pytest.mark.parametrize("prefix", ["/scratch/run/out/", "C:\\runs\\out\\", "out\\"])
def test_moved_index_finds_its_files_and_lists_them(tmp_path, prefix):
    write_partitions(tmp_path / "out", "pvtu", [[make_grid(POINTS + k / 64)] for k in range(2)])
    (tmp_path / "out" / "run.pvd").unlink()
    index = write_pvd(tmp_path / "a.pvd", [(k, f"{prefix}step_{k}.pvtu") for k in range(2)])
    np.testing.assert_array_equal(load_trajectory(index).position[1], POINTS + 1 / 64)
    assert set(vtk_index.find_references(index)) == set((tmp_path / "out").iterdir())


def test_references_follow_hdf5_links_and_cycles_are_rejected(tmp_path):
    with h5py.File(tmp_path / "a.vtkhdf", "w") as file:
        file["VTKHDF/Points"] = h5py.ExternalLink("points.h5", "x")
        layout = h5py.VirtualLayout((2,), "f4")
        layout[:] = h5py.VirtualSource("fields.h5", "T", (2,))
        file.create_virtual_dataset("VTKHDF/PointData/T", layout)
    references = vtk_index.find_hdf5_references(tmp_path / "a.vtkhdf")
    assert {file.name for file in references} == {"points.h5", "fields.h5"}
    (tmp_path / "a.vtm").write_text('<VTKFile><DataSet file="a.vtm"/></VTKFile>')
    assert vtk_index.find_references(tmp_path / "a.vtm") == []
    with pytest.raises(InputError, match="lists itself"):
        load_trajectory(tmp_path / "a.vtm")
