"""Shares -> bundles -> a plan for a cluster. Imports neither Ray nor torch."""
