"""Graphs, transfers and all else that only a GPU needs."""
