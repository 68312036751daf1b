"""Decides how a trial's unfinished runs are retried when it dies or runs out of memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from packtune.resources.bundles import ONE
from packtune.worker.jobs import Job, TrialFault, halves


@dataclass(frozen=True)
class Retry:
    """One new trial: its jobs, and its GPU share in units of 1 / ONE."""

    jobs: tuple[Job, ...]
    share: int


def retries(jobs: Sequence[Job], share: int, fault: TrialFault, allowed: int) -> list[Retry]:
    """The trials that replace one that ended in a fault. With none, its runs have failed.

    `allowed` is `recovery.retries`. It limits a lone run's deaths, and 0 turns all retries off.
    """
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
