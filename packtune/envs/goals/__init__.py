"""Gymnasium's goal envs: recognising one, and asking it about goals that it never set."""
