"""What a stack learns by. Each algorithm is a file and a line in `registry.py`."""
