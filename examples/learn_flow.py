"""Learn flow past a cylinder, and predict it on a new mesh. Usage: learn_flow.py [MINUTES]"""

import sys

import simgnn

minutes = float(sys.argv[1]) if len(sys.argv) > 1 else 5
scene_settings = {"spacing": 0.05, "length": 0.8, "frames": 20} if minutes < 1 else {}
data = simgnn.generate(
    "cylinder-flow", "flow.h5", max(1, round(3 * minutes)), settings=scene_settings
)
simulator = simgnn.train(data, "runs/flow", minutes=minutes)

velocity_scores = simgnn.evaluate(simulator, data)["fields"]["velocity"]
for predictor in ("model", "baseline"):
    print(predictor, "velocity RMSE:", velocity_scores[predictor]["rmse_rollout"])

simgnn.render(simulator.rollout(data["test"][0]), "rollouts/flow.mp4")
