import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import imageio.v3
import numpy as np
import pytest
import safetensors.torch
from synthetic import SMALL_MODEL, make_falling_block

import simgnn
from simgnn import api

ROOT = Path(__file__).parents[1]
SMALL_MODEL_OPTIONS = " ".join(f"--set {key}={value}" for key, value in SMALL_MODEL.items())


@pytest.fixture
def run_cli(run_command, gas_file, gas_run):
    """Return a function that runs a command in a directory containing gas.h5 and its run."""
    shutil.copy(gas_file, "gas.h5")
    shutil.copytree(gas_run, "run")
    return run_command


def test_generate_train_rollout_render_pipeline(run_cli):
    run_cli("generate sand -o sand.h5 --trajectories 2 --seed 1 --set frames=30")
    summary = json.loads(run_cli("inspect sand.h5 --json").stdout)
    assert [split["trajectories"] for split in summary["splits"].values()] == [2, 1, 1]
    run_cli(f"train sand.h5 -o runs/sand --steps 3 {SMALL_MODEL_OPTIONS}")
    assert "gated blocks" in run_cli("inspect runs/sand").stdout
    run_cli(
        "rollout runs/sand sand.h5 -o out.h5 --start 8 --steps 4 --set parameters.friction_angle=33"
    )
    with h5py.File("out.h5") as output, h5py.File("sand.h5") as source:
        group = output["test/00000"]
        assert (group.attrs["first_predicted"], len(group["position"])) == (8, 12)
        assert group["parameters/friction_angle"][()] == 33
        np.testing.assert_array_equal(group["position"][:8], source["test/00000/position"][:8])
    assert "rollout" in run_cli("inspect out.h5").stdout
    run_cli("render out.h5 -o out.png --color error")
    assert Path("out.png").stat().st_size > 5000


def test_evaluate_output_matches_api_and_includes_baselines(run_cli):
    printed_scores = json.loads(run_cli("evaluate run gas.h5 --json").stdout)
    assert printed_scores == simgnn.evaluate(simgnn.Simulator.load("run"), "gas.h5")
    table = run_cli("evaluate run gas.h5").stdout
    assert all(label in table for label in ("constant velocity", "last frame held", "Sinkhorn"))


def test_single_trajectory_rollout_starts_at_held_out_frames(run_cli):
    np.save("block.npy", make_falling_block(frames=50).position)
    run_cli("import block.npy -o block.h5 --set data.dt=0.5 --set graph.radius=0.0625")
    assert "0.0625" in run_cli("inspect block.h5").stdout
    assert (
        "frames 40 to 49"
        in run_cli(f"train block.h5 -o single --steps 1 {SMALL_MODEL_OPTIONS}").stderr
    )
    run_cli("rollout single block.h5 -o out.h5")
    predicted = simgnn.open_dataset("out.h5")["train"][0]
    assert (predicted.first_predicted, predicted.frames, predicted.dt) == (40, 50, 0.5)


def test_diverged_rollout_exits_3_and_saves_frames(run_cli):
    weights = safetensors.torch.load(Path("run/weights.safetensors").read_bytes())
    safetensors.torch.save_file(
        {k: v * np.nan for k, v in weights.items()}, "run/weights.safetensors"
    )
    assert "diverged" in run_cli("rollout run gas.h5 -o out.h5", status=3).stderr
    assert simgnn.open_dataset("out.h5")["test"][0].frames == 6


def make_corruptor(name, transform):
    def corrupt_file(file):
        for group in file["train"].values():
            corrupted = transform(group[name][()])
            del group[name]
            group[name] = corrupted

    return corrupt_file


def insert_nan(values):
    values[7, 3] = np.nan
    return values


