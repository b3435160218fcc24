"""The generators that plan kernels, and the pass that holds them to their chip."""
