"""Steps a stack's envs under its policy, for training and for evaluation."""
