"""Estimates how long a new sweep takes, from the command's start to its report."""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from packtune.analysis.display import plural
from packtune.resources.bundles import env_processes
from packtune.resources.costs import START_SECONDS
from packtune.resources.machines.nodes import has_real_gpus, most_cpus
from packtune.resources.machines.speed import slowness_here
from packtune.resources.planner import Plan, Planner, Trial
from packtune.resources.run_time import Phases, TimeModel, steps_of_budget
from packtune.search_spaces.configs import Run
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.searches.base import ExpectedRuns
from packtune.sweeps.searches.registry import SEARCH_METHODS
from packtune.sweeps.tournament.timing import expected_matches, seconds_of_a_match

# On the reference machine: imports and Ray; the ranking; and the handling of a trial and of a run.
_START, _END, _TRIAL, _RUN = 5.0, 1.0, 0.3, 0.02
_TRIP_TO_A_PROCESS = 50e-6
# A search's further batches are taken to be like its first few.
_PLANNED_BATCHES = 8
_UNITS = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}


class WallClock(NamedTuple):
    """A sweep's estimated seconds, or None if they cannot be known, and a sentence that says so."""

    seconds: float | None
    sentence: str


def overhead_seconds(prepared: PreparedSweep, planner: Planner, plan: Plan) -> float:
    """The part of that estimate in which nothing trains: the start, and the ranking."""
    return _Estimator(prepared, planner).overhead(plan)


def estimate_wall_clock(prepared: PreparedSweep, planner: Planner, plan: Plan) -> WallClock:
    """Estimate the time on the planner's nodes, if their cores are as fast as this machine's."""
    spec, estimator = prepared.spec, _Estimator(prepared, planner)
    is_own, limit = not spec.trainer_kind.knows_workload, spec.search.seconds or math.inf
    unlimited = estimator.seconds(plan)
    if (seconds := min(unlimited, limit + _END)) == math.inf:
        reason = "your trainer sets its own pace" if is_own else "nothing limits it"
        return WallClock(None, f"its time cannot be known, since {reason}")
    if spec.search.is_open_ended and seconds < unlimited:
        return WallClock(seconds, f"it takes about {duration(seconds)}, as search.seconds says")
    is_bound = is_own or spec.stop.reward is not None
    remarks = {
        "search.seconds stops it then": seconds < unlimited,
        "less if your trainer ends sooner": is_own,
        "less if runs meet stop.reward": spec.stop.reward is not None,
        "that is a guess, which no run on a GPU has checked": (
            not is_own and any(map(estimator.is_on_gpu, plan.trials))
        ),
        "the env was not timed, since it needs the spec's setup": prepared.needs_setup,
    }
    amount = f"it takes {'up to ' if is_bound else ''}about {duration(seconds)}"
    return WallClock(seconds, "; ".join([amount, *(text for text, on in remarks.items() if on)]))


def duration(seconds: float) -> str:
    """A time to two digits, in the largest unit of which it has two or more."""
    unit = next((name for name, size in _UNITS.items() if seconds >= 2 * size), "second")
    amount = float(f"{seconds / _UNITS[unit]:.2g}")
    return f"{amount} {unit}s" if amount % 1 else plural(int(amount), unit)


