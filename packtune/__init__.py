"""Fast, reproducible reinforcement-learning sweeps on Ray Tune."""

__version__ = "0.1.0"
