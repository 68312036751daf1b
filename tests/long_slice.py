"""Chooses the long tests that CI runs for a commit, so that each of them runs now and then."""

SLICES = 64


def slice_for(commit, tests):
    """Tests are dealt in turn, so that neighbouring drills fall in different slices."""
    return tests[int(commit, 16) % SLICES :: SLICES]
