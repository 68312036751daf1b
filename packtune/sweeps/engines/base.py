"""The interface between a trial and its engine."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from packtune.analysis.scores import Episode
from packtune.search_spaces.configs import Run
from packtune.sweeps.compilers import keep_torchs_cache
from packtune.sweeps.environment import importing
from packtune.sweeps.envs.source import EnvSource
from packtune.sweeps.stalls import StallWatch

State = dict[str, Any]
"""All of a run that an engine needs to go on, in built-in types and numpy arrays.

Its `exact` says whether going on from it equals never having stopped.
"""


@dataclass(frozen=True)
class Site:
    """Where an engine trains. On a GPU a stack is padded to at least `lanes` runs."""

    env: EnvSource
    share: int = 0
    simulated: bool = False
    lanes: int = 0


@dataclass(frozen=True)
class Progress:
    """One iteration of one run. `steps` and `episodes` are those of this iteration alone."""

    steps: int
    episodes: Sequence[Episode]
    statistics: Mapping[str, float]
    weights: np.ndarray
    frames: Sequence[np.ndarray] = ()
    """The video of this iteration's evaluation."""


@dataclass(frozen=True)
class Broken:
    status: Literal["diverged", "failed"]
    error: str


class Engine(Protocol):
    """Runs are named by their `key`."""

    inexact: set[str]
    """The runs that were resumed without some of their state."""
    notes: list[str]
    """What the user should know of every run."""

    def iterate(self) -> dict[str, Progress | Broken]: ...

    def save(self, key: str) -> State: ...

    def is_movable(self) -> bool:
        """Whether its runs would go on elsewhere exactly, and at little cost."""

    def policy(self, key: str) -> dict[str, np.ndarray]:
        """The weights that a run needs to act, by name."""

    def drop(self, keys: Collection[str]) -> None: ...

    def actors(self) -> list[dict[str, Any]]:
        """`Claim.facts` of each process, in the order of the trial's bundles."""

    def computed_in(self) -> dict[str, Any]:
        """`device`, `stack_size`, `compiled`, `compiler`, `learner_dtype` and `inference_dtype`."""

    def close(self) -> None: ...


def start_engine(
    runs: Sequence[Run], site: Site, saved: Mapping[str, State], watch: StallWatch
) -> Engine:
    """Imports only the engine that is needed: RLlib takes a second."""
    keep_torchs_cache()
    if runs[0].config.engine == "fused":
        with importing():
            from packtune.sweeps.engines.fused.engine import FusedEngine

        return FusedEngine(runs, site, saved, watch)
    with importing():
        from packtune.sweeps.engines.rllib.engine import RLlibEngine

    return RLlibEngine(runs[0], site, saved.get(runs[0].key), watch)
