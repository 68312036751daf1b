"""The search of `method: auto`: its keys, its budgets, and the jobs of its rounds."""

import math
from collections.abc import Iterator, Sequence, Set
from typing import Annotated

from pydantic import Field

from packtune.analysis.objectives.registry import training_objective_of
from packtune.errors import BadInput
from packtune.hyperparameters.values import Count, Flag
from packtune.search_spaces.configs import Config, Run
from packtune.search_spaces.expansion import grid_size
from packtune.search_spaces.schema.sections import MAX_RUNS, OR_ONE, Search, Text
from packtune.search_spaces.schema.spec import Spec
from packtune.store.decisions import Round
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.searches.auto.attempts import UNDER_WAY, Attempt, Attempts
from packtune.sweeps.searches.base import ExpectedRuns, Faults, SearchMethod
from packtune.worker.jobs import Cutoffs, Job

# Of a sample's full budget, about this much is spent on it and on repeats together.
_SPENT_FOR_A_SAMPLE = 1.1


class AutoKeys(Search):
    """`steps` is a budget for all its runs together. `batch` is the least size of a round."""

    steps: Count | None = None
    batch: Annotated[Count, Field(le=1000)] = 4
    prune: Flag = True
    learn_from: Annotated[list[Text], Field(max_length=20), OR_ONE] = Field(default_factory=list)

    @property
    def is_open_ended(self) -> bool:
        return not self.samples

    @property
    def first_samples(self) -> int:
        return self.samples or UNDER_WAY * self.batch


