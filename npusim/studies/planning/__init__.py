"""The planner: the ways to train a language model on so many chips, fastest first."""
