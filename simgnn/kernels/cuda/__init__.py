"""Triton kernels. Triton is optional, so import these modules only where they are used."""
