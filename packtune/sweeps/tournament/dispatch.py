"""Shares a tournament's matches out over Tune trials, one for each core."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from packtune.cluster.requests import TrialRequest
from packtune.engines.trainer import Allocation
from packtune.errors import SweepError
from packtune.resources.bundles import MEMORY_STEP, ONE, Bundle, engine_footprint
from packtune.resources.machines.nodes import with_accelerator
from packtune.store.files.locking import LeaseLost
from packtune.store.tournament import Pairing
from packtune.sweeps.launch import Launch
from packtune.sweeps.scheduling.actor_reuse import IdleActors
from packtune.sweeps.scheduling.trial_queue import TrialQueue
from packtune.sweeps.tournament.organiser import Organiser
from packtune.sweeps.tournament.timing import seconds_of_a_match
from packtune.worker.jobs import MatchesWanted, TrialFault, TrialSpec

# A trial takes about this long to start, so one with less to do would not pay.
_LEAST_SECONDS = 1.0


def cores_for_matches(launch: Launch) -> int:
    cores = max(sum(int(node.cpus) for node in launch.cluster.nodes()), 1)
    return min(cores, launch.prepared.spec.packing.max_trials or cores)


class MatchDispatcher:
    """The `TrialSource` that plays the matches which an `Organiser` asks for, round by round.

    `failure` says why the tournament cannot be played to its end. `error` ends the whole launch.
    """

    def __init__(self, launch: Launch, organiser: Organiser) -> None:
        self._launch, self._organiser, self._spec = launch, organiser, launch.prepared.spec
        self._nodes = with_accelerator(launch.cluster.nodes(), self._spec.packing.accelerator)
        self._queue, self._idle = TrialQueue(self._nodes, self._spec.packing), IdleActors()
        self._pending: set[str] = set()
        self._deaths: Counter[Pairing] = Counter()
        self.failure: str | None = None
        self.error: SweepError | None = None
        self._asked = self._played = 0
        self._next_round()

    @property
    def halted(self) -> bool:
        return self._launch.interruption.requested or bool(self.error or self.failure)

    @property
    def finished(self) -> bool:
        return self.halted or self._queue.idle

    def _next_round(self) -> None:
        cores = cores_for_matches(self._launch)
        for wanted in self._organiser.next_matches():
            pairings, run = wanted.pairings, wanted.runs[wanted.pairings[0].first]
            worthwhile = int(len(pairings) * seconds_of_a_match(run.config) / _LEAST_SECONDS)
            size = math.ceil(len(pairings) / max(min(cores, worthwhile), 1))
            for first in range(0, len(pairings), size):
                self._queue.add(self._request(wanted.only(pairings[first : first + size])))
            self._asked += len(pairings)

    def _request(self, wanted: MatchesWanted) -> TrialRequest:
        """A trial with one core. It has a GPU only if the env cannot do without."""
        launch, share = self._launch, ONE if wanted.env.facts.needs_gpu else 0
        process = engine_footprint(next(iter(wanted.runs.values()))).process
        bundle = Bundle("main", ONE, share, math.ceil(process / MEMORY_STEP) * MEMORY_STEP)
        found = launch.cluster.as_workers_find
        runs = {name: replace(run, env=found(run.env)) for name, run in wanted.runs.items()}
        trial_spec = TrialSpec(
            jobs=(),
            allocation=Allocation(share, any(node.simulated for node in self._nodes)),
            location=launch.ledger.folder.location,
            recovery=self._spec.recovery,
            allowance=0,
            gpus=share / ONE,
            mask=launch.ledger.folder.mask,
            matches=wanted._replace(env=found(wanted.env), runs=runs),
        )
        return TrialRequest(trial_spec, (bundle,), self._spec.packing.accelerator)

    def admit(self, trial_id: str) -> TrialRequest | None:
        if request := self._queue.admit(trial_id):
            self._pending.add(trial_id)
        elif not self._queue.admitted:
            self.tick()  # Tune takes no steps while it has no trial.
        return request

    def started(self, trial_id: str) -> None:
        self._idle.note_a_start()
        self._pending.discard(trial_id)

    def reported(self, trial_id: str, report: dict[str, Any]) -> None:
        if trial_id not in self._queue.admitted:
            return  # Tune shows a trial's last result once more.
        self._played += len(report["matches"])
        self.failure = self.failure or report["failure"]
        try:
            self._organiser.add(report["matches"])
        except SweepError as error:
            self.error = self.error or error

    def should_divide(self, trial_id: str) -> bool:
        return False

    def ended(self, trial_id: str, fault: TrialFault | None) -> None:
        self._pending.discard(trial_id)
        if trial_id not in self._queue.admitted:
            return
        request = self._queue.release(trial_id)
        if fault:
            self._launch.raise_if_ray_died()
            self._retry(request, fault)
        else:
            self._idle.add(trial_id, request.bundles)
        try:
            if self._queue.idle and not self.halted:
                self._next_round()
        except SweepError as error:
            self.error = self.error or error

    def _retry(self, request: TrialRequest, fault: TrialFault) -> None:
        """Queue the matches that a lost trial had not reported, unless it is lost too often."""
        assert request.trial_spec.matches
        left = self._organiser.unplayed(request.trial_spec.matches)
        if not left.pairings or self.halted:
            return
        message = self._launch.ledger.folder.mask.text(fault.message)
        self._deaths[left.pairings[0]] += 1
        if fault.kind == "storage":
            self.error = SweepError(message)
        elif fault.kind == "error" or self._deaths[left.pairings[0]] > self._spec.recovery.retries:
            self.failure = message
        else:
            self._launch.progress.say(f"a trial stopped: {message}; retrying")
            self._queue.add(replace(request, trial_spec=replace(request.trial_spec, matches=left)))

    def should_end(self, trial_id: str) -> bool:
        """A trial that has played its matches keeps its actor for the next round's."""
        waiting = [self._queue.admitted[each].bundles for each in self._pending]
        return self.finished or self._idle.release(trial_id, waiting)

    def tick(self) -> None:
        self._launch.raise_if_ray_died()
        try:
            self._launch.lease.confirm()
        except LeaseLost as error:
            self.error = error
        except SweepError:
            pass  # The folder cannot be read just now. A write that needs it will say so.
        tally = f"tournament: {self._played:,} of {self._asked:,} matches"
        self._launch.progress.show(len(self._queue.admitted), lambda: [tally, *self._queue.waits()])
