"""Read packtune sweeps. `import packtune` offers the same names."""

from packtune import (
    Sweep,
    Verdict,
    check,
    compare,
    compare_sweeps,
    importances,
    load,
    load_many,
    probability_better,
)

__all__ = [
    "Sweep",
    "Verdict",
    "check",
    "compare",
    "compare_sweeps",
    "importances",
    "load",
    "load_many",
    "probability_better",
]
