"""Reads a sweep folder into data frames, and compares its configs and parameters."""
