"""What a spec may hold: its sections, and the entries of its lists and of `params`."""
