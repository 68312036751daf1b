"""The `rllib_config` engine: the user's own `AlgorithmConfig`."""
