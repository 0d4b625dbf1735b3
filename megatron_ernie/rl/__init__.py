"""Reinforcement learning: the controller with its samplers and workers, the objective, and `ernie rl`."""
