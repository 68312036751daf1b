"""Hooks for a user's trainer. This folder is put on its PYTHONPATH, so sitecustomize runs first."""
