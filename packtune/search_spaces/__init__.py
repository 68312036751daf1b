"""Reads a spec file, validates it and expands it into configs. Imports neither Ray nor torch."""
