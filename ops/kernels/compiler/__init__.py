"""The vector compiler: from expressions over tensors to kernels for the vector cores."""
