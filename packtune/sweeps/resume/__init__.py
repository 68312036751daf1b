"""Goes on from a stored sweep: what changed since, repair, extension and verification."""
