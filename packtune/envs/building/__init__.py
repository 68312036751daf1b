"""Builds the env that a spec names, with its settings and wrappers."""
