"""Find the trajectories among files and directories, with their splits and parameters."""
