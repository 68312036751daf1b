"""The outcome of a check."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from packtune.analysis.display import printable
from packtune.hyperparameters.registry import ALGORITHMS


@dataclass(frozen=True)
class Verdict:
    """One check's name and outcome, with a line of detail for the report."""

    check: str
    outcome: Literal["pass", "fail", "not compared", "running"]
    detail: str

    @property
    def passed(self) -> bool:
        return self.outcome == "pass"

    def __str__(self) -> str:
        return f"{self.outcome.upper():<4}  {self.check}: {printable(self.detail)}"


def not_comparable(algorithm: str, conditions: Mapping[str, Any], resumed: Any) -> str | None:
    """Why a run with this record cannot be reproduced exactly, or None if a rerun should match."""
    if algorithm in ALGORITHMS and ALGORITHMS[algorithm].asynchronous:
        return f"{algorithm} is asynchronous"
    if kernels := conditions.get("unrepeatable"):
        return f"a GPU has no repeatable {kernels}"
    return "resumed inexactly" if resumed == "inexactly" else None


def neighbours_of(conditions: Mapping[str, Any]) -> tuple[str, ...]:
    """The ids of all runs of a run's stack, in order, if they shared a simulator."""
    return tuple(conditions.get("neighbours", "").split())


def why_stack_is_gone(
    conditions: Mapping[str, Any], originals: Mapping[str, tuple[str, Any, Mapping[str, Any]]]
) -> str | None:
    """Why the runs that shared a simulator with this one cannot do so again in the same way.

    `originals` has each run's status, `resumed` and conditions, by its id.
    """
    for run_id in (stack := neighbours_of(conditions)):
        status, resumed, own = originals.get(run_id, ("lost", None, {}))
        is_whole = status in ("finished", "pruned", "paused") and not isinstance(resumed, str)
        if not is_whole or neighbours_of(own) != stack:
            return "shared a simulator with a run that broke or was resumed"
    return None
