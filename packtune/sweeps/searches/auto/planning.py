"""Decides the next round of `method: auto`, from the spec and the settled results alone."""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from packtune.analysis.model.beliefs import Belief, geometry_of, one_thread, results_of
from packtune.analysis.objectives.registry import second_objective_of
from packtune.hyperparameters.parameter import PASSED_PREFIXES, Role
from packtune.resources.run_time import RunTime, modelled_time
from packtune.search_spaces.configs import Config
from packtune.search_spaces.expansion import draw_limit, grid_points, sample_near
from packtune.store.decisions import Round
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.searches.auto.attempts import UNDER_WAY, Attempt, Attempts
from packtune.sweeps.searches.auto.cutoffs import BarSetter
from packtune.sweeps.searches.auto.guesses import guesses_for
from packtune.sweeps.searches.auto.lessons import Lessons, lesson_results
from packtune.sweeps.searches.auto.opening import opening
from packtune.sweeps.searches.auto.proposals import Proposer

# A round is at least this part of all before it, so a long search uses more cores and thinks less.
_GROWTH, _FULL_GROWN = 1 / 8, 256
# Any number serves for prices where the budget is not in steps.
_SOME_STEPS = 100_000


class RoundPlanner:
    """Decides the rounds that follow `attempts`. Without `bars`, no run is pruned."""

    def __init__(
        self,
        attempts: Attempts,
        ledger: Ledger,
        lessons: Lessons,
        batch: int,
        bars: BarSetter | None,
    ) -> None:
        self._attempts, self._ledger, self._lessons = attempts, ledger, lessons
        self._spec, self._batch, self._bars = attempts.space.spec, batch, bars
        self.guesses = guesses_for(attempts.space, lessons.get("winners", []))
        self._geometry = geometry_of(self._spec, self.guesses.first)
        self._prices: dict[str, RunTime] = {}

    def following(self) -> Round:
        """The next round. It has no attempts if the space has nothing left to try."""
        attempts, seed, index = self._attempts, self._spec.search.seed, len(self._attempts.rounds)
        finished = list(filter(self._has_finished, settled := attempts.settled))
        repeatable = {each.config.config_id for each in finished}
        repeatable -= {each.config.config_id for each in settled if not self._has_finished(each)}
        size = max(self._batch, min(int(_GROWTH * attempts.samples), _FULL_GROWN))
        draft, random = _Draft(attempts, repeatable, size), np.random.default_rng([seed, index])
        draft.add_new(self.guesses.samples)
        bars = self._propose(draft, finished, random) if draft.room else []
        if bars is None:
            count = max(UNDER_WAY * self._batch - len(self.guesses.samples), 0)
            # Each round goes on through the same opening.
            positions = opening(self._geometry, count, np.random.default_rng([seed]))
            draft.add_new(map(attempts.coordinates.values, positions))
        draws = random.random((draw_limit(self._spec), len(self._geometry.guess)))
        draft.add_new(map(attempts.coordinates.values, draws))
        return Round(index, draft.entries, bars or [], {} if index else self._lessons)

    def _has_finished(self, attempt: Attempt) -> bool:
        records = (self._ledger.records[run.key] for run in attempt.runs)
        return all(each.status == "finished" and not each.ended_early for each in records)

    def _propose(
        self, draft: "_Draft", finished: Sequence[Attempt], random: np.random.Generator
    ) -> list[list[float]] | None:
        """Let the model fill a round, and return its cutoffs. None if there are no results yet."""
        attempts, spec, settled = self._attempts, self._spec, self._attempts.settled
        runs = [run for each in settled for run in each.runs]
        columns = self._ledger.columns(runs) if runs else {}
        results = results_of(spec, columns, attempts.positions) if runs else []
        if not (everything := results + lesson_results(self._lessons)):
            return None
        tried, pending = (
            self._positions(each) for each in (finished, attempts.all[len(settled) :])
        )
        pending = np.vstack([pending, attempts.coordinates.positions(draft.points)])
        # The user's own guesses are never pruned.
        prunes = self._bars if finished and not draft.points else None
        with one_thread():
            first, second = Belief(everything, self._geometry), None
            if results and (objective := second_objective_of(spec)):
                found = results_of(spec, columns, attempts.positions, objective)
                second = Belief(found, self._geometry._replace(guess=self._geometry.guess * np.nan))
            proposer = Proposer(attempts.coordinates, first, second, tried, pending, random)
            proposer.fill(draft.room, draft.add_at, self._price)
            return prunes.bars(finished, first.process.predict(tried)[0]) if prunes else []

    def _positions(self, attempts: Sequence[Attempt]) -> np.ndarray:
        rows = [self._attempts.positions[each.config.config_id] for each in attempts]
        return np.reshape(rows, (len(rows), len(self._geometry.guess)))

    def _price(self, position: np.ndarray) -> tuple[Hashable, RunTime]:
        """The shape at a position, and the modelled time of a run that has it."""
        spec, values = self._spec, self._attempts.coordinates.values(position)
        if not spec.trainer_kind.knows_workload:
            return None, RunTime(0, 1)
        kind = spec.class_of(values.get("algorithm", spec.algorithm))
        own = {n: n if n.startswith(PASSED_PREFIXES) else n.rpartition(".")[2] for n in values}
        shape = {n: v for n, v in values.items() if kind.role(own[n]) != Role.NUMBER}
        # Another setting of the env would need another look at it.
        priced = {n: each for n, each in shape.items() if not n.startswith(PASSED_PREFIXES)}
        if (key := repr(priced)) not in self._prices:
            point = sample_near(spec, {}) | next(grid_points(spec)) | priced
            config = self._attempts.space.without(frozenset(), excludes=False).config(point)
            assert config
            steps = spec.stop.steps or _SOME_STEPS
            time = modelled_time(config, steps) if not config.refusals else RunTime(0, math.inf)
            self._prices[key] = time
        return repr(shape), self._prices[key]


