"""The step that all kinds of env give an engine: flat actions in, results written to arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

OUTCOME = np.dtype([("reward", "f8"), ("score", "f8"), ("terminated", "?"), ("truncated", "?")])
"""`score` is the reward before any wrapper has normalised or clipped it."""
FINAL = "final_obs"
"""Under this key of `info`, an env that resets at once gives its episode's last observation."""
INFO_PREFIX = "info."
"""Starts an engine's name for a key of `info` that the env chose, so that no two names clash."""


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
    """What an engine asks for when it opens a run's envs.

    `features` is the size of a flat observation. `info` has the keys to read from each step's
    `info`, each with the value to use where an env gives none.
    """

    count: int
    features: int
    uint8: bool = False
    threads: int = 1
    info: Mapping[str, np.ndarray] = field(default_factory=dict)

    def blank(self, *outer: int) -> StepArrays:
        """New arrays for these envs to write their steps into. `outer` adds axes, as for runs."""
        shape = *outer, self.count
        return StepArrays(
            np.zeros((*shape, self.features), np.uint8 if self.uint8 else np.float32),
            np.zeros(shape, OUTCOME),
            {n: np.broadcast_to(each, shape + each.shape).copy() for n, each in self.info.items()},
        )


class SavedEnvs(NamedTuple):
    """The envs `first` up to `last` of a run, saved as whole pickles, states or logs."""

    kind: Literal["pickle", "state", "replay"]
    first: int
    last: int
    content: bytes


class RunEnvs(Protocol):
    """One run's envs as an engine steps them, or the part of them that one process holds.

    An env resets on the step after its episode's last, unless its facts say `resets_at_once`.
    """

    def reset(self, seed: int | None, out: StepArrays) -> None:
        """Start new episodes. The env at position i of its run gets the seed plus i."""

    def step(self, actions: np.ndarray, out: StepArrays) -> None:
        """Step each env once. `actions` are flat, as envs/spaces/actions.py lays them out."""

    def save(self) -> Sequence[SavedEnvs] | None:
        """Their state, for a checkpoint. None where they cannot be saved safely."""

    def close(self) -> None: ...


class OpenEnvs(RunEnvs, Protocol):
    """`RunEnvs` that lie in this process, as a kind of env opens them."""

    @property
    def spaces(self) -> tuple[Any, Any]:
        """The observation space and the action space of one env."""
