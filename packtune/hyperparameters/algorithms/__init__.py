"""The parameters of each algorithm. Each is a file and a line in `../registry.py`."""
