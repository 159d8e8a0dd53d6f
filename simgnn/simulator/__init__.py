"""The learned simulator: scenarios, the step, constraints, rollouts and the run directory."""
