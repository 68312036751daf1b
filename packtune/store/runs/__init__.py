"""What the sweep folder keeps of each run: record, score, checkpoint and policy."""