def truncate_frames(file):
    make_corruptor("position", lambda values: values[:2])(file)
    make_corruptor("fields/heat", lambda values: values[:2])(file)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            make_corruptor("position", insert_nan),
            "position contains NaN or infinity, first at frame 7, node 3",
        ),
        (make_corruptor("fields/heat", insert_nan), "field 'heat' contains NaN"),
        (make_corruptor("position", lambda v: v[..., 0]), "position has shape (30, 36)"),
        (make_corruptor("fields/heat", lambda v: v[:, :5]), "field 'heat' has shape (30, 5, 1)"),
        (make_corruptor("node_type", lambda v: v[:5]), "node_type has shape (5,)"),
        (make_corruptor("position", lambda v: v.astype("S8")), "must be numeric"),
        (make_corruptor("position", lambda v: v * 0 + v[0]), "no motion"),
        (truncate_frames, "Too few frames"),
        (lambda file: file["train/00001"].pop("position"), "'position' is missing"),
        (lambda file: file["train/00001"].pop("fields"), "differ in fields"),
        (lambda file: file.attrs.update(version=2), "newer simgnn"),
        (lambda file: file.attrs.update(dt=-1), "dt"),
        (lambda file: file.attrs.pop("bounds"), "needs finite bounds"),
        (lambda file: file.move("valid", "validation"), "Unknown split 'validation'"),
    ],
)
def test_invalid_data_exits_2_and_reports_cause(run_cli, corrupt, message):
    with h5py.File("gas.h5", "r+") as file:
        corrupt(file)
    assert message in run_cli("train gas.h5 -o new --steps 1", status=2).stderr
    assert not Path("new").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train missing.h5 -o new", "missing.h5 does not exist"),
        ("train page.h5 -o new", "page.h5 is not in a supported format"),
        ("train truncated.h5 -o new", "truncated.h5 cannot be read"),
        ("train gas.h5 -o new --set graph.raduis=1", "Did you mean 'graph.radius'"),
        ("train gas.h5 -o new --set graph.radius=-1", "graph.radius = -1"),
        ("train gas.h5 -o new --set graph.radius", "KEY=VALUE"),
        ("train gas.h5 -o new --set graph=1", "Unknown setting 'graph'"),
        ("train gas.h5 -o new --set fields.haet=input", "Choose from: heat"),
        ("train gas.h5 -o new --config gnss", "Did you mean 'gns'"),
        ("train gas.h5 -o new --config page.h5", "not valid UTF-8 TOML"),
        ("train gas.h5 -o new --minutes 1 --steps 1", "not both"),
        ("train gas.h5 -o new --minutes 0", "above 0"),
        ("train gas.h5 -o . --steps 1", "not a run"),
        ("train gas.h5 -o run --steps 1", "other settings"),
        ("import missing.h5 -o page.h5", "does not exist"),
        ("import gas.h5 truncated.h5 -o page.h5", "truncated.h5"),
        ("import gas.h5 -o gas.h5", "overwrite"),
        ("import gas.h5 -o page.h5 --set data.bounds=[[0,1]]", "bounds has shape"),
        ("generate watter -o page.h5", "Did you mean 'water'"),
        ("generate water -o page.h5 --set frmes=3", "frmes"),
        ("rollout run gas.h5 -o gas.h5", "overwrite"),
        ("rollout run gas.h5 -o run/weights.safetensors", "overwrite"),
        ("rollout run gas.h5 -o page.h5 --trajectory 5", "no trajectory 5"),
        ("rollout run gas.h5 -o page.h5 --start 99", "start is 99"),
        ("rollout run gas.h5 -o page.h5 --steps 0", "steps is 0"),
        ("rollout run gas.h5 -o page.h5 --set parameters.lable=1", "Did you mean 'label'"),
        ("rollout run gas.h5 -o page.h5/inside.h5", "page.h5"),
        ("evaluate missing gas.h5", "missing is not a run"),
        ("evaluate run gas.h5 --split tset", "Did you mean 'test'"),
        ("render gas.h5 -o out.png --color haet", "heat"),
    ],
)
def test_invalid_arguments_exit_2_and_modify_no_files(run_cli, command, message):
    Path("page.h5").write_text("<html>404</html>")
    Path("truncated.h5").write_bytes(Path("gas.h5").read_bytes()[:5000])

    def snapshot_files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    original_files = snapshot_files()
    assert message in run_cli(command, status=2).stderr
    assert snapshot_files() == original_files


def test_help_imports_no_heavy_modules():
    command = [sys.executable, "-X", "importtime", "-m", "simgnn", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "rollout" in result.stdout
    assert not loaded & {"torch", "numpy", "numba", "pyvista", "pydantic"}


def test_demo_writes_animation(run_cli, short_movies, monkeypatch):
    generate = api.generate
    monkeypatch.setattr(api, "generate", lambda *args, **kwargs: generate(*args[:2], 2, **kwargs))
    run_cli("demo -o demo.gif --minutes 0.05")
    frames = imageio.v3.imread("demo.gif")
    assert len(frames) >= 5 and frames[0].std() > 5 and (frames[0] != frames[-1]).any()


@pytest.mark.parametrize(
    "example", sorted({p.name for p in ROOT.glob("examples/*.py")} - {"openfoam_sweep.py"})
)
def test_example_runs_and_writes_output(tmp_path, monkeypatch, short_movies, example):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [example, "0.03"])
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    assert list(tmp_path.glob("rollouts/*"))
