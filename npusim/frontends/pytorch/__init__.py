"""PyTorch as a front end. `npusim.pytorch` is its public face, and imports this late."""
