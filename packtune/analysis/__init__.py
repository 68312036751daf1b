"""Analyses a stored sweep. Imports neither Ray nor torch, and loads no pickle.

Each part imports only those before it: the modules here, objectives/, ranking/, results/, checks/,
report/, and last the user's `Sweep` in sweep.py.
"""
