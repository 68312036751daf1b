"""Keeps a search within `search.seconds`, over all the launches of its sweep."""

import datetime
import math
import time
from collections import Counter
from collections.abc import Sequence, Set
from typing import Any

import psutil

from packtune.output import owns_process
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.spec import Spec
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.tournament.timing import expected_matches

_SPENT, _RAN_OUT = "search_seconds", "ran_out_at"
# Stopping the search's trials and starting others.
HANDOVER_SECONDS = 5.0


def seconds_of_command() -> float:
    """How long a `packtune` command has been running. 0 within a user's own program."""
    return max(time.time() - psutil.Process().create_time(), 0) if owns_process() else 0


def has_run_out(spec: Spec, launches: Sequence[dict[str, Any]]) -> bool:
    """Whether one of these launches has spent all the seconds that the spec gives."""
    return any(each.get(_RAN_OUT, 0) >= (spec.search.seconds or math.inf) for each in launches)


class SearchClock:
    """Says when the search must stop, so that all that follows it still ends in time.

    `launches` are the manifest's, with the one under way last. The clock enters its count there.
    """

    def __init__(
        self, spec: Spec, ledger: Ledger, launches: Sequence[dict[str, Any]], began: float
    ) -> None:
        self._spec, self._ledger, self._entry, self._began = spec, ledger, launches[-1], began
        self._budget, self._before, self._reserve = spec.search.seconds or math.inf, 0.0, 0.0
        for launch in (each for each in launches[:-1] if _SPENT in each):
            if launch[_SPENT] is None:
                launch[_SPENT] = self._seconds_of_killed(launch)
            self._before = launch.get(_RAN_OUT) or self._before + launch[_SPENT]
        self._has_run_out = self.is_closed = False
        """`is_closed` says that the search may start no further trial."""
        self.seconds_of_a_match = 0.0
        """What each match of a tournament adds to the sweep's time, while all cores play."""
        if spec.search.seconds:
            self._entry[_SPENT] = None

    def _seconds_of_killed(self, launch: dict[str, Any]) -> float:
        """Estimate how long a killed launch searched, from the last start or end of any run."""
        start = datetime.datetime.fromisoformat(launch["started"]).timestamp()
        records = self._ledger.records.values()
        return max([start, *(each.ended or each.started or 0 for each in records)]) - start

    @property
    def _spent(self) -> float:
        return self._before + time.monotonic() - self._began

    def restart(self) -> None:
        """Leave out this launch's time so far, which was not the search's."""
        self._began = time.monotonic()

    def is_up(self) -> bool:
        """Whether the search's time is spent. Once true it stays so, even if the reserve falls."""
        self._has_run_out = self._has_run_out or self._spent + self._reserve >= self._budget
        return self._has_run_out

    def is_too_late(self, runs: Sequence[Run], trials: int) -> bool:
        """Whether a trial of these runs should not start. This clock pauses trials instead."""
        return False

    def revise(self, busy: Set[str]) -> None:
        """Estimate anew the time to reserve for the later stages, at the speed so far."""
        spec, checks, records = self._spec, self._spec.checks, self._ledger.records.values()
        if not spec.search.seconds or not (checks.reruns or checks.confirm_seeds or spec.self_play):
            return
        ended = [each for each in records if each.status == "finished" and not each.rerun]
        counts, finished = Counter(each.config_id for each in ended), [each.steps for each in ended]
        configs = sum(count >= spec.runs_of_a_config for count in counts.values())
        if not configs or not sum(finished):
            return
        confirming = min(checks.finalists, configs) * checks.confirm_seeds * len(spec.envs)
        to_confirm = confirming * sum(finished) / len(finished)
        to_rerun = checks.reruns * (sum(finished) + to_confirm)
        to_rerun -= sum(each.steps for each in records if each.rerun)
        speed = sum(each.steps for each in records) / self._spent
        self._reserve = HANDOVER_SECONDS + (to_confirm + max(to_rerun, 0)) / speed
        self._reserve += self._tournament(len(finished), confirming)

    def _tournament(self, entrants: int, held_out: int) -> float:
        return self.seconds_of_a_match * expected_matches(entrants, held_out, len(self._spec.envs))

    def stop(self) -> None:
        """Enter this launch's seconds, as the search ends or is interrupted. Repeats do nothing."""
        if self._entry.get(_SPENT, 0) is None:
            self._entry[_SPENT] = round(time.monotonic() - self._began, 1)
            self._entry |= {_RAN_OUT: self._budget} if self._has_run_out or self.is_closed else {}