class _Draft:
    """A round while it is being filled. It has `room` for so many more samples or repeats."""

    def __init__(self, attempts: Attempts, repeatable: Set[str], room: int) -> None:
        self._attempts, self._repeatable, self.room = attempts, repeatable, room
        self._space, self._seeds = attempts.space, attempts.seeds.copy()
        self._offered: set[str] = set()
        self.points: list[Mapping[str, Any]] = []
        self.entries: list[dict[str, Any]] = []

    def _unused_seed(self, config: Config) -> int | None:
        used = self._seeds.get(config.config_id, ())
        return next((seed for seed in self._space.spec.seeds if seed not in used), None)

    def _add(self, point: Mapping[str, Any], config: Config) -> None:
        seed = self._unused_seed(config)
        assert seed is not None
        self.entries.append({"values": self._attempts.encoded(point), "seed": seed})
        self.points.append(point)
        self._seeds[config.config_id] = self._seeds.get(config.config_id, frozenset()) | {seed}

    def add_new(self, samples: Iterable[Mapping[str, Any]]) -> None:
        """While there is room, add the configs of each sample that are new and can be trained."""
        for sample in itertools.takewhile(lambda _: self.room, samples):
            if repr(sample) in self._offered:
                continue
            self._offered.add(repr(sample))
            before = len(self.entries)
            for point in ({**sample, **each} for each in grid_points(self._space.spec)):
                config = self._space.config(point)
                if config and not config.refusals and config.config_id not in self._seeds:
                    self._add(point, config)
            self.room -= len(self.entries) > before

    def add_at(self, position: np.ndarray) -> bool:
        """Add a new sample, or a further seed of a config whose runs have all gone well."""
        point, room = self._attempts.coordinates.values(position), self.room
        if not (config := self._space.config(point)):
            return False
        if config.config_id not in self._seeds:
            self.add_new([point])
        elif config.config_id in self._repeatable and self._unused_seed(config) is not None:
            self._add(point, config)
            self.room -= 1
        return self.room < room
