"""Learn from arrays, then start a new case from one frame. Usage: own_arrays.py [MINUTES]"""

import sys

import numpy as np

import simgnn


def simulate_bouncing_grains(seed: int) -> simgnn.Trajectory:
    """Simulate grains that fall and bounce on a floor. Replace this with your solver."""
    rng = np.random.default_rng(seed)
    position, velocity = rng.uniform(0.3, 0.8, (200, 2)), np.zeros((200, 2))
    frames = []
    for _ in range(100):
        frames.append(position)
        velocity = velocity - [0, 9.81 * 0.01]
        position = position + velocity * 0.01
        velocity[position[:, 1] < 0, 1] *= -0.5
        position[:, 1] = position[:, 1].clip(min=0)
    return simgnn.Trajectory(np.array(frames), dt=0.01)  # (frames, nodes, 2)


data = simgnn.open_dataset([simulate_bouncing_grains(seed) for seed in range(10)])
print(simgnn.inspect(data)["findings"])  # the floor and a radius are inferred from the positions

simulator = simgnn.train(data, "runs/grains", minutes=float(sys.argv[1]) if sys.argv[1:] else 1)
predicted = simulator.rollout(simulate_bouncing_grains(99).window(0, 1), steps=80)
simgnn.save(predicted, "rollouts/grains.h5")
