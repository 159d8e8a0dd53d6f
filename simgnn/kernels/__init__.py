"""Fused operations and their torch references. Device-specific kernels are in `cpu` and `cuda`."""
