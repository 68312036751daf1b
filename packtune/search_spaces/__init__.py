"""Spec file -> validated spec -> configs. Imports neither Ray nor torch."""
