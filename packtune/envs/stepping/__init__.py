"""Steps a run's envs as a batch, and adds up their rewards and metrics."""
