"""The fused engine: many runs trained as one batched model. A tensor's first axis is the run."""
