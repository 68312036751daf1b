"""Saves an env's state for a checkpoint, and restores it."""
