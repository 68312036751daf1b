"""What runs inside a trial: the training loop, and saving its results to the sweep folder."""
