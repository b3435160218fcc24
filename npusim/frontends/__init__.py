"""The front ends: from other people's names for things to our ops."""
