"""Starts what a trial is asked to do: training its runs, or playing a tournament's matches."""

from typing import Any, Protocol

from packtune.worker.jobs import TrialSpec
from packtune.worker.measuring import Measuring
from packtune.worker.training import Training


class Work(Protocol):
    """What a trial's actor does, a few seconds at a time. `Training` explains each method."""

    @property
    def done(self) -> bool: ...

    def advance(self, seconds: float) -> None: ...

    def report(self) -> dict[str, Any]: ...

    def hand_over(self) -> None: ...

    def close(self, save: bool) -> None: ...


def start_work(trial_spec: TrialSpec, trial_id: str) -> Work:
    if trial_spec.measure:
        return Measuring(trial_spec)
    if not trial_spec.matches:
        return Training(trial_spec, trial_id)
    from packtune.worker.matches import (
        Matches,
    )  # It imports torch, which a script's trial need not.

    return Matches(trial_spec)
