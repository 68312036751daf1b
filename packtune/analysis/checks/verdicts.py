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
