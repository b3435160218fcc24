"""What-if sweeps: one network on many variants of a chip."""
