"""Steer a paddle through sand from a feedback controller, frame by frame.

The controller pushes the heap until its center of mass reaches a target.
Usage: steer_paddle.py
"""

from pathlib import Path

import numpy as np

import simgnn

TARGET, GAIN, MAX_SPEED = 1.15, 6.0, 0.8  # m, 1/s, m/s

simulator = simgnn.Simulator.load("sand")
case = simgnn.open_dataset(Path(__file__).parent / "cases/paddle.toml")["test"][0]
stepper = simulator.create_stepper(case)
state = stepper.state
is_sand, frames = state.free, [state.position.cpu().numpy()]
for _ in range(250):
    error = TARGET - float(state.position[is_sand, 0].mean())
    speed = np.clip(GAIN * error, 0, MAX_SPEED)
    paddle = state.position[~is_sand].cpu().numpy() + np.array([speed * case.dt, 0])
    state = stepper.step(simgnn.Forcing(position=paddle))
    frames.append(state.position.cpu().numpy())

print(f"The center of mass is at x = {state.position[is_sand, 0].mean():.3f} m, for {TARGET} m.")
node_type = state.node_type.cpu().numpy()
steered = simgnn.Trajectory(np.array(frames), case.dt, node_type, bounds=case.bounds)
simgnn.render(steered, "rollouts/steered.mp4", color="type")
