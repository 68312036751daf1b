"""What each algorithm takes and needs: its parameters, its rules and its memory footprint.

Nothing here trains; the engines do. Imports neither Ray nor torch.
"""
