"""Counts a stack's finished episodes, lets hooks react to them, and runs evaluations."""
