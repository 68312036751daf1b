"""The `Sweep` that `load` returns, and its data frames."""
