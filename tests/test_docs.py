"""Run each simgnn command and Python block of README.md and docs/ at a small size."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from itertools import pairwise
from pathlib import Path

import mesh_writers
import numpy as np
import pytest
import pyvista
import test_adoption
from synthetic import make_falling_block, make_grid_mesh
from typer.testing import CliRunner

import simgnn
from simgnn import api, scenes
from simgnn.cli.commands import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Shell lines that are not executed: setup commands, comments and standalone scripts.
SKIPPED_LINE = re.compile(
    r"(make|pip|python[\d.]*|sudo|peer/bin/pip|\.venv/bin/python|srun) |#|first=| "
)


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """The input files that the pages assume to exist."""
    directory, fall = tmp_path_factory.mktemp("docs"), make_falling_block(frames=40, dim=3).position
    shutil.copytree(ROOT / "examples/cases", directory / "examples/cases")
    for name in ("out", "run1", "run2", "sweep", "dataset"):
        (directory / name).mkdir()
    for frame, points in enumerate(fall[:9]):
        for name in ("out", "run1", "run2"):
            pyvista.PolyData(points).save(directory / name / f"PartFluid_{frame:04d}.vtk")
    for name in ("run1", "run2", "run3", "sweep/a", "sweep/b"):
        np.save(directory / f"{name}.npy", fall)
    points, cells = mesh_writers.make_grid(3, 2, 2)
    blocks = {"hood": ("HEX8", cells[:1]), "bumper": ("HEX8", cells[1:])}
    heat = np.arange(4.0)[:, None] + points[:, 0]
    mesh_writers.write_exodus(directory / "out.e", points, blocks, np.arange(4.0), {"heat": heat})
    (directory / "cases.csv").write_text("case,speed\na,1\nb,2\n")
    weights = test_adoption.make_random_weights()
    frames = list(make_falling_block(frames=6, speed=0.002).position)
    for _ in range(8):
        frames.append(test_adoption.predict_next_position(weights, np.array(frames[-6:]), False))
    test_adoption.write_cbgeo_files(directory / "dataset", weights, np.array(frames))
    next(directory.glob("dataset/*.pt")).rename(directory / "model-500000.pt")
    for name in ("data.h5", "unseen.h5"):
        simgnn.save(fall, directory / name)
    for scene in ("water", "sand"):
        simgnn.generate(scene, directory / f"{scene}.h5", 1, settings={"frames": 12})
    shutil.copytree(ROOT / "simgnn/pretrained/sand", directory / "runs/sand")
    for name in ("rollouts/water.h5", "rollouts/dam.h5"):
        api.write_rollouts(simgnn.Simulator.load("water"), directory / "water.h5", directory / name)
    return directory


@pytest.fixture
def reduced_workload(page, input_directory, tmp_path, monkeypatch, short_movies):
    """Run in a copy of `input_directory`, with small scenes and short training and fitting."""
    monkeypatch.chdir(shutil.copytree(input_directory, tmp_path / "work"))
    train, generate, fit = api.train, scenes.generate, api.fit
    step_count, scene_settings, train_settings = 2, {"frames": 10}, {"train.calibration": 2}
    if page.stem == "meshes":
        scene_settings |= {"spacing": 0.05, "length": 0.8}
    if page.stem == "README":
        # Its model must survive a 200-step rollout and beat the baseline. That needs data that
        # includes the impact on the floor. Coarse particles and small batches keep it fast.
        step_count, scene_settings = 60, {"frames": 50, "spacing": 0.05}
        train_settings |= {"train.batch_edges": 1500}

    def train_briefly(data, run, **options):
        settings = dict(options.get("settings") or {}) | train_settings
        return train(
            data, run, **options | {"minutes": None, "steps": step_count, "settings": settings}
        )

    def generate_small(scene, trajectories=None, seed=0, settings=None, workers=1):
        return generate(scene, 1, seed, dict(settings or {}) | scene_settings, workers)

    def fit_briefly(*arguments, **options):
        return fit(*arguments, **options | {"minutes": 0.01})

    monkeypatch.setattr(api, "train", train_briefly)
    monkeypatch.setattr(scenes, "generate", generate_small)
    monkeypatch.setattr(api, "fit", fit_briefly)


def make_example_variables():
    """Return the variables that the Python blocks assume to be defined."""
    points, triangles = make_grid_mesh((6, 6), True)
    data, values = make_falling_block(), np.ones((30, 36, 2))
    return {
        "simgnn": simgnn, "position": data.position, "types": data.node_type, "heat": values,
        "temperature": values, "velocity": values, "another": data, "trajectory": data,
        "points": points, "triangles": triangles, "flat_coordinates": points,
        "data": simgnn.open_dataset("sand.h5"),
    }  # fmt: skip


def check_readme_results(scope):
    simulator, scores = scope["simulator"], scope["scores"]
    assert simulator.run_directory == Path("runs/learned")
    assert 0 < scores["model"]["mse20"] < 0.5 * scores["baseline"]["mse20"]
    assert scores["model"]["diverged"] == 0
    assert Path("rollouts/water.mp4").stat().st_size > 0


def check_evaluation_results(scope):
    predicted = scope["predicted"]
    assert (predicted.frames, predicted.first_predicted) == (401, 1)
    assert predicted.parameters["friction_angle"] == 25
    assert predicted.position[-1, :, 1].mean() < predicted.position[0, :, 1].mean()


def check_inverse_results(scope):
    gradient = scope["angle"].grad
    assert gradient.isfinite() and gradient != 0


# By page: checks of the variables that its Python blocks leave in scope.
RESULT_CHECKS = {
    "README": check_readme_results,
    "evaluation": check_evaluation_results,
    "inverse": check_inverse_results,
}


def check_toml_case(text):
    """Roll out a documented case, and compare the motion of its block with the values in `text`."""
    Path("case.toml").write_text(text)
    case = tomllib.loads(text)
    (block,) = case["block"]
    initial = simgnn.open_dataset("case.toml")["test"][0]
    position = simgnn.Simulator.load("water").rollout(initial, 3).position
    assert len(position) == 4
    is_in_block = ((position[0] >= block["low"]) & (position[0] <= block["high"])).all(1)
    volume = np.prod(np.subtract(block["high"], block["low"]))
    assert is_in_block.sum() == round(volume / case["spacing"] ** 2)
    # Only along x, since gravity and the floor change the velocity along y.
    velocity = (position[3] - position[0])[is_in_block, 0].mean() / (3 * case["dt"])
    assert velocity == pytest.approx(block["velocity"][0], rel=0.2)


def run_shell_line(line):
    if SKIPPED_LINE.match(line) or not line:
        assert all((ROOT / name).exists() for name in re.findall(r"\S+\.py", line))
        return
    program, *arguments = shlex.split(line.removeprefix("OMP_NUM_THREADS=1 "), comments=True)
    if program == "torchrun":
        reduced = " ".join(arguments).replace("--minutes 15", "--steps 2").replace(" 4 ", " 2 ")
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        subprocess.run([*launcher, *reduced.split()], check=True)
    else:
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert program == "simgnn" and result.exit_code == 0, (line, result.output)
    for option, value in pairwise(arguments):
        if option in ("-o", "--report"):
            output = Path(value, "weights.safetensors") if Path(value).is_dir() else Path(value)
            assert output.stat().st_size > 0, line


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: page.stem
)
def test_documented_examples_run(page, reduced_workload):
    scope = make_example_variables()
    for language, code in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(code, scope)
        elif language == "toml" and "[[block]]" in code:
            check_toml_case(code)
        elif language in ("", "sh"):
            for line in code.splitlines():
                run_shell_line(line)
    if check_results := RESULT_CHECKS.get(page.stem):
        check_results(scope)
