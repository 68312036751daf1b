"""Envs that are pure functions in JAX. Importing any module here imports JAX."""
