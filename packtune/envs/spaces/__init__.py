"""Lays observations, actions and action masks out as flat rows."""
