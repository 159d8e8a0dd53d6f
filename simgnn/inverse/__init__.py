"""Inverse problems: finding the parameters and initial velocities that reproduce observations."""
