"""Ends a search on time by starting no trial that cannot finish, so that no training is lost."""

import math
import statistics
from collections import deque
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from packtune.resources.run_time import RunTime, expected_time
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.spec import Spec
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.search_clock import HANDOVER_SECONDS, SearchClock

# Ranking the configs twice, stopping Ray, and the report.
_END_SECONDS = 3.0
# Trials are stopped only if the sweep would else overrun by this part, and the cost of stopping.
_SLACK = 0.03
_RECENT = 8


class _Trial(NamedTuple):
    runs: Sequence[Run]
    began: float


class Timetable(SearchClock):
    """A `SearchClock` that foresees when each trial, and then the confirmation, will end.

    It scales the modelled time of a trial by how long the last ones really took. The finalists are
    not known yet, so they are taken to be like the costlier of the latest configs.
    """

    def __init__(
        self, spec: Spec, ledger: Ledger, launches: Sequence[dict[str, Any]], began: float
    ) -> None:
        super().__init__(spec, ledger, launches, began)
        self._running: list[_Trial] = []
        self._finished = {r.config_id for r in ledger.records.values() if r.status == "finished"}
        self._slots, self._steps, self._trained = 1, 0, 0.0
        self._ratios: deque[float] = deque(maxlen=_RECENT)
        self._latest: deque[Run] = deque(maxlen=_RECENT)

    def _time(self, run: Run, steps: int) -> RunTime:
        is_modelled = self._spec.trainer_kind.knows_workload
        return expected_time(run.config, steps) if is_modelled else RunTime(0, steps)

    def _modelled(self, runs: Sequence[Run], steps: Sequence[int]) -> float:
        times = list(map(self._time, runs, steps))
        return max(each.shared for each in times) + sum(each.each for each in times)

    def _seconds(self, runs: Sequence[Run]) -> float:
        """How long one trial of these runs will take."""
        return statistics.median(self._ratios) * self._modelled(runs, [self._steps] * len(runs))

    def revise(self, busy: Set[str]) -> None:
        ended = [t for t in self._running if not any(run.key in busy for run in t.runs)]
        self._running = [trial for trial in self._running if trial not in ended]
        for runs, _ in ended:
            records = [r for run in runs if (r := self._ledger.records.get(run.key))]
            finished = [each.steps for each in records if each.status == "finished"]
            if not finished or len(records) < len(runs):
                continue
            seconds = max(r.ended or 0 for r in records) - min(r.started or 0 for r in records)
            self._ratios.append(seconds / self._modelled(runs, [max(r.steps, 1) for r in records]))
            self._steps = min(max(self._steps, *finished, 1), self._spec.stop.steps or 2**62)
            self._trained += seconds
            self._finished |= {each.config_id for each in records if each.status == "finished"}
        if self._ratios and self._before < self._budget:
            slack = HANDOVER_SECONDS + _SLACK * self._budget
            # Once the search is closed, the baseline's held-out seeds are under way.
            configs = min(self._spec.checks.finalists + 1, len(self._finished)) - self.is_closed
            self._reserve = self._confirmation(configs) + self._games() - slack

    def _confirmation(self, configs: int) -> float:
        """The seconds in which all cores train so many configs on the held-out seeds."""
        count = configs * self._spec.checks.confirm_seeds * len(self._spec.envs)
        if not count:
            return 0
        times = sorted(
            self._on_one_core(run, math.ceil(count / self._slots)) for run in self._latest
        )
        return statistics.median(self._ratios) * times[len(times) * 2 // 3]

    def _games(self, further: int = 0) -> float:
        """The seconds of the tournament, if the search's runs so far and some `further` finish."""
        if not self.seconds_of_a_match:
            return 0
        spec, records = self._spec, self._ledger.records.values()
        finished = sum(each.status == "finished" and each.seed in spec.seeds for each in records)
        entrants = finished + sum(len(each.runs) for each in self._running) + further
        held_out = (spec.checks.finalists + 1) * spec.checks.confirm_seeds * len(spec.envs)
        return HANDOVER_SECONDS + self._tournament(entrants, held_out)

    def _on_one_core(self, run: Run, count: int) -> float:
        most = (self._spec.planned_packing.max_stack or count) if run.config.stacks else 1
        time = self._time(run, self._steps)
        return math.ceil(count / most) * time.shared + count * time.each

    def is_too_late(self, runs: Sequence[Run], trials: int) -> bool:
        records = [self._ledger.records.get(run.key) for run in runs]
        if not self._spec.search.seconds or any(r and r.iterations for r in records):
            return False
        self._slots = max(self._slots, trials)
        self._latest.extend(runs)
        trial = _Trial(runs, self._spent)
        self.is_closed = self.is_closed or (bool(self._ratios) and self._end(trial) > self._budget)
        self._running += [] if self.is_closed else [trial]
        return self.is_closed

    def _end(self, added: _Trial) -> float:
        """When the sweep would end, if this trial were the search's last."""
        checks, now = self._spec.checks, self._spent
        left = [max(t.began + self._seconds(t.runs) - now, 0) for t in [*self._running, added]]
        # The baseline's held-out seeds fill the cores on which the search ends first.
        after_the_last = max(left) + self._confirmation(checks.finalists)
        confirming = self._confirmation(checks.finalists + 1)
        seconds = max(after_the_last, sum(left) / self._slots + confirming)
        again = (self._trained + sum(left)) / self._slots + confirming
        reruns = HANDOVER_SECONDS + checks.reruns * again if checks.reruns else 0
        return now + seconds + self._games(len(added.runs)) + reruns + _END_SECONDS
