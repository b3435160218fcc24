"""Kernels for the vector cores. Each function returns the Code of one kernel."""
