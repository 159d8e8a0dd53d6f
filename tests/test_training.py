import copy
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from synthetic import SMALL_MODEL, make_gas, make_untrained_simulator

import simgnn
from simgnn import Declared, InputError
from simgnn.simulator.scenario import Scenario, ScenarioBatch
from simgnn.training import checkpoint
from simgnn.training.loss import BatchLoss, compute_target_acceleration
from simgnn.training.noise import add_noise
from simgnn.training.pushforward import PushforwardBatcher
from simgnn.training.sampler import Sample, Sampler
from simgnn.training.soap import Soap
from simgnn.training.symmetry import BatchSymmetry, SymmetryGroup
from simgnn.training.targets import load_targets
from simgnn.training.trainer import Trainer
from simgnn.training.trajectory_cache import TrajectoryCache


@pytest.fixture
def make_sampler():
    with tempfile.TemporaryFile() as file:
        yield lambda data, **changes: Sampler(
            TrajectoryCache(data, file), make_untrained_simulator(data, **changes).dynamics
        )


def test_training_beats_baseline(tmp_path):
    data = {
        "train": [make_gas(seed) for seed in range(8)],
        "valid": make_gas(8),
        "test": make_gas(9),
    }
    scores = simgnn.evaluate(simgnn.train(data, tmp_path, steps=500, settings=SMALL_MODEL), data)
    assert scores["model"]["mse5"] < scores["baseline"]["mse5"] / 4


def draw_batch(sampler, seed, use_pushforward=False):
    return PushforwardBatcher(sampler).draw_batch(np.random.default_rng(seed), use_pushforward)


def load_clean_state(sampler, batch):
    return sampler.load_batch(batch.samples, np.random.default_rng(0)).state


def test_batches_mix_graph_sizes_within_edge_budget(make_sampler):
    sampler = make_sampler([make_gas(0, side=5, frames=12), make_gas(1, side=7, frames=25)])
    graph_inputs = [draw_batch(sampler, seed)[1] for seed in range(20)]
    assert any(len(set(graph_input.domain.node_counts)) == 2 for graph_input in graph_inputs)
    assert all(800 < graph_input.graph.edge_count <= 1500 for graph_input in graph_inputs)
    assert len({graph_input.domain.graph_count for graph_input in graph_inputs}) > 1


@pytest.mark.parametrize("history", [1, 2, 5])
@pytest.mark.parametrize("unroll", [0, 3])
def test_last_velocity_noise_has_configured_std(make_sampler, history, unroll):
    sampler = make_sampler(
        [make_gas(extras=True)], model__history=history, noise__std=1e-3, train__unroll=unroll
    )
    noise = []
    for seed in range(100):
        batch = draw_batch(sampler, seed, use_pushforward=True)[0]
        state, clean = batch.state, load_clean_state(sampler, batch)
        noise.append((state.velocity[-1] - clean.velocity[-1]).view(-1, 36, 2))
        is_fixed = state.node_type == 1
        assert torch.equal(state.position[is_fixed], clean.position[is_fixed])
        assert torch.equal(state.fields["heat"][is_fixed], clean.fields["heat"][is_fixed])
    assert not torch.cat(noise)[:, :4].any()
    assert float(torch.cat(noise)[:, 4:].std()) == pytest.approx(1e-3, rel=0.03)


def test_gns_target_is_shifted_by_last_position_noise(make_sampler):
    sampler = make_sampler([make_gas()], preset="gns")
    batch = draw_batch(sampler, 0)[0]
    position, next_position = (
        batch.scenarios.load_frame([frame + offset for frame in batch.frames]).position
        for offset in (0, 1)
    )
    state = batch.state
    assert not torch.equal(state.position, position)
    acceleration = compute_target_acceleration(state, batch.targets, 0)
    residual = state.domain.compute_offset(
        state.position + state.velocity[-1] + acceleration,
        next_position + (state.position - position),
    )
    assert residual.abs().max() < 1e-14


def test_prescribed_values_do_not_affect_loss(make_sampler):
    data = make_gas(extras=True)
    sampler, rng, frame = make_sampler([data]), np.random.default_rng(0), 9
    dynamics, batch = sampler.dynamics, sampler.load_batch([Sample(0, frame)], rng)
    graph_input = dynamics.build_graph(add_noise(batch.state, dynamics.feature_config, rng))
    prediction = dynamics.predict_frame(graph_input)

    def compute_loss():
        scenarios = ScenarioBatch([Scenario(dynamics.metadata, data)])
        targets = load_targets(scenarios, [frame], batch.state.position)
        noisy_batch = replace(batch, state=graph_input.state, targets=targets)
        return BatchLoss(dynamics.feature_config, noisy_batch, graph_input).compute_loss(prediction)

    before = compute_loss()
    for values in (data.position, data.fields["heat"]):
        values[frame + 1, :4] += 0.3
    assert compute_loss() == before
    data.position[frame + 1, 4] += 0.3
    assert compute_loss() > before


