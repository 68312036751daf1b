"""Which runs a sweep asks for next. Each search method is a class and a line in `registry.py`."""
