"""Read packtune sweeps. These names are the public interface; `packtune.*` is internal."""

from packtune.analysis.checks import check
from packtune.analysis.sweep import Sweep, load
from packtune.analysis.verdicts import Verdict

__all__ = ["Sweep", "Verdict", "check", "load"]
