"""The machine: the executor, the timing engine and the checker. It knows no operator."""
