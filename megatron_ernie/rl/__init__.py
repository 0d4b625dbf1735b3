"""Reinforcement learning. A step goes through `run`, `coach`, `buffer` and `controller`, and then to `learner`."""
