"""The algorithms of the fused engine. Each is a file and a line in `registry.py`."""
