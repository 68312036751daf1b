"""Envs of several agents: their step, and the libraries that they are written for."""