def test_pushforward_supplies_configured_fraction_of_samples(make_sampler):
    sampler = make_sampler(
        [make_gas(frames=200)],
        noise__std=0,
        noise__displaced=0,
        train__unroll_drift=99,
        train__unroll=4,
    )
    batcher, rng, is_predicted = PushforwardBatcher(sampler), np.random.default_rng(0), []
    for _ in range(80):
        batch, graph_input = batcher.draw_batch(rng, use_pushforward=True)
        batcher.push_forward(batch, sampler.dynamics.predict_frame(graph_input))
        assert not batch.state.position.requires_grad
        differs = batch.state.position != load_clean_state(sampler, batch).position
        is_predicted += differs.view(len(batch.samples), -1).any(1).tolist()
    assert np.mean(is_predicted) == pytest.approx(
        sampler.dynamics.config.train.unroll_share, abs=0.08
    )


def test_symmetry_transforms_vector_fields_with_positions():
    data = make_gas()
    data = replace(data, fields={"copy": data.position, "x": data.position[..., 0]})
    metadata = make_untrained_simulator([data], fields__copy="input", fields__x="input").metadata
    scenarios, group = [Scenario(metadata, data)] * 2, SymmetryGroup(2, [0, 1], [0, 1])
    index = ((group.axis_orders == [1, 0]) & (group.signs == [-1, 1])).all(1).argmax()
    state = ScenarioBatch(scenarios).load_state([5, 5], 5)
    result = BatchSymmetry(group, [index, 0], scenarios, torch.device("cpu")).transform_state(state)
    expected = np.concatenate([data.position[5, :, ::-1] * [-1, 1], data.position[5]])
    np.testing.assert_array_equal(result.position, expected)
    np.testing.assert_array_equal(result.fields["copy"], result.position)
    np.testing.assert_array_equal(result.fields["x"], state.fields["x"])
    assert result.domain.bounds.tolist() == [[[-1, 0], [0, 1]], [[0, 1], [0, 1]]]


def test_noise_does_not_mutate_input_state():
    simulator = make_untrained_simulator([make_gas(extras=True)])
    state = ScenarioBatch([Scenario(simulator.metadata, make_gas(extras=True))]).load_state([5], 5)
    before = copy.deepcopy(state)
    add_noise(state, simulator.dynamics.feature_config, np.random.default_rng(0))
    torch.testing.assert_close(
        [state.position, state.velocity, state.fields],
        [before.position, before.velocity, before.fields],
    )


def minimize_least_squares(make_step, step_count):
    """Minimize an ill-conditioned least-squares problem. Return the weights and final loss."""
    generator = torch.Generator().manual_seed(0)
    left, right, solution = torch.randn(3, 12, 12, generator=generator, dtype=torch.float64)
    weights = torch.nn.Parameter(torch.zeros_like(solution))
    apply_step = make_step(weights)
    for _ in range(step_count):
        loss = (left @ (weights - solution) @ right).square().mean()
        loss.backward()
        apply_step()
    return weights.detach(), float(loss.detach())


def wrap_simgnn_optimizer(name):
    def make_step(weights):
        return Soap([weights], learning_rate=0.02, precondition=name == "soap").step

    return make_step


def wrap_torch_optimizer(optimizer_class, **options):
    def make_step(weights):
        optimizer = optimizer_class([weights], lr=0.02, weight_decay=0, **options)
        return lambda: (optimizer.step(), optimizer.zero_grad())

    return make_step


def test_optimizer_matches_reference_libraries():
    from pytorch_optimizer import SOAP

    adam_weights, adam_loss = minimize_least_squares(wrap_simgnn_optimizer("adam"), 300)
    torch.testing.assert_close(
        adam_weights, minimize_least_squares(wrap_torch_optimizer(torch.optim.Adam), 300)[0]
    )
    reference_soap = wrap_torch_optimizer(SOAP, betas=(0.95, 0.99), precondition_frequency=20)
    soap_loss = minimize_least_squares(wrap_simgnn_optimizer("soap"), 300)[1]
    assert soap_loss < adam_loss / 2
    assert soap_loss < 2 * minimize_least_squares(reference_soap, 300)[1]


def assert_same_training(actual_run, expected_run):
    (progress, groups), (expected_progress, expected_groups) = (
        checkpoint.load(run / checkpoint.CHECKPOINT) for run in (actual_run, expected_run)
    )
    assert progress.step == expected_progress.step
    assert set(groups) >= {"weights", "optimiser", "best"}
    torch.testing.assert_close(groups, expected_groups, rtol=0, atol=0)
    weights = [(run / "weights.safetensors").read_bytes() for run in (actual_run, expected_run)]
    assert weights[0] == weights[1]


