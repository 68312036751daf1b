"""PPO on float32 MLPs in C, built for the processor at hand. Tests hold it to the torch code."""
