"""Kernels for the cube cores: one tiled matmul, and the problems that load and store for it."""
