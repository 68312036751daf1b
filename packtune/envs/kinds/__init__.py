"""The kinds of env. base.py has the contract, and registry.py finds the kind of a run's env."""