def interrupt_at_step(monkeypatch, step):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore SIGINT
    original = Trainer._compute_gradients

    def signal_and_compute_gradients(self):
        if self.progress.step == step - 1:
            signal.raise_signal(signal.SIGINT)
        return original(self)

    monkeypatch.setattr(Trainer, "_compute_gradients", signal_and_compute_gradients)


def test_extended_run_matches_uninterrupted_run(tmp_path, gas_file, gas_run):
    for step_count in (10, 20):
        simgnn.train(gas_file, tmp_path, steps=step_count, settings=SMALL_MODEL)
    assert_same_training(tmp_path, gas_run)


@pytest.mark.parametrize("interrupt_step", [3, 10, 19])
def test_interrupted_run_resumes_exactly(tmp_path, gas_file, gas_run, monkeypatch, interrupt_step):
    interrupt_at_step(monkeypatch, interrupt_step)
    with pytest.raises(KeyboardInterrupt):
        simgnn.train(gas_file, tmp_path, steps=20, settings=SMALL_MODEL)
    assert checkpoint.load(tmp_path / checkpoint.CHECKPOINT)[0].step == interrupt_step
    simgnn.train(gas_file, tmp_path, steps=20, settings=SMALL_MODEL)
    assert_same_training(tmp_path, gas_run)


def test_timed_run_resumes_with_remaining_budget(tmp_path, gas_file, monkeypatch):
    steps, original = [], Trainer._compute_gradients
    monkeypatch.setattr(
        Trainer, "_compute_gradients", lambda self: steps.append(1) or original(self)
    )
    monkeypatch.setattr(time, "monotonic", lambda: float(len(steps)))  # one second per step
    interrupt_at_step(monkeypatch, 25)
    with pytest.raises(KeyboardInterrupt):
        simgnn.train(gas_file, tmp_path, minutes=1, settings=SMALL_MODEL)
    for _ in range(2):  # the second call has no remaining budget
        simgnn.train(gas_file, tmp_path, minutes=1, settings=SMALL_MODEL)
        assert 45 < len(steps) <= 60


def test_partial_checkpoint_is_never_loaded(tmp_path, gas_file, gas_run, monkeypatch):
    def write_half_and_fail(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError("No space left on device")

    simgnn.train(gas_file, tmp_path, steps=10, settings=SMALL_MODEL)
    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "write_bytes", write_half_and_fail)
        with pytest.raises(OSError, match="No space"):
            simgnn.train(gas_file, tmp_path, steps=20, settings=SMALL_MODEL)
    simgnn.train(gas_file, tmp_path, steps=20, settings=SMALL_MODEL)
    assert_same_training(tmp_path, gas_run)
    file = tmp_path / checkpoint.CHECKPOINT
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match="damaged"):
        simgnn.train(gas_file, tmp_path, steps=30, settings=SMALL_MODEL)


def test_weights_with_best_validation_score_are_saved(tmp_path, gas_file, monkeypatch):
    scores, validated_weights = iter([3.0, 1.0, 2.0]), []

    def return_next_score(self, dynamics, count):
        validated_weights.append(copy.deepcopy(dynamics.network.state_dict()))
        return next(scores)

    monkeypatch.setattr("simgnn.training.validation.Validation.compute_score", return_next_score)
    returned = simgnn.train(gas_file, tmp_path, steps=20, settings=SMALL_MODEL)
    for simulator in (returned, simgnn.Simulator.load(tmp_path)):
        torch.testing.assert_close(
            simulator.dynamics.network.state_dict(), validated_weights[1], rtol=0, atol=0
        )


def test_resume_rejects_different_settings_or_data(gas_file, gas_run):
    with pytest.raises(InputError, match=r"model\.blocks was 2 and is now 4"):
        simgnn.train(gas_file, gas_run, steps=30)
    with pytest.raises(InputError, match="other data"):
        simgnn.train(make_gas(), gas_run, steps=30, settings=SMALL_MODEL)


def test_progress_line_shows_device_speed_and_remaining_time(tmp_path, gas_file, caplog):
    simgnn.train(gas_file, tmp_path, steps=5, settings=SMALL_MODEL)
    assert re.search(r"cpu.* [\d.]+ steps/s.* \d+:\d\d left", caplog.text)


def test_unavailable_gpu_is_rejected(tmp_path, gas_file):
    with pytest.raises(InputError, match="'cuda:99' is not available"):
        simgnn.train(gas_file, tmp_path / "run", steps=1, device="cuda:99")
    assert not (tmp_path / "run").exists()


