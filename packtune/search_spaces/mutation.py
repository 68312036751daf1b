"""How population-based training varies the values that a member has copied."""

from collections.abc import Mapping

from packtune.search_spaces.configs import digest
from packtune.search_spaces.schema.axes import Axis

RESAMPLED = 0.25
"""The chance that a value is drawn afresh."""
STEP = 0.1
"""How far any other value moves, as a part of its range on that range's own scale."""
_TRIES = 8


def uniform(*key: object) -> float:
    """A number within [0, 1) that follows from the key alone."""
    return int(digest(key), 16) / 16**12


def mutated(
    axes: Mapping[str, Axis], values: Mapping[str, float], *key: object
) -> dict[str, float]:
    """New values that follow from the key. They differ from the old, unless that is unlikely."""
    for attempt in range(_TRIES):
        new = {n: _moved(axes[n], values[n], *key, attempt, n) for n in sorted(values)}
        if new != values:
            break
    return new


def _moved(axis: Axis, value: float, *key: object) -> float:
    if uniform(*key, "resample") < RESAMPLED:
        return float(axis.at(uniform(*key, "value")))
    step = 1 / len(axis.values) if axis.form == "choice" else STEP
    quantile = axis.quantile(value) + (step if uniform(*key, "direction") < 0.5 else -step)
    return float(axis.at(min(max(quantile, 0), 1 - 1e-12)))
