"""Packaging and generated documentation."""

import importlib.metadata
import inspect
import re
import runpy
import tomllib
from pathlib import Path

import simgnn

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_pyproject_lists_every_package():
    packages = {
        ".".join(p.parent.relative_to(ROOT).parts) for p in ROOT.glob("simgnn/**/__init__.py")
    }
    assert set(PROJECT["tool"]["setuptools"]["packages"]) == packages | {"simgnn.configs"}


def test_signatures_with_type_checking_imports_are_inspectable():
    for function in (simgnn.train, simgnn.evaluate, simgnn.fit, simgnn.adopt):
        assert "Simulator" in str(inspect.signature(function))
    assert "Mesh" in str(inspect.signature(simgnn.Trajectory.build_mesh))


def test_required_dependencies_install_without_compiler():
    """pip tags a wheel that it had to compile itself `linux_*`; published ones are `manylinux`."""
    for requirement in PROJECT["project"]["dependencies"]:
        name = re.match(r"[\w-]+", requirement)[0]
        assert "-linux_" not in importlib.metadata.distribution(name).read_text("WHEEL"), name


def test_settings_page_matches_config():
    page = runpy.run_path(str(ROOT / "docs/settings.py"))["render_page"]()
    assert (ROOT / "docs/settings.md").read_text() == page, "run docs/settings.py"
