"""The `trainer` engine: a Python function of the user's that reports its score."""