class AutoSearch(SearchMethod):
    """Trains a sequence of attempts, which a model of the results so far extends round by round.

    The sequence follows from the spec and the results alone. A budget only says where it ends, and
    a higher one goes on from there. The model needs pandas and scipy, so it is imported late.
    """

    keys, is_adaptive, ends_between_runs = AutoKeys, True, True

    @classmethod
    def spec_faults(cls, spec: Spec, faulty: Set[str]) -> Faults:
        search = AutoKeys.of(spec)
        if not (search.samples or search.steps or search.seconds):
            advice = "as in search: {samples: 32}, {steps: 5_000_000} or {seconds: 600}"
            yield ("search",), f"sampled parameters need a budget for the whole search, {advice}"
        if not (faulty or search.space or any(axis.sampled for axis in spec.params.values())):
            yield ("search", "method"), "auto needs a sampled parameter, or 'space: builtin'"
        if "predicted" in spec.params:
            yield ("params", "predicted"), "auto ranks by a column of that name; choose another"
        if search.steps and "stop" not in faulty:
            if not spec.stop.steps:
                yield ("search", "steps"), "needs stop.steps, the budget of each run"
            elif search.steps < (least := 2 * spec.stop.steps * len(spec.envs)):
                reason = "it is for all runs together, and stop.steps for each"
                yield ("search", "steps"), f"{reason}; two configs take {least:,}"

    @classmethod
    def config_faults(cls, spec: Spec, configs: Sequence[Config]) -> Faults:
        # A stored sweep has kept what it learnt, and needs the other folders no more.
        if (folders := AutoKeys.of(spec).learn_from) and not spec.has_folder:
            from packtune.sweeps.searches.auto.lessons import read_lessons

            try:
                read_lessons(spec, folders)
            except BadInput as error:
                yield from ((("search", "learn_from"), each) for each in error.problems)

    @classmethod
    def runs_at_once(cls, spec: Spec) -> int:
        return UNDER_WAY * AutoKeys.of(spec).batch * grid_size(spec) * len(spec.envs)

    @classmethod
    def expected_runs(cls, spec: Spec, runs: int) -> list[ExpectedRuns]:
        search, count = AutoKeys.of(spec), min(cls.runs_at_once(spec), runs)
        by_samples = _SPENT_FOR_A_SAMPLE * runs if search.samples else math.inf
        by_steps = search.steps / spec.stop.steps if search.steps and spec.stop.steps else math.inf
        return [ExpectedRuns(count, times=min(by_samples, by_steps) / count)]

    def __init__(self, prepared: PreparedSweep, ledger: Ledger) -> None:
        from packtune.sweeps.searches.auto.cutoffs import BarSetter
        from packtune.sweeps.searches.auto.lessons import read_lessons
        from packtune.sweeps.searches.auto.planning import RoundPlanner

        super().__init__(prepared, ledger)
        spec, self._search = self.spec, AutoKeys.of(self.spec)
        stored = {r.index: r for r in Round.read_all(ledger.folder) if isinstance(r, Round)}
        lessons = stored[0].learnt if 0 in stored else read_lessons(spec, self._search.learn_from)
        # One curve cannot stand for several envs, or for a config's worth on a second objective.
        can_prune = spec.stop.steps and not (spec.envs[1:] or spec.second_objective)
        bars = BarSetter(spec, ledger.folder) if can_prune and self._search.prune else None
        self._attempts = Attempts(prepared.space)
        self._planner = RoundPlanner(self._attempts, ledger, lessons, self._search.batch, bars)
        self.first_guess, self._is_exhausted = self._planner.guesses.first, False
        self._unsaved: list[Round] = []
        self._recall(stored)
        begun = (at for at, each in enumerate(self._attempts.all, 1) if self._has_record(each))
        self._asked = self._attempts.all[: max(begun, default=0)]
        self._open = list(self._asked)
        self._spent = 0

    def _has_record(self, attempt: Attempt) -> bool:
        return any(run.key in self.ledger.records for run in attempt.runs)

    def _recall(self, stored: dict[int, Round]) -> None:
        """Take up the stored rounds, and decide a lost one again from the records."""
        attempts, ledger, seeds = self._attempts, self.ledger, self.spec.seeds
        trained = {(r.config_id, r.seed) for r in ledger.records.values() if r.has_result}
        trained = {(name, seed) for name, seed in trained if seed in seeds}
        while stored or trained:
            if not (decided := stored.pop(len(attempts.rounds), None)):
                if not all(
                    ledger.is_done(j) for each in attempts.settled for j in self._jobs(each)
                ):
                    return
                decided = self._planner.following()
                again = {(c.config_id, seed) for _, c, seed in attempts.configs_in(decided)}
                if not (stored or again & trained):
                    return
                self._unsaved.append(decided)
                self.repairs.append(f"{decided.name} was worked out again from the records")
            count = len(attempts.all)
            attempts.add(decided)
            trained -= {(each.config.config_id, each.seed) for each in attempts.all[count:]}

    @property
    def configs(self) -> list[Config]:
        return [each.config for each in self._asked if not each.is_repeat]

    @property
    def run_groups(self) -> list[list[Run]]:
        return [each.runs for each in self._asked]

    def jobs(self, busy: Set[str]) -> list[Job]:
        """The missing jobs of one round, so that an earlier round's trials start first."""
        while self._unsaved:
            self._unsaved.pop().write(self.ledger.folder)
        while not (jobs := list(self._open_jobs(busy))):
            if not (self._ask_for_more() or self._add_round()):
                break
        return jobs

    def _jobs(self, attempt: Attempt) -> list[Job]:
        cutoffs, stored = None, self._attempts.rounds[attempt.round].cutoffs
        if stored and not attempt.is_repeat:
            bars = tuple((int(steps), bar) for steps, bar in stored)
            cutoffs = Cutoffs(
                self.spec.training_column, training_objective_of(self.spec).sign, bars
            )
        return [self.ledger.job(run, cutoffs=cutoffs) for run in attempt.runs]

    def _open_jobs(self, busy: Set[str]) -> Iterator[Job]:
        """Yield the earliest round's jobs that have yet to start. Close the ended attempts."""
        latest, still_open = math.inf, []
        for attempt in self._open:
            idle = [job for job in self._jobs(attempt) if job.run.key not in busy]
            if attempt.round <= latest and (jobs := self.ledger.missing(idle)):
                latest = attempt.round
                yield from jobs
            elif attempt.round <= latest and len(idle) == len(attempt.runs):
                self._spent += sum(self.ledger.steps_spent(job.run) for job in idle)
                continue
            still_open.append(attempt)
        self._open = still_open

    def _ask_for_more(self) -> bool:
        """Open the decided attempts that the budgets allow. Returns whether there were any."""
        before = len(self._asked)
        for attempt in self._attempts.all[before:]:
            if not self._has_room_for(attempt.samples):
                break
            self._asked.append(attempt)
            self._open.append(attempt)
        return len(self._asked) > before

    def _has_room_for(self, samples: int) -> bool:
        """Whether one more attempt, with which the search has this many samples, is in budget."""
        search, spec, envs = self._search, self.spec, len(self.spec.envs)
        if search.steps:
            # Until a run has ended it counts in full, so the order of the ends changes nothing.
            promised = (len(self._open) + 1) * envs * (spec.stop.steps or 0)
            if self._spent + promised > search.steps:
                return False
        runs = len(self._asked) + 1 + (spec.checks.finalists + 1) * spec.checks.confirm_seeds
        is_storable = runs * envs * (1 + spec.checks.reruns) <= MAX_RUNS
        return is_storable and samples <= (search.samples or math.inf)

    def _add_round(self) -> bool:
        """Decide another round, if there is budget for it and its results are in."""
        attempts = self._attempts
        is_waiting = any(each.round <= len(attempts.rounds) - UNDER_WAY for each in self._open)
        has_room = len(self._asked) == len(attempts.all) and self._has_room_for(
            attempts.samples + 1
        )
        if is_waiting or not has_room or self._is_exhausted:
            return False
        decided = self._planner.following()
        # While a round is under way, its results may yet call for further seeds.
        self._is_exhausted = not decided.attempts and len(attempts.settled) == len(attempts.all)
        if not self._is_exhausted:
            decided.write(self.ledger.folder)
            attempts.add(decided)
        return not self._is_exhausted
