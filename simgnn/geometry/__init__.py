"""Geometry on NumPy arrays: boxes, neighbor search, grids, obstacles and meshes.

It does not import torch. Code that works on tensors reaches it through `simgnn.kernels`.
"""
