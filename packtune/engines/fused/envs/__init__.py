"""A stack's envs: where they step, and how their steps become tensors."""