PEAK_MEMORY_SCRIPT = """
import re, sys, pathlib, simgnn
for steps in (4, 20):
    settings = {"model.blocks": 1, "model.width": 16, "model.long_range": "none"}
    simgnn.train(sys.argv[1], sys.argv[2], steps=steps, settings=settings)
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory_is_independent_of_dataset_size_and_step_count(tmp_path, gas_run):
    rng = np.random.default_rng(0)
    walk = rng.random((5000, 2)) + rng.normal(0, 1e-4, (40, 5000, 2)).cumsum(0)
    large = simgnn.Trajectory(walk, declared=Declared(radius=0.02))  # 3.2 MB
    peaks = []
    for trajectory_count in (10, 100):
        simgnn.save([large] * trajectory_count, tmp_path / "data.h5")
        command = [
            sys.executable,
            "-c",
            PEAK_MEMORY_SCRIPT,
            tmp_path / "data.h5",
            tmp_path / f"run{trajectory_count}",
        ]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.split()
        peaks += [int(kilobytes) / 1024 for kilobytes in lines]
    os.truncate(tmp_path / "data.h5", 0)
    assert max(peaks) - min(peaks) < 50  # MB; the datasets differ by 290 MB


def test_extending_run_keeps_final_weights_until_validation(tmp_path, gas_file, monkeypatch):
    simgnn.train(gas_file, tmp_path, steps=10, settings=SMALL_MODEL)
    final_weights = (tmp_path / "weights.safetensors").read_bytes()
    interrupt_at_step(monkeypatch, 6)
    with pytest.raises(KeyboardInterrupt):
        simgnn.train(gas_file, tmp_path, steps=1000, settings=SMALL_MODEL)
    assert (tmp_path / "weights.safetensors").read_bytes() == final_weights


def test_update_is_bounded_for_momentum_with_zero_variance():
    """An eigenbasis update produces this state for a unit whose gradient has long been zero."""
    weights = torch.nn.Parameter(torch.zeros(8, 8))
    optimizer = Soap([weights], learning_rate=0.01)
    state = {"step": 5001, "0.momentum": torch.full((1, 8, 8), 1e-3)}
    optimizer.load_state_dict(optimizer.state_dict() | state)
    optimizer.step()
    assert 0.01 < weights.abs().max() < 0.02


@pytest.mark.parametrize("step", [0, 4, 19])
@pytest.mark.parametrize("factor", [float("nan"), float("inf")])
def test_non_finite_gradient_raises_before_save(tmp_path, gas_file, monkeypatch, step, factor):
    original = Trainer._compute_gradients

    def corrupt_gradient(self):
        loss = original(self)
        if self.progress.step == step:
            next(self.network.parameters()).grad.fill_(factor)
        return loss

    monkeypatch.setattr(Trainer, "_compute_gradients", corrupt_gradient)
    monkeypatch.setattr("simgnn.training.trainer._SAVE_SECONDS", 0)
    with pytest.raises(InputError, match=f"diverged at step {step}:"):
        simgnn.train(gas_file, tmp_path, steps=20, settings=SMALL_MODEL)
    if step:
        progress, groups = checkpoint.load(tmp_path / checkpoint.CHECKPOINT)
        assert progress.step == step
        assert all(values.isfinite().all() for values in groups["weights"].values())


@pytest.mark.parametrize(
    "keys", [["step"], ["0.momentum"], ["0.basis1"], ["0.basis2", "0.covariance2"]]
)
def test_missing_optimizer_key_raises(keys):
    optimizer = Soap([torch.nn.Parameter(torch.zeros(288, 8))], 0.01)
    state = {k: v for k, v in optimizer.state_dict().items() if k not in keys}
    with pytest.raises(InputError, match=keys[0]):
        optimizer.load_state_dict(state)


def test_event_file_has_unix_times_and_is_append_only(tmp_path, gas_file, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    path, start_time = tmp_path / "events.out.tfevents.simgnn", time.time()
    interrupt_at_step(monkeypatch, 14)
    with pytest.raises(KeyboardInterrupt):
        simgnn.train(gas_file, tmp_path, steps=20, settings=SMALL_MODEL)
    monkeypatch.undo()
    prefix, accumulator = path.read_bytes(), EventAccumulator(str(tmp_path)).Reload()
    for suffix in (prefix[:20], b"\xff" * 30):  # a partial record, then garbage
        path.write_bytes(path.read_bytes() + suffix)
        simgnn.train(gas_file, tmp_path, steps=20, settings=SMALL_MODEL)
        assert path.read_bytes().startswith(prefix)
        events = accumulator.Reload().Scalars("loss")
        assert [event.step for event in events] == [12, 18, 20]
        assert all(start_time < event.wall_time < time.time() + 0.01 for event in events)
    simgnn.train(gas_file, tmp_path, steps=30, settings=SMALL_MODEL)
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [event.step for event in events] == [18, 27, 30]
