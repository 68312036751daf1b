"""Runs a sweep as a job elsewhere. base.py has the contract, and registry.py the launchers."""
