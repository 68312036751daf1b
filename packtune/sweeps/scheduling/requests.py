"""Turns jobs into the trial requests that Tune starts, at first and again after a fault."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from packtune.cluster.requests import TrialRequest
from packtune.engines.trainer import Allocation
from packtune.resources.bundles import ONE
from packtune.resources.machines.nodes import has_real_gpus
from packtune.resources.planner import Planner, Trial
from packtune.search_spaces.configs import Run, RunEnv
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.scheduling.retries import retries
from packtune.worker.jobs import Job, TrialFault, TrialSpec


@dataclass(frozen=True)
class RequestBuilder:
    """Plans trials for jobs on the cluster as it is now.

    `location` is the sweep folder. `as_workers_find` points an env at the user's uploaded code.
    """

    prepared: PreparedSweep
    planner: Planner
    location: str
    as_workers_find: Callable[[RunEnv], RunEnv]

    @property
    def simulated(self) -> bool:
        return any(node.simulated for node in self.planner.nodes)

    def for_training(self, jobs: Sequence[Job]) -> tuple[list[TrialRequest], list[tuple[Job, str]]]:
        """Pack jobs into trials. Returns them, and each job that cannot run with its reason."""
        by_size: dict[int, dict[str, Job]] = {}
        is_padded = has_real_gpus(self.planner.nodes)
        for job in jobs:
            by_size.setdefault(job.padded_size if is_padded else 0, {})[job.run.key] = job
        requests, skipped = [], []
        for padded_size, group in by_size.items():
            plan = replace(self.planner, padded_size=padded_size).plan(
                [job.run for job in group.values()]
            )
            skipped += [(group[run.key], refusal.reason) for run, refusal in plan.skipped]
            requests += [self._request(t, [group[run.key] for run in t.runs]) for t in plan.trials]
        return requests, skipped

    def for_measuring(self, runs: Sequence[Run]) -> list[TrialRequest]:
        """A short trial that times as many of these runs as fit, unless not even one does.

        It takes a whole card where it may, so that no other trial is in its figures.
        """
        alone = self.planner.packing.model_copy(update={"max_trials": 1})
        trials = replace(self.planner, packing=alone).plan(runs).trials
        stop = self.prepared.spec.stop
        return [self._request(t, [Job(run, stop) for run in t.runs], True) for t in trials[:1]]

    def for_retrying(
        self, request: TrialRequest, jobs: Sequence[Job], fault: TrialFault
    ) -> list[TrialRequest]:
        """The trials that take over after a fault. There are none where the jobs have failed."""
        trial_spec, requests = request.trial_spec, []
        for retry in retries(jobs, trial_spec.allocation.share, fault, trial_spec.recovery.retries):
            trial = self.planner.trial([job.run for job in retry.jobs], retry.share)
            if fault.kind == "death":
                trial = replace(trial, bundles=request.bundles)
            elif not self.planner.occupancy().fits(trial.bundles):
                return []
            requests.append(self._request(trial, retry.jobs))
        return requests

    def _for_workers(self, job: Job) -> Job:
        env = self.as_workers_find(job.run.env)
        return job if env is job.run.env else replace(job, run=replace(job.run, env=env))

    def _request(self, trial: Trial, jobs: Sequence[Job], measure: bool = False) -> TrialRequest:
        spec, asked = self.prepared.spec, self.planner.trial(trial.runs, trial.share).bundles
        if trial.share and has_real_gpus(self.planner.nodes) and not measure:
            # Fix the stack's size, so that a retry of only some of these runs is padded to it.
            jobs = [replace(job, padded_size=max(job.padded_size, len(jobs))) for job in jobs]
        trial_spec = TrialSpec(
            jobs=tuple(map(self._for_workers, jobs)),
            allocation=Allocation(trial.share, self.simulated, jobs[0].padded_size),
            location=self.location,
            recovery=spec.recovery,
            allowance=self.prepared.allowance,
            gpus=sum(bundle.gpus for bundle in asked) / ONE,
            measure=measure,
            tensorboard="tensorboard" in spec.loggers,
            keeps_every_policy=bool(spec.search.seconds),
        )
        return TrialRequest(trial_spec, trial.bundles, spec.packing.accelerator)
