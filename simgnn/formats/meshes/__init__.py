"""Exodus II, EnSight, CGNS, Nek5000 and LS-DYNA d3plot."""
