"""Global outputs (`totals`) and edge outputs (`pairs`): storage, training, rollouts and scores."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
from synthetic import CUTOFF, SMALL_MODEL, STIFFNESS, make_gas

import simgnn
from simgnn.api import write_rollouts


def make_gas_with_forces(seed):
    """Add the exact contact forces, each pair listed once, and the spring energy to a gas."""
    data = make_gas(seed, frames=40)
    offset = data.box.compute_offset(data.position[:, None], data.position[:, :, None])
    distance = np.linalg.norm(offset, axis=3)
    overlap = np.triu(np.maximum(0, 1 - distance / CUTOFF), 1)
    force = -STIFFNESS * (overlap / np.maximum(distance, 1e-9))[..., None] * offset
    pairs = simgnn.Pairs(np.argwhere(overlap), force[overlap > 0])
    return replace(data, totals={"energy": np.square(overlap).sum((1, 2))}, pairs={"force": pairs})


def test_pair_force_listed_once_acts_on_both_nodes():
    data = make_gas_with_forces(0)
    frame_pairs, net_force = data.pairs["force"].window(5, 6), np.zeros((data.nodes, 2))
    np.add.at(net_force, frame_pairs.index[:, 1], frame_pairs.values)
    np.testing.assert_allclose(
        net_force,
        np.diff(data.box.compute_displacements(data.position[4:7]), axis=0)[0],
        atol=1e-12,
    )


def test_totals_and_pairs_are_learned_stored_and_scored(tmp_path):
    simgnn.save([make_gas_with_forces(seed) for seed in range(12)], tmp_path / "data.h5")
    data, changes = (
        tmp_path / "data.h5",
        SMALL_MODEL | {"train": {"field_weight": 1, "total_weight": 1}, "noise.displaced": 0},
    )
    simulator = simgnn.train(data, tmp_path / "run", steps=400, settings=changes)
    scores = simgnn.evaluate(simulator, data)
    for output_scores in (scores["totals"]["energy"], scores["pairs"]["force"]):
        assert (
            output_scores["model"]["relative_error"]
            < output_scores["baseline"]["relative_error"] * 0.7
        ), output_scores
    write_rollouts(simulator, data, tmp_path / "out.h5")
    stored, in_memory = (
        simgnn.open_dataset(tmp_path / "out.h5")["train"][0],
        simulator.rollout(make_gas_with_forces(11)),
    )
    np.testing.assert_array_equal(stored.totals["energy"], in_memory.totals["energy"])
    np.testing.assert_array_equal(stored.pairs["force"].values, in_memory.pairs["force"].values)
    node_pairs = np.indices((36, 36)).reshape(2, -1).T
    predicted, reference = (
        np.array([t.pairs["force"].window(k, k + 1).get_values(node_pairs) for k in range(6, 40)])
        for t in (stored, stored.reference)
    )
    error = np.linalg.norm(predicted - reference) / np.linalg.norm(reference)
    assert scores["pairs"]["force"]["model"]["relative_error"] == pytest.approx(error)
    simgnn.export(stored, tmp_path / "out.vtkhdf")
    reloaded = simgnn.open_dataset(tmp_path / "out.vtkhdf")["train"][0]
    np.testing.assert_array_equal(
        reloaded.reference.totals["energy"], stored.reference.totals["energy"]
    )
    unlabeled = simulator.rollout(replace(make_gas_with_forces(11), totals={}, pairs={}))
    np.testing.assert_array_equal(unlabeled.totals["energy"][6:], in_memory.totals["energy"][6:])


def test_totals_and_pairs_written_with_h5py_load_and_can_be_ignored(tmp_path):
    simgnn.save(make_gas(), tmp_path / "data.h5")
    with h5py.File(tmp_path / "data.h5", "r+") as file:
        file["train/00000/totals/run_out"] = 0.7
        file["train/00000/pairs/heat/index"] = [[9, 1, 2], [3, 5, 4]]
        file["train/00000/pairs/heat/values"] = [1.5, 2]
    data = simgnn.open_dataset(tmp_path / "data.h5")["train"][0]
    assert data.totals["run_out"].tolist() == [[0.7]]
    assert data.pairs["heat"].index.tolist() == [[3, 4, 5], [3, 5, 4], [9, 1, 2], [9, 2, 1]]
    assert data.pairs["heat"].values.ravel().tolist() == [2, 2, 1.5, 1.5]
    inferred = simgnn.inspect(data, {"fields.heat": "ignored"})["inferred"]
    assert list(inferred["totals"]) == ["run_out"] and not inferred["pairs"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"totals": {"drag": np.ones(7)}}, "30 frames or 1"),
        ({"pairs": {"f": simgnn.Pairs([[0, 1, 36]], [1.0])}}, "36 nodes"),
        ({"pairs": {"f": simgnn.Pairs([[0, 1, 2]] * 2, [1.0, 2.0])}}, "twice"),
        ({"pairs": {"f": simgnn.Pairs([[1, 2]], [1.0])}}, r"\(rows, 3\)"),
        ({"totals": {"heat": 1.0}}, "more than one"),
    ],
)
def test_invalid_totals_and_pairs_are_rejected(changes, message):
    with pytest.raises(simgnn.InputError, match=message):
        replace(make_gas(extras=True), **changes)
