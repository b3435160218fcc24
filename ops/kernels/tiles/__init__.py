"""The tile language: from a kernel's source to each core's buffers, flags and instructions."""
