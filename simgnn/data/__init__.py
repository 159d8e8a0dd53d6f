"""Trajectories, datasets, the native file format and statistics."""
