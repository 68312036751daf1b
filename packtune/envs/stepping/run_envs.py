"""The contract of one run's envs on the host: they take flat actions, and write into arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

OUTCOME = np.dtype([("reward", "f8"), ("score", "f8"), ("terminated", "?"), ("truncated", "?")])
"""`score` is the reward before any wrapper has normalised or clipped it."""
FINAL = "final_obs"
"""Under this key of `info`, an env that resets at once gives its episode's last observation."""


class StepArrays(NamedTuple):
    """Where envs write their latest step. Each array has the envs as its first axis."""

    observations: np.ndarray
    outcomes: np.ndarray
    info: Mapping[str, np.ndarray]

    def at(self, index: int | slice) -> "StepArrays":
        info = {name: each[index] for name, each in self.info.items()}
        return StepArrays(self.observations[index], self.outcomes[index], info)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [self.observations, self.outcomes, *self.info.values()]


@dataclass(frozen=True)
class EnvsWanted:
    """How many envs a run has, and what is asked of them.

    `info` holds keys of `info`, each with the value of one env that stands in where it gives none.
    """

    count: int
    features: int
    uint8: bool = False
    threads: int = 1
    info: Mapping[str, np.ndarray] = field(default_factory=dict)

    def blank(self, *outer: int) -> StepArrays:
        """Arrays for one run, or with `outer` axes for several."""
        shape = *outer, self.count
        return StepArrays(
            np.zeros((*shape, self.features), np.uint8 if self.uint8 else np.float32),
            np.zeros(shape, OUTCOME),
            {n: np.broadcast_to(each, shape + each.shape).copy() for n, each in self.info.items()},
        )


class SavedEnvs(NamedTuple):
    """Some of a run's envs, by their positions. `kind` is as in `EnvFacts.saving`."""

    kind: Literal["pickle", "state"]
    first: int
    last: int
    content: bytes


class RunEnvs(Protocol):
    """One run's envs, or some of them.

    An env resets on the step after its episode's last, unless its facts say `resets_at_once`.
    """

    def reset(self, seed: int | None, out: StepArrays) -> None:
        """Start new episodes. The env at position i of its run gets the seed plus i."""

    def step(self, actions: np.ndarray, out: StepArrays) -> None:
        """`actions` are flat, as envs/spaces/actions.py lays them out."""

    def save(self) -> Sequence[SavedEnvs] | None:
        """None where they cannot be saved safely."""

    def close(self) -> None: ...


class OpenEnvs(RunEnvs, Protocol):
    """`RunEnvs` that lie in this process, as a kind of env opens them."""

    @property
    def spaces(self) -> tuple[Any, Any]:
        """The observation space and the action space of one env."""
