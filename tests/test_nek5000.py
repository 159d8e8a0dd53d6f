"""Nek5000 field files, written by their binary layout."""

import numpy as np
import pytest
from mesh_writers import make_spectral_points, write_nek_field_file
from writers import load_trajectory

from simgnn import InputError
from simgnn.formats.meshes import nek5000


def write_run(directory, element_counts=(3, 2), dtype="<f4", piece_count=1, codes="UPT", speed=0):
    """Write three steps, each with its own element order. Only a moving mesh is repeated."""
    points = make_spectral_points(element_counts)
    for step in range(3):
        x = points[:, :1] + step
        arrays = {"U": 2 * points + step, "P": x + 1, "T": x + 2, "S02": np.hstack([x + 3, x + 4])}
        arrays = {code: values for code, values in arrays.items() if code[0] in codes}
        if step == 0 or speed:
            arrays = {"X": points + speed * step} | arrays
        order = np.random.default_rng(step).permutation(len(points))
        for piece, indices in enumerate(np.array_split(order, piece_count)):
            write_nek_field_file(
                directory / f"pipe{piece}.f{step + 1:05}",
                step / 4,
                {code: values[indices] for code, values in arrays.items()},
                indices + 1,
                dtype,
                len(points),
                piece,
                piece_count,
            )
    index = directory / "pipe.nek5000"
    index.write_text(" filetemplate: pipe%01d.f%05d\n firsttimestep: 1\n numtimesteps: 3\n")
    return index


@pytest.mark.parametrize(
    ("element_counts", "dtype", "piece_count", "node_count"),
    [((3, 2), "<f8", 1, 35), ((3, 2), ">f4", 3, 35), ((2, 1, 2), "<f4", 2, 75)],
)
def test_elements_become_one_mesh(tmp_path, element_counts, dtype, piece_count, node_count):
    index = write_run(tmp_path, element_counts, dtype, piece_count, "UPTS")
    assert set(nek5000.find_index_references(index)) == set(tmp_path.glob("*.f0*"))
    for source in (index, tmp_path / "*.f0*"):
        mesh, steps = load_trajectory(source), np.arange(3)[:, None, None]
        assert (mesh.nodes, mesh.dt) == (node_count, 0.25)
        assert mesh.position.dtype.itemsize == int(dtype[-1])
        np.testing.assert_array_equal(mesh.fields["velocity"], 2 * mesh.position + steps)
        for offset, name in enumerate(["pressure", "temperature", "s01", "s02"], 1):
            np.testing.assert_array_equal(
                mesh.fields[name], mesh.position[..., :1] + steps + offset
            )
        corners = mesh.position[0][mesh.cells]
        assert len(corners) == np.prod(element_counts) * 2**mesh.dim
        assert (
            corners[:, :4, :2] - corners[:, :1, :2] == [[0, 0], [0.5, 0], [0.5, 0.5], [0, 0.5]]
        ).all()


def test_moving_mesh_without_velocity(tmp_path):
    mesh = load_trajectory(write_run(tmp_path, codes="T", speed=0.125))
    assert mesh.position[:, 0].tolist() == [[0, 0], [0.125, 0.125], [0.25, 0.25]]
    assert mesh.fields["temperature"][:, 0, 0].tolist() == [2, 3, 4]


def test_stale_index_is_noted_and_truncated_file_is_refused(tmp_path):
    index = write_run(tmp_path)
    index.write_text(index.read_text().replace("steps: 3", "steps: 2"))
    assert "pipe0.f00003" in " ".join(load_trajectory(index).declared.notes)
    file = tmp_path / "pipe0.f00002"
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(InputError, match="f00002 is truncated"):
        load_trajectory(index)
