import os
import shlex
from pathlib import Path

import pytest
from synthetic import SMALL_MODEL, make_gas
from typer.testing import CliRunner

import simgnn
from simgnn import viz
from simgnn.cli.commands import app


@pytest.fixture(scope="session")
def samples():
    if not os.environ.get("SIMGNN_SAMPLES"):
        pytest.skip("SIMGNN_SAMPLES is not set")
    return Path(os.environ["SIMGNN_SAMPLES"])


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """Return a function that runs a command line in `tmp_path` and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def invoke_command(command, status=0):
        result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke_command


@pytest.fixture(scope="session")
def gas_file(tmp_path_factory):
    """A periodic dataset with a field, a parameter, fixed nodes and varying sizes and lengths."""
    path = tmp_path_factory.mktemp("gas") / "gas.h5"
    trajectories = [
        make_gas(seed, side=6 + seed % 2, frames=30 + seed, extras=True) for seed in range(5)
    ]
    simgnn.save(
        {"train": trajectories[:3], "valid": trajectories[3], "test": trajectories[4]}, path
    )
    return path


@pytest.fixture(scope="session")
def gas_run(gas_file):
    run = gas_file.with_name("run")
    simgnn.train(gas_file, run, steps=20, settings=SMALL_MODEL)
    return run


@pytest.fixture
def short_movies(monkeypatch):
    """Render about six frames of each movie, since software rendering of all is slow."""
    render = viz.render

    def render_few_frames(trajectory, path, settings, *arguments):
        stride = max(settings.stride, trajectory.frames // 5)
        return render(trajectory, path, settings.with_changes({"stride": stride}), *arguments)

    monkeypatch.setattr(viz, "render", render_few_frames)
