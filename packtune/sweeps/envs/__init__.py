"""Env loading, and the forms in which engines step envs."""
