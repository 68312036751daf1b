"""Read packtune sweeps. These names are the public interface; `packtune.*` is internal."""

from packtune.analysis.checks import check
from packtune.analysis.comparisons import compare, importances, probability_better
from packtune.analysis.sweep import Sweep, load, load_many
from packtune.analysis.verdicts import Verdict

__all__ = [
    "Sweep",
    "Verdict",
    "check",
    "compare",
    "importances",
    "load",
    "load_many",
    "probability_better",
]
