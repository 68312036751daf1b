"""Ranks configs, and says how sure the ranking is."""
