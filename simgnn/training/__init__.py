"""Training: sampling, noise, pushforward batches, the optimizer and checkpoints."""
