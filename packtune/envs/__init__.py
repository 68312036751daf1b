"""Finds, builds and examines envs, and wraps them in the forms in which engines step them."""
