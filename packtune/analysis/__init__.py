"""The sweep folder, and all that is read from it. Imports neither Ray nor torch."""
