"""Analyses a stored sweep. Imports neither Ray nor torch, and loads no pickle.

Each part imports only those before it: the modules here, objectives/, ranking/, results/, checks/,
report/, the user's `Sweep` in sweep.py, and last comparison/, which takes several sweeps.
"""
