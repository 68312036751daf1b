"""How a stack's forward pass and update are computed. Each back end is a line in `registry.py`."""
