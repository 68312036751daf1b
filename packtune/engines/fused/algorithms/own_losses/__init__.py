"""The losses that a user writes in a subclass of `packtune.PPO`, `DQN`, `SAC` or `TD3`."""
