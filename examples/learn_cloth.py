"""Learn a curtain that a ball pushes, and render it. Usage: learn_cloth.py [MINUTES]"""

import sys

import simgnn

minutes = float(sys.argv[1]) if len(sys.argv) > 1 else 5
scene_settings = {"spacing": 0.15, "frames": 30} if minutes < 1 else {}
data = simgnn.generate(
    "cloth-sphere", "cloth.h5", max(1, round(5 * minutes)), settings=scene_settings
)
simulator = simgnn.train(data, "runs/cloth", minutes=minutes)

try:
    predicted = simulator.rollout(data["test"][0])  # the ball follows its path in the data
except simgnn.DivergedError as error:  # undertrained: render the frames before the divergence
    print(error)
    predicted = error.trajectory
simgnn.render(predicted, "rollouts/cloth.mp4", edges=True)
