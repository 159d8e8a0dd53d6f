"""Test that a reader needs only its module and a row in `registry.READERS`."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from synthetic import make_falling_block

import simgnn
from simgnn import InputError, formats
from simgnn.formats import registry
from simgnn.formats.hooks import resolve_hook
from simgnn.formats.registry import Reader

POSITION = make_falling_block(frames=5, dim=3).position
POINTS_READER = Reader("POINTS", ".points", frames=".points:read_frames")
POINTS_MODULE = '''
"""Read POINTS files: an atom count, a comment line, and one `element x y z` row per atom."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from simgnn.formats.assembly.raw_frame import RawFrame


def read_frames(path: Path, settings) -> Iterator[RawFrame]:
    yield RawFrame(str(path), np.loadtxt(path, skiprows=2, usecols=(1, 2, 3), ndmin=2))
'''
BUNDLE_MODULE = """
from simgnn.formats import points

def is_bundle(directory):
    return (directory / "steps").is_dir()

def read_frames(directory, settings):
    for file in sorted((directory / "steps").iterdir()):
        yield from points.read_frames(file, settings)
"""


@pytest.fixture
def add_reader(tmp_path_factory, monkeypatch):
    """Return a function that appends a row to the table, with the modules above importable."""
    directory = tmp_path_factory.mktemp("modules")
    (directory / "points.py").write_text(POINTS_MODULE)
    (directory / "bundle.py").write_text(BUNDLE_MODULE)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(directory)])
    yield lambda reader: monkeypatch.setattr(registry, "READERS", (*registry.READERS, reader))
    for name in ("points", "bundle"):
        sys.modules.pop(f"simgnn.formats.{name}", None)
        vars(formats).pop(name, None)


def write_points_frames(directory):
    directory.mkdir(parents=True, exist_ok=True)
    for index, position in enumerate(POSITION):
        header = f"{len(position)}\nframe {index}"
        file = directory / f"frame_{index}.points"
        np.savetxt(file, position, "Ar %.17g %.17g %.17g", header=header, comments="")


def load_position(source):
    dataset = pickle.loads(pickle.dumps(simgnn.open_dataset(source)))
    (entry,) = dataset.entries
    return entry.read().position


def test_added_reader_opens_file_and_directory_of_files(tmp_path, add_reader):
    write_points_frames(tmp_path)
    with pytest.raises(InputError, match="not in a supported format"):
        simgnn.open_dataset(tmp_path / "frame_2.points")
    with pytest.raises(InputError, match="no data in a supported format"):
        simgnn.open_dataset(tmp_path)
    add_reader(POINTS_READER)
    np.testing.assert_array_equal(load_position(tmp_path / "frame_2.points"), POSITION[2:3])
    np.testing.assert_array_equal(load_position(tmp_path), POSITION)


def test_unsupported_format_error_lists_added_reader(tmp_path, add_reader):
    add_reader(POINTS_READER)
    (tmp_path / "data.unknown").write_text("text")
    with pytest.raises(InputError, match=r"data\.unknown is not in a supported format.*POINTS"):
        simgnn.open_dataset(tmp_path / "data.unknown")


@pytest.mark.parametrize("source", [".", "run", "run/case.bundle"])
def test_added_directory_reader_opens_parent_directory_and_marker(tmp_path, add_reader, source):
    hooks = {"detect": ".bundle:is_bundle", "frames": ".bundle:read_frames"}
    add_reader(Reader("bundle", ".bundle", is_directory=True, **hooks))
    write_points_frames(tmp_path / "run" / "steps")
    (tmp_path / "run" / "case.bundle").touch()
    np.testing.assert_array_equal(load_position(tmp_path / source), POSITION)


@pytest.mark.parametrize("source", [".", "case.foam"])
def test_openfoam_row_matches_case_directory_and_marker(tmp_path, source):
    (tmp_path / "system").mkdir()
    (tmp_path / "system" / "controlDict").touch()
    (tmp_path / "case.foam").touch()
    with pytest.raises(InputError, match=r"OpenFOAM case.*Run blockMesh"):
        load_position(tmp_path / source)


@pytest.mark.parametrize("reader", registry.READERS, ids=lambda reader: reader.name)
def test_reader_hooks_resolve_to_functions(reader):
    assert reader.open or reader.frames
    assert reader.detect or (reader.suffixes and not reader.is_directory)
    hooks = [reader.detect, reader.detect_in_search, reader.open, reader.frames]
    hooks += [reader.is_auxiliary, reader.merge_sequences]
    assert all(callable(resolve_hook(hook)) for hook in hooks if hook)


def test_directory_search_imports_neither_vtk_nor_torch(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n0,0\n1,1\n")
    code = "import sys, simgnn; simgnn.open_dataset(sys.argv[1]); print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True
    )
    modules = set(result.stdout.split())
    assert "simgnn.formats.text.csv_particles" in modules
    assert not modules & {"pyvista", "vtkmodules", "torch", "simgnn.formats.openfoam.reader"}