@dataclass(frozen=True)
class _Estimator:
    prepared: PreparedSweep
    planner: Planner

    def seconds(self, plan: Plan) -> float:
        """The whole sweep, if `search.seconds` did not stop it. Infinite if nothing else does."""
        spec, runs, checks = self.prepared.spec, self._runs, self.prepared.spec.checks
        expected = list(SEARCH_METHODS[spec.search.method].expected_runs(spec, len(runs)))
        if any(each.times == math.inf for each in expected):
            return math.inf
        start = max(map(self._start, plan.trials))
        seconds = self.overhead(plan) + sum(map(self._of_search, expected))
        finalists = list({run.config.config_id: 0 for run in runs})[: checks.finalists]
        configs = (each for each in self.prepared.configs if each.config_id in finalists)
        held_out = [run for config in configs for run in config.runs(spec.held_out_seeds)]
        seconds += self._together(held_out)
        if spec.self_play:
            entrants = sum(each.runs * each.times for each in expected)
            matches = expected_matches(entrants, len(held_out), len(spec.envs))
            cores = sum(node.cpus for node in self.planner.nodes)
            seconds += matches * seconds_of_a_match(runs[0].config) / cores
        if checks.reruns:
            trained = math.ceil(sum(each.runs * each.part * each.times for each in expected))
            again = [*itertools.islice(itertools.cycle(runs), trained), *held_out]
            seconds += start + self._together(again * checks.reruns)
        return seconds

    def overhead(self, plan: Plan) -> float:
        return (_START + _END) * slowness_here().python + max(map(self._start, plan.trials))

    @cached_property
    def _runs(self) -> list[Run]:
        """The runs of the prepared configs that these nodes can train."""
        skipped = {run.key for run, _ in self._plan(self.prepared.runs).skipped}
        return [run for run in self.prepared.runs if run.key not in skipped]

    def _plan(self, runs: Sequence[Run]) -> Plan:
        return self.planner.plan(list(map(self.prepared.splitter(self.planner, runs).placed, runs)))

    def _of_search(self, expected: ExpectedRuns) -> float:
        runs, count = itertools.cycle(self._runs), expected.runs
        planned = min(math.ceil(len(self._runs) / count), _PLANNED_BATCHES)
        batches = (list(itertools.islice(runs, count)) for _ in range(planned))
        mean = sum(self._together(batch, expected.part) for batch in batches) / planned
        return expected.times * mean

    def _together(self, runs: Sequence[Run], part: float = 1) -> float:
        """The time of runs that are asked for at once, each for this part of its budget."""
        if not runs or not (plan := self._plan(runs)).trials:
            return 0
        ends, computing = [0.0] * len(plan.placements), 0.0
        for trial in plan.trials:
            seconds, cpu_seconds = self._of_trial(trial, part, len(plan.placements))
            heapq.heapreplace(ends, ends[0] + seconds)
            computing += cpu_seconds
        # Trials that reserve a fraction of a core take turns on it.
        return max(*ends, computing / sum(node.cpus for node in self.planner.nodes))

    def is_on_gpu(self, trial: Trial) -> bool:
        return bool(trial.share) and has_real_gpus(self.planner.nodes)

    def _start(self, trial: Trial) -> float:
        """The time until a new process has begun this trial."""
        run = trial.first_run
        on_cpu = run.config.engine.rates(run.params, run.env.facts).start * slowness_here().python
        return max(on_cpu, START_SECONDS["gpu"]) if self.is_on_gpu(trial) else on_cpu

    def _of_trial(self, trial: Trial, part: float, at_once: int) -> tuple[float, float]:
        """A trial's seconds and CPU seconds."""
        spec, run, stack = self.prepared.spec, trial.first_run, len(trial.runs)
        handling = (_TRIAL + stack * _RUN) * slowness_here().python
        if not spec.trainer_kind.knows_workload:
            return handling + part * (spec.stop.seconds or math.inf), 0
        model, batch = TimeModel.measured(run.config), run.params.batch_rows
        steps = steps_of_budget(spec.stop, batch)
        if spec.stop.seconds:
            each = self._of_phases(trial, model, model.iteration(), 1, at_once)[0]
            steps = min(steps, batch * math.ceil(spec.stop.seconds / each))
        if steps == math.inf:
            return math.inf, 0
        steps = batch * math.ceil(part * steps / batch)
        phases = model.training(steps / part).times(part)
        times = [
            self._of_phases(trial, model, phases, steps / batch, at_once),
            (handling, handling),
        ]
        if spec.evaluation:
            # A search that ranks by the evaluation needs one at each pause.
            weight = 1 if spec.ranks_by_evaluation else part
            phases = model.final_evaluation(spec.evaluation).times(weight)
            times.append(self._of_phases(trial, model, phases, 0, at_once))
        seconds, cpu_seconds = map(sum, zip(*times, strict=True))
        return seconds, cpu_seconds

    def _of_phases(
        self, trial: Trial, model: TimeModel, phases: Phases, iterations: float, at_once: int
    ) -> tuple[float, float]:
        """The seconds and CPU seconds of some work, divided among a trial's processes."""
        run, stack = trial.first_run, len(trial.runs)
        params, facts, processes = run.params, run.env.facts, env_processes(run, stack)
        acting, envs, learning = (each.of_stack(stack) for each in phases)
        in_envs = envs * model.timing.cpu_seconds / model.timing.seconds
        runners = max(params.num_env_runners, 1)
        helpers = runners * max(processes, params.num_env_threads)
        waiting = max(envs / helpers, in_envs / (runners * most_cpus(self.planner.nodes)))
        waiting += iterations * params.rollout_length * processes * _TRIP_TO_A_PROCESS
        if not (iterations and self.is_on_gpu(trial)):
            return acting / runners + waiting + learning, acting + in_envs + learning
        cost, cards = self.planner.cost(run), sum(node.gpus for node in self.planner.nodes)
        seconds = (
            iterations * cost.iteration_seconds(stack) * at_once / cost.at_work(at_once, cards)
        )
        # That cost includes torch envs and emulators, and takes all others to be quick.
        return (seconds, 0) if facts.is_torch or facts.threaded else (seconds + waiting, in_envs)
