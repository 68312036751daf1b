"""`method: auto`: a model of noisy results chooses the configs, their seeds, and when to prune."""
