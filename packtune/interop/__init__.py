"""Hands a sweep's results to other tools: exported configs and policies, and trackers."""
