"""The stages of a sweep: what its stored runs lack, the search, the finalists and the reruns."""

import itertools
import time
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Literal

from packtune.analysis.checks.verdicts import neighbours_of, not_comparable, why_stack_is_gone
from packtune.analysis.measures import BROKEN
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.sections import Stop
from packtune.store.runs.records import RunRecord
from packtune.store.runs.scores import has_stopped
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.search_clock import SearchClock
from packtune.sweeps.searches.registry import search_for
from packtune.worker.jobs import Job


class Stages:
    """Gives the driver a sweep's jobs, stage by stage. Only the search is on the `clock`."""

    def __init__(
        self, prepared: PreparedSweep, ledger: Ledger, clock: SearchClock | None = None
    ) -> None:
        self._spec, self._ledger = prepared.spec, ledger
        self._clock = clock or SearchClock(self._spec, ledger, [{}], time.monotonic())
        self._search = search_for(prepared, ledger)
        self.repairs, self.first_guess = self._search.repairs, self._search.first_guess
        self._stage: Literal["new", "catching up", "searching", "searched", "confirming"] = "new"
        self.may_confirm = not self._spec.self_play
        """Whether the search's ranking is final once it ends. A tournament must come first."""
        self._was_cut_short = False
        self._confirming_early: set[str] | None = None

    @property
    def runs(self) -> list[Run]:
        """The runs that the search has asked for so far, or has begun if its time ran out."""
        runs = itertools.chain.from_iterable(self._search.run_groups)
        return [run for run in runs if not self._was_cut_short or run.key in self._ledger.records]

    @property
    def stored_runs(self) -> list[Run]:
        """The search's runs, and the held-out runs that have been trained."""
        configs, seeds = self._search.configs, self._spec.held_out_seeds
        held_out = (run for config in configs for run in config.runs(seeds))
        return self.runs + [run for run in held_out if run.key in self._ledger.records]

    def next_jobs(self, busy: Set[str]) -> list[Job]:
        """The jobs to start now, given the keys of the busy runs. Empty while `is_out_of_time`."""
        if self._stage == "new":
            jobs = self._catching_up()
            self._stage = "catching up" if jobs else "searching"
            if jobs:
                return jobs
        if self._stage == "catching up" and not busy:
            self._stage = "searching"
            self._clock.restart()
        if self._stage == "searching":
            self._clock.revise(busy)
            if self._clock.is_up():
                return []
            if self._clock.is_closed:
                if busy - (self._confirming_early or set()):
                    return self._baseline_jobs()
                self.pause_search()
            elif (jobs := self._search.jobs(busy)) or busy:
                return jobs
            else:
                self._end_search()
        if self._stage == "searched" and self.may_confirm:
            self._stage = "confirming"
            return self._confirming(busy) if self._spec.held_out_seeds else []
        return []

    def is_too_late(self, jobs: Sequence[Job], trials: int) -> bool:
        """Whether the time left rules out starting these jobs, as one of so many trials at once."""
        is_searched = self._stage == "searching" and jobs[0].run.seed in self._spec.seeds
        return is_searched and self._clock.is_too_late([job.run for job in jobs], trials)

    def _baseline_jobs(self) -> list[Job]:
        """The baseline's held-out jobs, for the cores that the search's last trials leave idle."""
        if self._confirming_early is not None:
            return []
        name, records = self.first_guess and self.first_guess.baseline, self._ledger.records
        own = [run for run in self.runs if run.config.config_id == name]
        is_sound = all(r.key not in records or records[r.key].status not in BROKEN for r in own)
        configs = (each for each in self._search.configs if each.config_id == name and is_sound)
        runs = [run for config in configs for run in config.runs(self._spec.held_out_seeds)]
        self._confirming_early = {run.key for run in runs}
        return self._ledger.missing(map(self._ledger.job, runs))

    def _catching_up(self) -> list[Job]:
        """The jobs that finished runs still need: an extension, or a final evaluation."""
        records, jobs = self._ledger.records, []
        for run in self.runs if self._ledger.extensions or self._spec.evaluation else ():
            record = records.get(run.key)
            if record and has_stopped(self._spec.stop, record):
                job = self._ledger.job(run)
                jobs += [job] if job.is_on_course(record) else []
        return self._ledger.missing(jobs)

    def is_out_of_time(self) -> bool:
        return self._stage == "searching" and self._clock.is_up()

    def _end_search(self) -> None:
        self._stage = "searched"
        self._clock.stop()

    def pause_search(self) -> None:
        """After the search's time has run out, record its unfinished runs as paused.

        Call this once its trials have stopped. Groups of runs that never began are forgotten.
        """
        ledger = self._ledger
        for runs in self._search.run_groups:
            records = [ledger.records.get(run.key) for run in runs]
            has_begun = any(r and (r.iterations or r.status != "running") for r in records)
            for run, record in zip(runs, records, strict=True):
                if record and not has_begun:
                    ledger.forget(run.key)
                elif has_begun and not (record and self._has_ended(record)):
                    ledger.settle(run, status="paused")
        self._was_cut_short = True
        self._end_search()

    def _has_ended(self, record: RunRecord) -> bool:
        """Whether a run needs no more training. A finished one does, if its budget has grown."""
        if record.status == "finished":
            return has_stopped(self._spec.stop, record)
        return record.status != "running"

    def _confirming(self, busy: Set[str]) -> list[Job]:
        """The jobs that train the finalists on held-out seeds."""
        jobs = list(map(self._ledger.job, self._held_out_runs()))
        wanted = {job.run.key for job in jobs} | busy
        for run in self.stored_runs:
            record = self._ledger.records.get(run.key)
            if record and record.status == "running" and run.key not in wanted:
                self._ledger.settle(run, ["its config is no longer a finalist"], status="pruned")
        return self._ledger.missing(job for job in jobs if job.run.key not in busy)

    def _held_out_runs(self) -> list[Run]:
        from packtune.analysis.ranking.configs import finalists
        from packtune.analysis.results.loading import load_results

        results = load_results(self._ledger.folder.location)
        ranked = results.configs[finalists(results.spec, results.configs)]
        chosen = set(ranked["config_id"][ranked["status"] == "finished"])
        configs = [config for config in self._search.configs if config.config_id in chosen]
        return [run for config in configs for run in config.runs(self._spec.held_out_seeds)]

    def reruns(self, runs: Iterable[Run], numbers: Sequence[int]) -> list[Job]:
        """The missing reruns of these runs. Each takes as many iterations as its original took."""
        jobs, stacks = [], dict[tuple[str, ...], Run]()
        for run in runs:
            original = self._ledger.records.get(run.key)
            if not original or original.status != "finished":
                continue
            if not_comparable(run.params.algorithm, original.conditions, original.resumed):
                continue
            if run.env.facts.simulation:
                stacks[neighbours_of(original.conditions) or (run.run_id,)] = run
            else:
                jobs += [self._rerun(run, number) for number in numbers]
        return self._ledger.missing(jobs + self._reruns_of_stacks(stacks, numbers))

    def _rerun(self, run: Run, number: int) -> Job:
        original = self._ledger.records[run.key]
        stop = Stop(iterations=original.iterations, window=self._spec.stop.window)
        padded_size = original.conditions.get("stack_size") or 0
        return self._ledger.job(replace(run, rerun=number), stop=stop, padded_size=padded_size)

    def _reruns_of_stacks(
        self, stacks: Mapping[tuple[str, ...], Run], numbers: Sequence[int]
    ) -> list[Job]:
        """Runs that shared a simulator repeat only together. `stacks` has one run of each stack."""
        ledger, jobs = self._ledger, list[Job]()
        runs = {run.run_id: run for run in self.stored_runs if run.key in ledger.records}
        records = {run_id: ledger.records[run.key] for run_id, run in runs.items()}
        known = {run_id: (r.status, r.resumed, r.conditions) for run_id, r in records.items()}
        for (stack, run), number in itertools.product(stacks.items(), numbers):
            if why_stack_is_gone(ledger.records[run.key].conditions, known):
                continue
            again = [self._rerun(replace(runs[each], stack=stack), number) for each in stack]
            if stack[1:] and not all(map(ledger.is_done, again)):
                for job in again:
                    ledger.forget(job.run.key)
            jobs += again
        return jobs
