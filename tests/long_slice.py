"""Chooses the long tests that CI runs for a commit, so that each of them runs now and then."""

SLICES = 128


def slice_for(commit, tests):
    """Tests are dealt in turn, so that neighbouring drills fall in different slices."""
    dealt = [test for test in tests if not test.get_closest_marker("very_long")]
    return dealt[int(commit, 16) % SLICES :: SLICES]


def mark_long_cases(cases):
    """Apply `long_except` to the cases of one test function."""
    if not (mark := cases[0].get_closest_marker("long_except")):
        return
    if unknown := set(mark.args) - {case.callspec.id for case in cases}:
        raise LookupError(f"{cases[0].originalname} has no case {sorted(unknown)}")
    for case in cases:
        if case.callspec.id not in mark.args:
            case.add_marker("long")
