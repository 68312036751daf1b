"""The stages of a sweep: the search, then its finalists on fresh seeds, then the reruns."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import replace

from packtune.analysis.verdicts import not_comparable
from packtune.search_spaces.configs import Run
from packtune.search_spaces.spec import Stop
from packtune.sweeps.ledger import Ledger
from packtune.sweeps.prepared import PreparedSweep
from packtune.sweeps.searches.registry import search_for
from packtune.worker.jobs import Job


class Stages:
    """Gives the driver a sweep's jobs, stage by stage."""

    def __init__(self, prepared: PreparedSweep, ledger: Ledger) -> None:
        self._spec, self._ledger = prepared.spec, ledger
        self._search = search_for(prepared, ledger)
        self.repairs = self._search.repairs
        self._nothing_left_to_confirm = not self._spec.held_out_seeds

    @property
    def runs(self) -> list[Run]:
        """The runs that the search has asked for so far."""
        return [run for config in self._search.configs for run in config.runs(self._spec.seeds)]

    @property
    def stored_runs(self) -> list[Run]:
        """The search's runs, and the held-out runs that have been trained."""
        configs, seeds = self._search.configs, self._spec.held_out_seeds
        held_out = (run for config in configs for run in config.runs(seeds))
        return self.runs + [run for run in held_out if run.key in self._ledger.records]

    def next_jobs(self, busy: Set[str]) -> list[Job]:
        """The sweep's `JobSource`: the search's jobs, then the finalists on held-out seeds."""
        jobs = self._search.jobs(busy)
        if jobs or busy or self._nothing_left_to_confirm:
            return jobs
        self._nothing_left_to_confirm = True
        jobs = [Job(run, self._spec.stop) for run in self._held_out_runs()]
        wanted = {job.run.key for job in jobs}
        for run in self.stored_runs:
            record = self._ledger.records.get(run.key)
            if record and record.status == "running" and run.key not in wanted:
                self._ledger.settle(run, ["its config is no longer a finalist"], status="pruned")
        return self._ledger.missing(jobs)

    def _held_out_runs(self) -> list[Run]:
        from packtune.analysis.sweep import load

        ranked = load(self._ledger.folder.location).configs
        ranked = ranked[ranked["search_rank"] <= self._spec.checks.finalists]
        finalists = set(ranked["config_id"][ranked["status"] == "finished"])
        configs = [config for config in self._search.configs if config.config_id in finalists]
        return [run for config in configs for run in config.runs(self._spec.held_out_seeds)]

    def reruns(self, runs: Iterable[Run], numbers: Sequence[int]) -> list[Job]:
        """The missing reruns of these runs. Each takes as many iterations as its original took."""
        jobs = []
        for run in runs:
            original = self._ledger.records.get(run.key)
            if not original or original.status != "finished":
                continue
            if not not_comparable(self._spec.algorithm, original):
                stop = Stop(iterations=original.iterations, window=self._spec.stop.window)
                padded_size = original.replay.get("stack_size") or 0
                jobs += [Job(replace(run, rerun=n), stop, padded_size=padded_size) for n in numbers]
        return self._ledger.missing(jobs)
