"""Test that a run recognizes its training data, and never scores it as a test."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic import SMALL_MODEL, make_falling_block, make_heat_trajectory

import simgnn
from simgnn import InputError, Trajectory
from simgnn.data.provenance import Signature, SignatureIndex
from simgnn.data.splits import SplitPlan

BLOCKS = [make_falling_block(seed, frames=12) for seed in range(7)]


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    """A run that learned from BLOCKS[:3], validated on BLOCKS[3] and held out BLOCKS[4]."""
    return simgnn.train(BLOCKS[:5], tmp_path_factory.mktemp("run"), steps=1, settings=SMALL_MODEL)


def select_frames(plan, source, split="test"):
    selection = plan.resolve_split(simgnn.open_dataset(source), split, is_scored=True)
    return selection.split, [(int(i.entry.name), i.first, i.stop) for i in selection.items]


def test_added_file_does_not_turn_training_data_into_test_data(simulator, tmp_path):
    for name, block in zip("bcdefa", BLOCKS, strict=False):
        np.save(tmp_path / name, block.position)
    scores = simgnn.evaluate(simulator.run_directory, tmp_path)
    assert scores["split"] == "test"
    assert [row["origin"][-5:] for row in scores["trajectories"]] == ["a.npy", "f.npy"]


def test_training_data_alone_is_scored_as_train(simulator, caplog):
    assert simgnn.evaluate(simulator, BLOCKS[:2])["split"] == "train"
    assert "Using its train data" in caplog.text
    assert simgnn.evaluate(simulator, {"test": BLOCKS[3]})["split"] == "valid"


def test_training_data_in_a_test_split_is_not_scored(simulator, caplog):
    source = {"train": BLOCKS[6], "test": [BLOCKS[0], BLOCKS[5], BLOCKS[3], BLOCKS[4]]}
    assert select_frames(simulator.split_plan, source) == ("test", [(1, 0, None), (3, 0, None)])
    assert "test/00000, test/00002" in caplog.text


@pytest.mark.parametrize("seed", range(5))
def test_trajectory_is_recognized_in_any_row_order_precision_and_window(seed):
    rng = np.random.default_rng(seed)
    sources = [make_falling_block(seed, frames=60), make_heat_trajectory(seed, frames=60)]
    others = [make_falling_block(seed + 1, frames=60), make_heat_trajectory(seed + 1, frames=60)]
    index = SignatureIndex([Signature.from_trajectory(source) for source in sources])
    for expected_index, (source, other) in enumerate(zip(sources, others, strict=True)):
        order, start = rng.permutation(source.nodes), int(rng.integers(30))
        fields = {name: values[:, order] for name, values in source.fields.items()}
        copy = Trajectory(source.position[:, order].astype(np.float32), fields=fields)
        assert list(index.find_matches(copy)) == [(expected_index, 0)]
        assert list(index.find_matches(copy.window(start, start + 20))) == [(expected_index, start)]
        assert not list(index.find_matches(other))


def test_longer_run_with_more_inserted_particles_is_recognized():
    trajectory = replace(BLOCKS[0], alive=np.arange(36) < 3 * np.arange(1, 13)[:, None])
    prefix = trajectory.window(0, 8).select_nodes(np.arange(36) < 24)
    index = SignatureIndex([Signature.from_trajectory(prefix)])
    assert list(index.find_matches(trajectory)) == [(0, 0)]


def test_runs_that_share_their_first_frames_are_distinct():
    falling, bouncing = (make_falling_block(floor=floor) for floor in (None, 0.0))
    np.testing.assert_array_equal(falling.position[:9], bouncing.position[:9])
    assert not list(SignatureIndex([Signature.from_trajectory(falling)]).find_matches(bouncing))


def test_held_out_frames_are_found_in_a_longer_or_cut_trajectory():
    trajectory = make_falling_block(frames=120)
    plan = SplitPlan.from_dataset(simgnn.open_dataset(trajectory.window(0, 100)))
    assert select_frames(plan, trajectory) == ("test", [(0, 80, 100)])
    assert select_frames(plan, trajectory.window(30), "valid") == ("valid", [(0, 30, 50)])
    assert select_frames(plan, trajectory.window(0, 50))[0] == "train"


def test_copy_of_held_out_trajectory_is_not_trained_on():
    plan = SplitPlan.from_dataset(simgnn.open_dataset(BLOCKS[:4] * 2))
    indices = {split: [span.index for span in spans] for split, spans in plan.spans.items()}
    assert indices == {"train": [0, 1, 4, 5], "valid": [2], "test": [3]}


@pytest.mark.parametrize("count", [2, 3, 4, 7, 30])
@pytest.mark.parametrize("is_field", [False, True])
def test_held_out_cases_lie_inside_training_range(count, is_field):
    sweep = [
        replace(make_falling_block(k), fields={"friction": np.full((1, 36), 20.0 + k)})
        if is_field
        else replace(make_falling_block(k), parameters={"friction": 20.0 + k})
        for k in range(count)
    ]
    spans = SplitPlan.from_dataset(simgnn.open_dataset(sweep)).spans
    assert {0, count - 1} <= {span.index for span in spans["train"]}
    assert len(spans["valid"]) == len(spans["test"]) == max(1, round(count / 10))


@pytest.mark.parametrize(
    "setting", ["data.prescribed_types=[1]", "graph.radius=0.07", "data.dt=2", "parameters.a=2"]
)
def test_run_does_not_resume_on_data_imported_with_other_settings(run_command, setting):
    trajectory = replace(BLOCKS[0], node_type=np.arange(36) < 6, parameters={"a": 1.0})
    simgnn.save(trajectory, "source.h5")
    run_command("import source.h5 -o data.h5")
    run_command("train data.h5 -o run --steps 1")
    run_command(f"import source.h5 -o data.h5 --set {setting}")
    assert "other data" in run_command("train data.h5 -o run --steps 2", status=2).stderr


def test_run_without_signatures_does_not_call_unknown_data_a_test(simulator):
    plan = simulator.split_plan.model_copy(update={"signatures": []})
    assert select_frames(plan, BLOCKS[:5]) == ("test", [(4, 0, None)])
    assert select_frames(plan, BLOCKS[:6])[0] == "all"


def test_api_converts_or_refuses_arguments(simulator, tmp_path):
    position = BLOCKS[5].position
    np.save(tmp_path / "a.npy", position)
    expected = simulator.rollout(BLOCKS[5], steps=2).position
    with pytest.raises(InputError, match=r"simgnn\.Trajectory"):
        simulator.rollout(tmp_path / "a.npy")
    np.testing.assert_array_equal(simulator.rollout(BLOCKS[5], steps=2e0).position, expected)
    np.testing.assert_array_equal(
        simgnn.open_dataset(position.tolist())["train"][0].position, position
    )
    flagged = replace(BLOCKS[0], fields={"wet": position[..., 1] > 0.2})
    run = simgnn.train(flagged, tmp_path / "run", steps=1e0, config={"model": {"blocks": 1}})
    assert run.config.model.blocks == 1
    assert run.rollout(flagged, steps=1).fields["wet"].shape == (6, 36, 1)
