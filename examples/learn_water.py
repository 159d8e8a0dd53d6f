"""Train on the built-in water scene, evaluate and render. Usage: learn_water.py [MINUTES]"""

import sys

import simgnn

minutes = float(sys.argv[1]) if len(sys.argv) > 1 else 5
data = simgnn.generate("water", "water.h5", trajectories=max(1, round(5 * minutes)))
simulator = simgnn.train(data, "runs/water", minutes=minutes)

scores = simgnn.evaluate(simulator, data)
print(
    "MSE20:", scores["model"]["mse20"], "against constant velocity's", scores["baseline"]["mse20"]
)

try:
    predicted = simulator.rollout(data["test"][0], steps=100)
except simgnn.DivergedError as error:  # undertrained: render the frames before the divergence
    print(error)
    predicted = error.trajectory
simgnn.render(predicted, "rollouts/water.mp4")
