"""Analyses a stored sweep: objectives, statistics, checks and reports.

Imports neither Ray nor torch, and loads no pickle.
"""
