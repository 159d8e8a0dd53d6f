"""Distributed training in two local processes, with the environment that `torchrun` sets."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from synthetic import SMALL_MODEL, make_gas, make_untrained_simulator

import simgnn
from simgnn.api import write_rollouts
from simgnn.distributed import _create_nccl_group, get_process_group
from simgnn.training.loss import BatchLoss
from simgnn.training.sampler import Sample, Sampler
from simgnn.training.soap import all_reduce_gradients
from simgnn.training.trajectory_cache import TrajectoryCache

SET_OPTIONS = [token for key, value in SMALL_MODEL.items() for token in ("--set", f"{key}={value}")]


def start_two_processes(*command, **options):
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port_socket.getsockname()[1])}
    environment |= {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    return [
        subprocess.Popen(
            [sys.executable, *map(str, command)],
            env=os.environ | environment | {"RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )
        for rank in (0, 1)
    ]


def wait_for_success(processes):
    messages = [process.communicate(timeout=300)[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], messages


def compute_loss_and_gradients(sides):
    dynamics = make_untrained_simulator([make_gas(extras=True)]).dynamics
    with tempfile.TemporaryFile() as file:
        cache = TrajectoryCache([make_gas(side, side, extras=True) for side in sides], file)
        samples = [Sample(index, 6) for index in range(len(sides))]
        batch = Sampler(cache, dynamics).load_batch(samples, np.random.default_rng(0))
    graph_input = dynamics.build_graph(batch.state)
    objective = BatchLoss(dynamics.feature_config, batch, graph_input)
    loss = objective.compute_loss(dynamics.predict_frame(graph_input))
    loss.backward()
    gradients = all_reduce_gradients([weights.grad for weights in dynamics.network.parameters()])
    return [
        get_process_group().all_reduce_async(loss.detach())().item(),
        *torch.cat([g.flatten() for g in gradients]).tolist(),
    ]


def run_worker(directory):
    """Run the distributed operations in one rank, and write the results to `directory`."""
    # A slow set-up on the primary outlasts torch's default timeout, which is shortened here.
    torch.distributed.distributed_c10d.default_pg_timeout = timedelta(seconds=1)
    assert get_process_group().run_and_broadcast(lambda: time.sleep(2) or "ready") == "ready"
    loss_and_gradients = compute_loss_and_gradients([[3, 6][get_process_group().rank]])
    # This tensor exceeds the size limit for direct sends, so it takes the ring all-reduce.
    large_tensor = torch.full((10**6,), 1.0 + get_process_group().rank)
    ring_sum = get_process_group().all_reduce_async(large_tensor)()
    assert (ring_sum == 3).all()
    (directory / f"{get_process_group().rank}.json").write_text(json.dumps(loss_and_gradients))
    data = simgnn.generate(
        "water", directory / "data.h5", 3, settings={"frames": 10, "spacing": 0.05}
    )
    simgnn.train(data, directory / "resumed", steps=10, settings=SMALL_MODEL)
    for run in ("resumed", "uninterrupted"):
        simulator = simgnn.train(data, directory / run, steps=20, settings=SMALL_MODEL)
    write_rollouts(simulator, data, directory / "out.h5", "train")


def test_two_processes_match_single_process(tmp_path):
    wait_for_success(start_two_processes(__file__, tmp_path))
    expected = compute_loss_and_gradients([3, 6])
    for rank in (0, 1):
        actual = json.loads((tmp_path / f"{rank}.json").read_text())
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    resumed_file, uninterrupted_file = (
        (tmp_path / run / "weights.safetensors") for run in ("resumed", "uninterrupted")
    )
    assert resumed_file.read_bytes() == uninterrupted_file.read_bytes()
    serial_data = simgnn.generate(
        "water", tmp_path / "serial.h5", 3, settings={"frames": 10, "spacing": 0.05}
    )
    simulator = simgnn.Simulator.load(tmp_path / "uninterrupted")
    for source, predicted in zip(
        serial_data["train"], simgnn.open_dataset(tmp_path / "out.h5")["train"], strict=True
    ):
        np.testing.assert_array_equal(predicted.reference.position, source.position)
        np.testing.assert_allclose(
            predicted.position, simulator.rollout(source).position, atol=1e-5
        )


@pytest.mark.parametrize(("peer_uuid", "expected_backend"), [("b", "nccl"), ("a", None)])
def test_nccl_is_used_only_with_one_gpu_per_rank(monkeypatch, peer_uuid, expected_backend):
    def gather_uuids(uuids, uuid):
        uuids[:] = uuid, peer_uuid

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    for name, function in {
        "all_gather_object": gather_uuids,
        "get_rank": lambda: 0,
        "get_world_size": lambda: 2,
        "is_nccl_available": lambda: True,
        "new_group": lambda backend, timeout: backend,
    }.items():
        monkeypatch.setattr(torch.distributed, name, function)
    assert _create_nccl_group.__wrapped__(torch.device("cuda")) == expected_backend


def test_killed_worker_fails_primary_with_message_and_run_resumes(gas_file, tmp_path):
    command = "-m", "simgnn", "train", gas_file, "-o", tmp_path, *SET_OPTIONS, "--steps"
    simgnn.train(gas_file, tmp_path, steps=5, settings=SMALL_MODEL)
    primary, worker = start_two_processes(*command, 10**6)
    while "Resuming" not in (line := primary.stderr.readline()):
        assert line
    time.sleep(1)
    worker.kill()
    worker.communicate()
    message = primary.communicate(timeout=60)[1]
    assert primary.returncode == 2 and "Another process" in message and "Traceback" not in message
    simgnn.train(gas_file, tmp_path, steps=12, settings=SMALL_MODEL)
    assert (tmp_path / "log.csv").read_text().split()[-1].startswith("12,")


if __name__ == "__main__":
    run_worker(Path(sys.argv[1]))
