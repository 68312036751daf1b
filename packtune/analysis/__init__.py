"""What a stored sweep shows: objectives, statistics, checks and reports.

Imports neither Ray nor torch, and loads no pickle.
"""
