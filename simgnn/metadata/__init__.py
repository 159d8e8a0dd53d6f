"""Dataset metadata: its schema, and its inference from the training trajectories."""
