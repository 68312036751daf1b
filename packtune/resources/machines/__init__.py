"""Finds the CPUs, memory and GPUs that a machine has."""
