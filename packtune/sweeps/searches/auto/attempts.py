"""The sequence of runs that `method: auto` has decided on, and its form in the sweep folder."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from packtune.analysis.model.beliefs import coordinates_of
from packtune.search_spaces.configs import Config, Run
from packtune.search_spaces.schema.axes import LISTS
from packtune.search_spaces.space import Space
from packtune.store.decisions import Round

UNDER_WAY = 2
"""How many rounds train at once. A round is decided from those this many or more before it, so
the cores have work while it is decided, and the order in which runs end changes nothing."""


class Attempt(NamedTuple):
    """A config on one seed. `samples` counts the distinct samples up to and with this one."""

    round: int
    config: Config
    seed: int
    is_repeat: bool
    samples: int

    @property
    def runs(self) -> list[Run]:
        return self.config.runs([self.seed])


class Attempts:
    """A search's `rounds`, and `all` their attempts in order.

    By config id, `positions` has where each config lies, and `seeds` those that it has had.
    """

    def __init__(self, space: Space) -> None:
        self.space, self.coordinates = space, coordinates_of(space.spec)
        self.rounds: list[Round] = []
        self.all: list[Attempt] = []
        self.positions: dict[str, np.ndarray] = {}
        self.seeds: dict[str, frozenset[int]] = {}
        self._samples: set[str] = set()

    @property
    def samples(self) -> int:
        return len(self._samples)

    @property
    def settled(self) -> list[Attempt]:
        """The attempts from which the next round is decided, once they have all ended."""
        return [each for each in self.all if each.round <= len(self.rounds) - UNDER_WAY]

    def configs_in(self, decided: Round) -> list[tuple[dict[str, Any], Config, int]]:
        """The point, config and seed of each attempt of a round that the spec still has."""
        points = ((self._decoded(each["values"]), each["seed"]) for each in decided.attempts)
        found = ((p, self.space.config(p), seed) for p, seed in points if p)
        return [(p, c, seed) for p, c, seed in found if c and seed in self.space.spec.seeds]

    def add(self, decided: Round) -> None:
        axes = self.space.spec.params
        for point, config, seed in self.configs_in(decided):
            if not (is_repeat := config.config_id in self.seeds):
                self._samples.add(repr([each for n, each in point.items() if axes[n].sampled]))
                self.positions[config.config_id] = self.coordinates.positions([config.as_dict()])[0]
            self.all.append(Attempt(decided.index, config, seed, is_repeat, self.samples))
            self.seeds[config.config_id] = self.seeds.get(config.config_id, frozenset()) | {seed}
        self.rounds.append(decided)

    def encoded(self, point: Mapping[str, Any]) -> dict[str, Any]:
        axes = ((name, self.space.spec.params[name]) for name in self.coordinates.axes)
        return {n: a.values.index(point[n]) if a.form in LISTS else point[n] for n, a in axes}

    def _decoded(self, values: Mapping[str, Any]) -> dict[str, Any] | None:
        if values.keys() != self.coordinates.axes.keys():
            return None
        point = {}
        for name in self.coordinates.axes:
            axis, value = self.space.spec.params[name], values[name]
            if not (value in range(len(axis.values)) if axis.form in LISTS else axis.holds(value)):
                return None
            point[name] = axis.values[int(value)] if axis.form in LISTS else value
        return point
