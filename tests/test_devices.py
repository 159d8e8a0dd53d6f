"""Tests on non-CPU devices: a GPU if there is one, and always a fake device.

Each check runs in a subprocess, because a device cannot be unregistered, and Triton selects its
interpreter on import.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from synthetic import (
    SMALL_MODEL,
    make_falling_block,
    make_gas,
    make_grid_mesh,
    make_heat_trajectory,
    make_untrained_simulator,
)

import simgnn
from simgnn.kernels.edges import Edges
from simgnn.kernels.gated_block import apply_gated_block
from simgnn.simulator.scenario import Scenario
from simgnn.simulator.stepper import Stepper

# The most in any of eight steps, for any batch size. On a GPU, each read waits for the device.
SCALAR_READS_PER_STEP = {
    "gas": 10,
    "gas 3D": 14,
    "walls": 14,
    "obstacles": 15,
    "outflow": 14,
    "heat": 1,
    "sheets": 15,
    "gns": 7,
    "meshgraphnets": 6,
}


def make_block_on_particle_floor():
    falling = make_falling_block(frames=30, floor=0.175, speed=0.002).position
    floor = np.broadcast_to([[x, 0.16] for x in np.arange(0, 0.5, 0.02)], (30, 25, 2))
    return simgnn.Trajectory(np.hstack([falling, floor]), node_type=np.repeat([0, 1], [36, 25]))


def make_outflow_trajectory():
    falling = make_falling_block(frames=30)
    return replace(falling, alive=np.arange(36) >= np.arange(30)[:, None] // 3)


def make_two_sheets():
    points, cells = make_grid_mesh((5, 5), True, 0.03)
    rest_position = np.vstack([np.insert(points, 2, z, axis=1) for z in (0, 0.2)])
    displacement = 0.02 * np.sin(3 * rest_position[:, :1] + np.arange(20)[:, None, None] / 3)
    return simgnn.Trajectory(
        rest_position + displacement * [0, 0, 1], cells=np.vstack([cells, cells + 25])
    )


def make_scene_batches():
    """Return, by name, a preset and two trajectories that differ in size or in motion."""
    gas = make_gas(1, side=5, extras=True)
    larger_gas = replace(gas, position=1.25 * gas.position, bounds=1.25 * gas.bounds)
    blocks = [make_falling_block(seed, floor=0.0) for seed in range(2)]
    floor, outflow, sheets = (
        make_block_on_particle_floor(),
        make_outflow_trajectory(),
        make_two_sheets(),
    )
    sheet_pair = [sheets, replace(sheets, position=sheets.position[::-1].copy())]
    return {
        "gas": ("default", [make_gas(extras=True), larger_gas]),
        "gas 3D": ("default", [make_gas(side=4, dim=3), make_gas(1, side=5, dim=3)]),
        "walls": ("default", blocks),
        "obstacles": ("default", [floor, replace(floor, position=floor.position + 0.01)]),
        "outflow": ("default", [outflow, replace(outflow, alive=outflow.alive[:, ::-1].copy())]),
        "heat": ("default", [make_heat_trajectory(), make_heat_trajectory(1, (5, 6))]),
        "sheets": ("default", sheet_pair),
        "gns": ("gns", blocks),
        "meshgraphnets": ("meshgraphnets", sheet_pair),
    }


def check_rollouts(device, fake_device=None):
    """Compare single and batched rollouts with the CPU. On `fake_device`, count transfers."""
    read_counts = {}
    for name, (preset, batch) in make_scene_batches().items():
        simulator = make_untrained_simulator(batch[:1], preset, torch.float64, model__blocks=2)
        expected_rollouts = [simulator.rollout(batch[0], 2), *simulator.rollout(batch, 12)]
        simulator.dynamics.to(device, torch.float64)
        actual_rollouts = [simulator.rollout(batch[0], 2), *simulator.rollout(batch, 12)]
        for actual, expected in zip(actual_rollouts, expected_rollouts, strict=True):
            np.testing.assert_allclose(actual.position, expected.position, atol=1e-8, err_msg=name)
            for field, values in expected.fields.items():
                np.testing.assert_allclose(actual.fields[field], values, atol=1e-8, err_msg=name)
        if fake_device is not None:
            read_counts[name] = tuple(
                count_scalar_reads(simulator, trajectories, fake_device)
                for trajectories in (batch[:1], batch[:1] * 3)
            )
    if fake_device is not None:
        expected_counts = {name: (count, count) for name, count in SCALAR_READS_PER_STEP.items()}
        assert read_counts == expected_counts, read_counts


def count_scalar_reads(simulator, trajectories, fake_device):
    """Return the most scalar reads in one step, and check that later steps copy no tensors."""
    scenarios = [Scenario(simulator.metadata, data) for data in trajectories]
    stepper, read_counts = Stepper(simulator.dynamics, scenarios, [6] * len(scenarios)), []
    for step in range(8):
        fake_device.COPY_SIZES.clear()
        fake_device.SCALAR_READS.clear()
        stepper.step()
        read_counts.append(len(fake_device.SCALAR_READS))
        has_events = trajectories[0].alive is not None
        assert step < 2 or has_events or not fake_device.COPY_SIZES, (
            trajectories[0],
            fake_device.COPY_SIZES,
        )
    return max(read_counts)


def check_training(device):
    symmetric_gas = [
        make_gas(k, side=5 + k % 2).with_declared(mirror_axes=(0, 1), swap_axes=(0, 1))
        for k in range(4)
    ]
    for data in (
        [make_gas(k, extras=True) for k in range(4)],
        [make_two_sheets()] * 3,
        symmetric_gas,
    ):
        losses = []
        with tempfile.TemporaryDirectory() as directory:
            splits = {"train": data[:2], "valid": data[2].window(0, 8), "test": data[-1]}
            for index, device_name in enumerate(("cpu", str(device))):
                run = Path(directory, str(index))
                settings = SMALL_MODEL | {"train.optimizer": "adam", "train.calibration": 4}
                for steps in (4, 12):
                    simgnn.train(splits, run, steps=steps, settings=settings, device=device_name)
                losses.append(float((run / "log.csv").read_text().split()[-1].split(",")[2]))
            simulator = simgnn.Simulator.load(run, str(device))
            scores = simgnn.evaluate(simulator, {"test": data[-1].window(0, 10)})
        assert losses[1] == pytest.approx(losses[0], rel=1e-2), losses
        assert not scores["model"]["diverged"]
        if data is symmetric_gas:
            metadata = simulator.metadata
            assert metadata.mirror_axes == metadata.swap_axes == [0, 1]
            # A batch holds several graphs.
            assert 2 * 36 * metadata.mean_neighbor_count < SMALL_MODEL["train.batch_edges"]


def check_fake_device_rollouts():
    import fake_device

    values = torch.ones(3).to(fake_device.DEVICE)
    assert values.sum().item() == 3 and values.all()
    assert (fake_device.COPY_SIZES, len(fake_device.SCALAR_READS)) == ([3], 2)
    torch.__future__.set_swap_module_params_on_conversion(True)
    check_rollouts(fake_device.DEVICE, fake_device)


def check_fake_device_training():
    import fake_device

    torch.__future__.set_swap_module_params_on_conversion(True)
    check_training(fake_device.DEVICE)


def check_triton_matches_reference(device="cpu"):
    torch.manual_seed(0)
    for node_count, edge_count, width, edge_width in (
        (40, 700, 32, 16),
        (9, 30, 80, 48),
        (3, 0, 16, 16),
    ):
        edges = Edges.from_pairs(*torch.randint(node_count, (2, edge_count)), node_count)
        edges = edges.to(torch.device(device))
        shapes = (node_count, width), (edge_count, edge_width), (width + 1, 2 * width)
        shapes += (edge_width, 2 * width), (2 * width + 1, width), (width + 1, width)
        inputs = [(torch.randn(shape, device=device) / 4).requires_grad_() for shape in shapes]
        results = []
        for triton in (False, True):
            out = apply_gated_block(*inputs[:2], edges, *inputs[2:], False, triton)
            results.append([out, *torch.autograd.grad(out.square().mean(), inputs)])
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert "simgnn.kernels.cuda.gated_block" in sys.modules


def check_triton_compiles():
    """Compile for an H100, which does not require a GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    from simgnn.kernels.cuda.gated_block import compute_messages, get_kernel_constants

    for backward in (False, True):
        constants = get_kernel_constants(16, 32, backward)
        types = dict.fromkeys(compute_messages.arg_names, "*fp32") | dict.fromkeys(
            constants, "constexpr"
        )
        types |= {"senders": "*i64", "receivers": "*i64", "edge_count": "i32"}
        source = triton.compiler.ASTSource(compute_messages, types, constants)
        assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]


def run_in_subprocess(check, **environment):
    command = [sys.executable, __file__, check.__name__]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert not process.returncode, process.stderr[-4000:]


def test_fake_device_matches_cpu_without_host_copies_in_a_step():
    run_in_subprocess(check_fake_device_rollouts)


def test_training_on_fake_device_matches_cpu():
    run_in_subprocess(check_fake_device_training)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton has wheels for Linux only")
def test_triton_kernel_matches_reference_and_compiles():
    run_in_subprocess(check_triton_matches_reference, TRITON_INTERPRET="1")
    run_in_subprocess(check_triton_compiles)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_matches_cpu():
    check_rollouts(torch.device("cuda", 0))
    check_training(torch.device("cuda", 0))
    check_triton_matches_reference("cuda")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
