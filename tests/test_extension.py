"""The three extensions of docs/architecture.md, each added as that page says."""

import pkgutil
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from synthetic import SMALL_MODEL, ExactForceNetwork, make_gas, make_untrained_simulator

import simgnn
from simgnn.features import registry as feature_registry
from simgnn.formats import registry as reader_registry
from simgnn.simulator import constraints

PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text()


@pytest.fixture
def install_example(tmp_path, monkeypatch):
    """Make the page's example file for `package` importable, and return its documented line."""
    module_names = []

    def install_module(package):
        directory = package.replace(".", "/")
        pattern = rf"```py\n# {directory}/(\w+)\.py\n(.*?)```\s+Add `(.*?),` to"
        name, source, line = re.search(pattern, PAGE, re.DOTALL).groups()
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setattr(f"{package}.__path__", [*sys.modules[package].__path__, str(tmp_path)])
        module_names.append(f"{package}.{name}")
        return eval(line, vars(reader_registry))

    yield install_module
    for name in module_names:
        sys.modules.pop(name, None)


def test_a_new_feature_is_trained_on_and_stored(install_example, tmp_path, monkeypatch):
    baseline = make_untrained_simulator([make_gas()]).dynamics.graph_spec
    feature = pkgutil.resolve_name(f"simgnn.features.{install_example('simgnn.features')}")
    features = [*feature_registry.FEATURES, feature]
    monkeypatch.setattr("simgnn.features.builder.FEATURES", features)
    simgnn.train(
        [make_gas(seed) for seed in range(3)], tmp_path / "run", steps=2, settings=SMALL_MODEL
    )
    simulator = simgnn.Simulator.load(tmp_path / "run")
    assert simulator.dynamics.graph_spec.node_inputs == baseline.node_inputs + 1
    state = simulator.create_stepper(make_gas()).state
    speed = (state.velocity[-1] / simulator.dynamics.feature_config.velocity.std).norm(dim=1)
    np.testing.assert_allclose(
        simulator.dynamics.build_graph(state).graph.nodes[:, -1], speed, 1e-6
    )
    monkeypatch.undo()
    with pytest.raises(simgnn.InputError, match="Unknown feature 'speed'"):
        simgnn.Simulator.load(tmp_path / "run")


def test_a_new_constraint_is_applied(install_example, monkeypatch):
    package, data = "simgnn.simulator.constraints", make_gas()
    constraint = pkgutil.resolve_name(f"{package}.{install_example(package)}")
    monkeypatch.setattr(constraints, "CONSTRAINTS", [*constraints.CONSTRAINTS, constraint])
    simulator = make_untrained_simulator([data], model__conserve_momentum=False)
    ExactForceNetwork(simulator, lambda graph: graph.nodes[:, :2].double() * 0 + 0.4)
    assert (simulator.create_stepper(data).step().velocity[-1] == simulator.metadata.radius).all()


def test_a_new_reader_reads_a_directory_of_frames(install_example, tmp_path, monkeypatch):
    reader = install_example("simgnn.formats")
    monkeypatch.setattr(reader_registry, "READERS", (reader, *reader_registry.READERS))
    position = make_gas(dim=3, side=3, frames=4).position
    (directory := tmp_path / "frames").mkdir()
    for index, points in enumerate(position):
        rows = (f"Ar {x} {y} {z}" for x, y, z in points.tolist())
        (directory / f"frame_{index}.points").write_text("\n".join([str(len(points)), "", *rows]))
    np.testing.assert_array_equal(simgnn.open_dataset(directory)["train"][0].position, position)
