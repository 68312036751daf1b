"""Trains several agents: a policy for each group, whose turn it is, and who the opponent is."""
