"""`packtune.Run`, which tells a trainer function its seed and budget, and takes its reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsFloat


@dataclass(frozen=True)
class Run:
    """The second argument of a spec's `trainer` function.

    `steps` is the budget, and None where the spec sets none. `device` is 'cpu' or 'cuda'. `folder`
    is the run's own and outlasts a stop, so keep a checkpoint there and resume from it. `env` is
    the spec's, if it names one.
    """

    seed: int
    steps: int | None
    device: str
    folder: Path
    env: str | None = None
    _send: Callable[[int, float | None, dict[str, float]], Any] = field(
        default=lambda *report: None, repr=False
    )

    def report(
        self, steps: SupportsFloat, score: SupportsFloat | None = None, **metrics: SupportsFloat
    ) -> None:
        """Report the score after this many steps in all. Further keywords become metrics.

        Where the run is to pause or stop, this raises SystemExit. So save a checkpoint first.
        """
        if not 0 <= _number("steps", steps) < 1e18:
            raise ValueError(f"run.report: steps must count from 0; found {steps!r}")
        numbers = {name: _number(name, each) for name, each in metrics.items() if each is not None}
        self._send(int(float(steps)), None if score is None else _number("score", score), numbers)


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"run.report: {name} must be one number; found {value!r:.60}") from None
