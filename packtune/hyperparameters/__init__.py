"""Each algorithm's parameters, the rules that their values must meet, and its memory estimate.

Nothing here trains; the engines do. Imports neither Ray nor torch.
"""
