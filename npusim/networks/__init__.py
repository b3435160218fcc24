"""Networks: lists of ops with their specs, and the front ends that make them."""
