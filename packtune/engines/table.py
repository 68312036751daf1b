"""The results of one iteration for all runs of a stack, as arrays."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from packtune.engines.trainer import IterationResult, RunFailure


@dataclass(frozen=True, eq=False)
class IterationTable(Mapping[str, IterationResult | RunFailure]):
    """What `Stack.iterate` returns. Read as a mapping, it gives each run's `IterationResult`.

    Each array has an entry for each row of the stack, and `rows` gives those of the runs that still
    train. `occasional` (more statistics), `frames` and `failures` hold only the rows that have any.
    """

    rows: Mapping[str, int]
    steps: np.ndarray
    episodes: np.ndarray
    """All finished episodes, of the dtype `EPISODE`, sorted by row."""
    bounds: np.ndarray
    """Row i's episodes lie from `bounds[i]` to `bounds[i + 1]`."""
    statistics: Mapping[str, np.ndarray]
    weights: np.ndarray
    occasional: Mapping[int, Mapping[str, float]]
    frames: Mapping[int, Sequence[np.ndarray]]
    failures: Mapping[int, RunFailure]
    metrics: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Each metric's value for each of `episodes`."""

    def __getitem__(self, key: str) -> IterationResult | RunFailure:
        row = self.rows[key]
        own = slice(self.bounds[row], self.bounds[row + 1])
        statistics = {name: float(column[row]) for name, column in self.statistics.items()}
        return self.failures.get(row) or IterationResult(
            int(self.steps[row]),
            self.episodes[own],
            statistics | dict(self.occasional.get(row, {})),
            self.weights[row],
            self.frames.get(row, ()),
            {name: values[own] for name, values in self.metrics.items()},
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)
