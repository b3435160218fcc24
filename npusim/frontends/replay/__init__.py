"""Replaying the kernels of a vendor profile on the simulator."""
