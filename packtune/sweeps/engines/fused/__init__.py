"""PPO in torch over a stack of runs. Every tensor has the run as its first axis."""
