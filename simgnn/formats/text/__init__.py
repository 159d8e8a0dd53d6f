"""Particles in text: tables, LAMMPS dumps and XYZ."""
