"""Numba kernels and their SIMD, GEMM and threading primitives. They operate on NumPy arrays."""
