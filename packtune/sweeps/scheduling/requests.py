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
from packtune.worker.jobs import Job, TrialFault, TrialSpec, halves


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


@dataclass(frozen=True)
class Retry:
    """One new trial: its jobs, and its GPU share in units of 1 / ONE."""

    jobs: tuple[Job, ...]
    share: int


def retries(jobs: Sequence[Job], share: int, fault: TrialFault, allowed: int) -> list[Retry]:
    """The trials that replace one that ended in a fault. With none, its runs have failed."""
    if not jobs or not allowed or fault.kind not in ("memory", "eviction", "death"):
        return []
    stacked = len(jobs) > 1 or jobs[0].padded_size > 1
    # A larger share frees no host memory, and the worker that Ray evicts may be a bystander.
    if fault.kind == "death" or (fault.kind == "eviction" and not stacked):
        deaths = max(job.deaths for job in jobs) + 1
        again = _with_notes(jobs, "retried after its worker died", deaths=deaths)
        if len(jobs) == 1:
            return [Retry(again, share)] if deaths <= allowed else []
        if deaths == 1:
            return [Retry(again, share)]
        # A second death points at a run and not at the machine: halve until that run is alone.
        return _halves(_with_notes(again, deaths=1), share)
    if stacked:
        size = max(len(jobs), jobs[0].padded_size)
        note = f"ran out of memory in a stack of {size}; retried in halves"
        return _halves(_with_notes(jobs, note, padded_size=0), share)
    config = jobs[0].run.config
    runner_share = config.params.num_gpus_per_env_runner
    shares = {"num_gpus": share / ONE, "num_gpus_per_env_runner": runner_share}
    doubled = {name: min(2 * value, 1.0) for name, value in shares.items() if 0 < value < 1}
    if not doubled:
        return []
    changes = ", ".join(f"{name} {shares[name]:g} -> {new:g}" for name, new in doubled.items())
    runner_share = doubled.get("num_gpus_per_env_runner", runner_share)
    config = replace(config, params=config.params.replace(num_gpus_per_env_runner=runner_share))
    run = replace(jobs[0].run, config=config)
    again = _with_notes(jobs, f"ran out of memory; retried with {changes}", run=run)
    return [Retry(again, min(2 * share, ONE) if share < ONE else share)]


def _with_notes(jobs: Sequence[Job], *notes: str, **changes: object) -> tuple[Job, ...]:
    return tuple(replace(job, notes=job.notes + notes, **changes) for job in jobs)  # type: ignore[arg-type]


def _halves(jobs: tuple[Job, ...], share: int) -> list[Retry]:
    return [Retry(half, share) for half in halves(jobs)]
