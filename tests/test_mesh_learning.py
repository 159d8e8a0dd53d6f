"""Metadata inference, training, rollouts and scores on meshes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from synthetic import (
    SMALL_MODEL,
    make_gas,
    make_heat_trajectory,
    make_untrained_simulator,
    permute_nodes,
)

import simgnn
from simgnn import InputError
from simgnn.evaluation.metrics import measure_oscillation
from simgnn.geometry.box import Box
from simgnn.geometry.strain import compute_strains
from simgnn.kernels.domain import Domain
from simgnn.kernels.elasticity import compute_elastic_terms
from simgnn.kernels.mesh_batch import MeshBatch
from simgnn.scenes import SCENES
from simgnn.simulator.scenario import Scenario, ScenarioBatch

TINY_MODEL = {"model.blocks": 2, "model.width": 16}


def simulate_scene(name, seed=0, **changes):
    definition = SCENES[name]
    return definition.simulate(
        definition.settings.with_changes(changes), np.random.default_rng(seed)
    )


@pytest.fixture(scope="module")
def meshes():
    return {
        "triangles": make_heat_trajectory(),
        "hexahedra": make_heat_trajectory(counts=(4, 4, 3), simplices=False),
        "flag": simulate_scene("flag", spacing=0.25, frames=14),
        "plate": simulate_scene("plate", spacing=0.05, frames=14),
    }


@pytest.mark.parametrize("preset", ["default", "meshgraphnets"])
@pytest.mark.parametrize("name", ["triangles", "hexahedra", "flag", "plate"])
def test_mesh_rollout_is_permutation_equivariant(meshes, name, preset):
    data = meshes[name]
    data = replace(data, position=data.position.astype(np.float64))
    simulator = make_untrained_simulator(
        [data], preset, torch.float64, model__blocks=2, model__width=16
    )
    shuffled, order = permute_nodes(data)
    original, permuted = (
        simulator.rollout(trajectory, start=6, steps=4) for trajectory in (data, shuffled)
    )
    np.testing.assert_allclose(original.position[:, order], permuted.position, atol=1e-9)
    for field, values in original.fields.items():
        np.testing.assert_allclose(values[:, order], permuted.fields[field], rtol=1e-5, atol=1e-9)
    predicted_values = original.position if name == "flag" else next(iter(original.fields.values()))
    assert np.abs(predicted_values[-1] - predicted_values[5]).max() > 1e-4


@pytest.mark.parametrize("name", ["triangles", "flag", "plate"])
def test_fused_mesh_rollout_matches_reference(meshes, name):
    actual, expected = (
        make_untrained_simulator([meshes[name]], dtype=torch.float64, model__fused=fused).rollout(
            meshes[name]
        )
        for fused in (True, False)
    )
    np.testing.assert_allclose(actual.position, expected.position, atol=1e-7)
    for field, values in actual.fields.items():
        np.testing.assert_allclose(values, expected.fields[field], rtol=1e-5, atol=1e-9)


def test_mesh_training_is_invariant_to_units_and_origin(tmp_path):
    def convert_units(data):
        fields = {name: 1.8 * values + 32 for name, values in data.fields.items()}
        return replace(data, position=1000 * data.position + 5e4, fields=fields)

    data, results = [make_heat_trajectory(seed) for seed in range(4)], []
    settings = SMALL_MODEL | {"train.optimizer": "adam"}
    for name, source in (("original", data), ("converted", [convert_units(t) for t in data])):
        simulator = simgnn.train(source, tmp_path / name, steps=4, settings=settings)
        results.append(simulator.rollout(source[3]).fields["heat"])
    np.testing.assert_allclose(1.8 * results[0] + 32, results[1], atol=1e-4)


def test_heat_model_generalizes_to_unseen_mesh_with_per_field_scores(tmp_path):
    data = {
        "train": [make_heat_trajectory(seed, frames=60) for seed in range(8)],
        "test": make_heat_trajectory(99, frames=60),
    }
    simulator = simgnn.train(data, tmp_path / "run", steps=250, settings=SMALL_MODEL)
    roles = {name: field.role for name, field in simulator.metadata.fields.items()}
    assert roles == {"heat": "state", "pressure": "output"}
    scores = simgnn.evaluate(simgnn.Simulator.load(tmp_path / "run"), data)["fields"]
    assert scores["heat"]["model"]["rmse50"] < scores["heat"]["baseline"]["rmse50"] / 2
    assert 0 < scores["pressure"]["model"]["rmse1"] < scores["pressure"]["best_constant"]["rmse1"]
    # One initial frame suffices, static positions are stored once, and the boundary prescribes
    # `heat` but not `pressure`.
    predicted = simulator.rollout(data["test"].window(0, 1), steps=9)
    is_boundary = predicted.node_type == 1
    assert (len(predicted.position), predicted.frames) == (1, 10)
    assert not predicted.fields["heat"][:, is_boundary].any()
    assert np.ptp(predicted.fields["pressure"][:, is_boundary], axis=0).all()


@pytest.mark.parametrize("preset", ["default", "meshgraphnets"])
def test_plate_rollout_follows_prescribed_nodes_and_predicts_stress(meshes, tmp_path, preset):
    data = meshes["plate"]
    settings = TINY_MODEL | {"train.calibration": 4}
    simulator = simgnn.train([data] * 3, tmp_path, steps=3, config=preset, settings=settings)
    assert simulator.metadata.mesh.contact
    simgnn.save(simulator.rollout(data, steps=20), tmp_path / "out.h5")
    predicted, is_prescribed = (
        simgnn.open_dataset(tmp_path / "out.h5")["train"][0],
        data.node_type > 0,
    )
    np.testing.assert_array_equal(
        predicted.position[:14, is_prescribed], data.position[:, is_prescribed]
    )
    np.testing.assert_array_equal(predicted.cells, data.cells)
    assert np.ptp(predicted.fields["stress"][6:, ~is_prescribed], axis=0).all()
    assert simgnn.evaluate(simulator, [data])["model"]["stretch"] > 0


def test_meshgraphnets_preset_matches_published_inputs_and_sizes(meshes):
    flow = replace(
        meshes["triangles"], fields={"velocity": np.random.default_rng(0).random((5, 42, 2))}
    )
    cloth = replace(meshes["flag"], parameters={})
    for data, node_input_count, edge_input_count in ((flow, 2, 3), (cloth, 3, 7)):
        dynamics = make_untrained_simulator([data], "meshgraphnets").dynamics
        assert dynamics.graph_spec.node_inputs == node_input_count
        assert dynamics.graph_spec.edge_inputs["mesh"] == edge_input_count
        assert len(dynamics.network.blocks) == 15
    block = make_untrained_simulator(
        [meshes["plate"]], "meshgraphnets", model__blocks=1
    ).dynamics.network.blocks[0]
    assert block.node.layers[0].shape == (3 * 128 + 1, 128)  # one aggregate per edge set


def test_unused_nodes_and_degenerate_cells_are_reported_and_tolerated(tmp_path):
    data = make_heat_trajectory()
    degenerate = replace(
        data,
        position=np.concatenate([data.position, [[[5, 5], data.position[0, 8]]]], 1),
        node_type=np.append(data.node_type, [0, 0]),
        fields={"heat": data.fields["heat"][:, [*range(42), 8, 8]]},
        cells=np.concatenate([data.cells, [[3, 3, 4], [8, 43, 9], [0, 1, 2]]]),
    )
    findings = simgnn.inspect(degenerate)["findings"]
    assert findings["unused nodes"].startswith("1 ")
    assert findings["collapsed cells"].startswith("1 ")
    simulator = simgnn.train(degenerate, tmp_path, steps=3, settings=TINY_MODEL)
    assert np.abs(simulator.rollout(degenerate).fields["heat"]).max() < 10


def test_simulator_rejects_mismatched_data_kind_and_constant_data(meshes):
    with pytest.raises(InputError, match=r"data is particles.*training data is a mesh"):
        make_untrained_simulator([meshes["triangles"]]).rollout(make_gas())
    with pytest.raises(InputError, match=r"data is a mesh.*training data is particles"):
        make_untrained_simulator([make_gas()]).rollout(meshes["triangles"])
    with pytest.raises(InputError, match="nothing to learn"):
        make_untrained_simulator([replace(meshes["triangles"], fields={"heat": np.ones((5, 42))})])


def test_cloth_dynamics_pass_gradcheck():
    data = simulate_scene("flag", spacing=0.3, length=0.6, frames=10)
    simulator = make_untrained_simulator([data], dtype=torch.float64)
    batch = ScenarioBatch([Scenario(simulator.metadata, data)])

    def simulate_three_steps(position):
        state = replace(batch.load_state([5], 5), position=position)
        for frame in (6, 7, 8):
            state = simulator.dynamics.step(state, batch.load_forcing([frame]))
        return state.position

    initial_position = batch.load_frame([5]).position.requires_grad_()
    assert torch.autograd.gradcheck(
        simulate_three_steps, initial_position, atol=1e-6, rtol=1e-4, fast_mode=True
    )


def test_resumed_mesh_training_matches_uninterrupted_training(tmp_path):
    data = [make_heat_trajectory(seed) for seed in range(4)]
    simgnn.train(data, tmp_path / "resumed", steps=10, settings=SMALL_MODEL)
    for run in ("resumed", "uninterrupted"):
        simgnn.train(data, tmp_path / run, steps=20, settings=SMALL_MODEL)
    resumed_file, uninterrupted_file = (
        (tmp_path / run / "weights.safetensors") for run in ("resumed", "uninterrupted")
    )
    assert resumed_file.read_bytes() == uninterrupted_file.read_bytes()


def test_meshgraphnets_npz_round_trips(tmp_path, meshes):
    flag = meshes["flag"]
    np.savez(
        tmp_path / "Test.npz",
        world_pos=flag.position,
        mesh_pos=flag.rest[None],
        cells=flag.cells[None],
        node_type=np.tile(flag.node_type[:, None], (flag.frames, 1, 1)),
    )
    (tmp_path / "meta.json").write_text('{"dt": 0.02, "collision_radius": null}')
    loaded = simgnn.open_dataset(tmp_path)["test"][0]
    assert (loaded.dt, loaded.fields, loaded.declared.prescribed_types) == (0.02, {}, (1, 3))
    for name in ("position", "rest_position", "cells", "node_type"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(flag, name))


def test_training_accepts_remeshed_npz(tmp_path):
    frames = [make_heat_trajectory(0, (5 + t % 3, 6)).window(t, t + 1) for t in range(12)]
    arrays = {
        "mesh_pos": [frame.position[0] for frame in frames],
        "cells": [frame.cells for frame in frames],
        "heat": [frame.fields["heat"][0] for frame in frames],
    }
    lengths = {
        f"length_{name}": [len(array) for array in frame_arrays]
        for name, frame_arrays in arrays.items()
    }
    np.savez(tmp_path / "a.npz", **lengths, **{k: np.concatenate(v) for k, v in arrays.items()})
    loaded = simgnn.open_dataset(tmp_path / "a.npz")["train"][0]
    np.testing.assert_allclose(
        loaded.fields["heat"], make_heat_trajectory(frames=12).fields["heat"], atol=0.25
    )
    simulator = simgnn.train(tmp_path / "a.npz", tmp_path / "run", steps=2, settings=TINY_MODEL)
    assert simulator.rollout(loaded).frames == 12


@pytest.mark.parametrize("fault", ["truncated", "pickled", "no cells"])
def test_error_names_invalid_npz_file(tmp_path, fault):
    file, data = tmp_path / "train.npz", make_heat_trajectory()
    cells = {"pickled": {"cells": np.array([{}])}, "no cells": {}}.get(fault, {"cells": data.cells})
    np.savez(file, mesh_pos=data.position, **cells)
    if fault == "truncated":
        file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(InputError, match=r"train\.npz"):
        simgnn.open_dataset(file)["train"][0]


def test_flame_sample_loads_with_predicted_outlet(samples):
    flame = simgnn.open_dataset(samples / "flame_mesh")["train"][0]
    assert (flame.frames, flame.nodes, len(flame.cells)) == (200, 6385, 12418)
    heat = flame.fields["temperature"]
    assert np.sqrt(np.square(heat[160:] - heat[159]).mean()) == pytest.approx(0.282, abs=1e-3)
    field = simgnn.inspect(flame)["inferred"]["fields"]["temperature"]
    assert (field["role"], field["prescribed_types"]) == ("state", [])


def test_strain_limit_bounds_cloth_rollout(meshes):
    flag, max_strain = meshes["flag"], {}
    for confine in (True, False):
        simulator = make_untrained_simulator([flag], model__confine=confine)
        final_position = simulator.rollout(flag, steps=30).position[-1].astype(np.float64)
        max_strain[confine] = compute_strains(flag.build_mesh(), final_position, flag.box).max()
    assert max_strain[True] < 2 * simulator.metadata.mesh.strain[1] < max_strain[False] / 2
    assert make_untrained_simulator([meshes["plate"]]).metadata.mesh.strain is None


@pytest.mark.parametrize("name", ["triangles", "hexahedra", "flag", "plate"])
def test_elastic_terms_vanish_in_interior_under_uniform_stretch_and_rotation(meshes, name):
    mesh = meshes[name].build_mesh()
    domain = Domain.from_boxes([Box.open(3)], [len(mesh.rest)])
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0][: mesh.rest.shape[1]]
    position = torch.from_numpy(1.1 * mesh.rest @ rotation)
    fused, reference = (
        compute_elastic_terms(position, MeshBatch([mesh]).elements, domain, use_fused)
        for use_fused in (True, False)
    )
    torch.testing.assert_close(fused, reference)
    is_interior = ~mesh.boundary[0] & (meshes[name].node_type == 0)
    np.testing.assert_allclose(fused[is_interior, 6], mesh.rest.shape[1] * 0.105)
    if name != "hexahedra":  # gradients and volumes are exact only for simplices
        assert fused[is_interior, :6].abs().max() < 1e-6 * fused[~is_interior, :6].abs().max()


def test_oscillation_scores_of_traveling_wave():
    def make_wave(cycle_count):
        phase = cycle_count * np.arange(200)[:, None] / 200 + np.arange(9) / 9
        return np.sin(2 * np.pi * phase)[..., None]

    scores = measure_oscillation(0.5 * make_wave(7.7) + 3, make_wave(7))
    assert scores == pytest.approx({"frequency_error": 0.1, "swing": 0.5}, abs=0.005)
    assert not measure_oscillation(make_wave(1), make_wave(1))
