"""The graph: networks of ops, and the passes over them."""
