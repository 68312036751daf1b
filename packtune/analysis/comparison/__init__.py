"""Sets the winners of several sweep folders side by side, for `packtune compare`."""
