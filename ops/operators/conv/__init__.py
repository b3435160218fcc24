"""Convolution ops, their routes, and the kernel sequences that the routes stand for."""
