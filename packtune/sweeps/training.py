"""Trains the runs of one trial, and keeps their records and checkpoints. Needs no Ray."""

import math
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from packtune.analysis.folder import Folder
from packtune.analysis.records import RunRecord, Status
from packtune.analysis.scores import Scoreboard, has_stopped
from packtune.resources.bundles import ONE
from packtune.resources.cards import card_load
from packtune.sweeps.checkpoints import Checkpoint, checkpoint_name, read_checkpoint
from packtune.sweeps.engines.base import Broken, Engine, Progress, start_engine
from packtune.sweeps.envs.flat import EnvFailure, EnvNotFinite
from packtune.sweeps.jobs import Job, Order
from packtune.sweeps.provenance import env_code_hash, processor, versions
from packtune.sweeps.stalls import StallWatch

_PROCESS = uuid.uuid4().hex[:8]
RECORD_SECONDS = 2.0
# Writing may take at most one part in this many of a trial's time.
_WRITE_RATIO = 20
# A run that goes on under other values of these has no uninterrupted twin.
_ARITHMETIC = ("torch", "instructions", "card", "stack_size", "env_code")
_TOO_LARGE = "its checkpoint outgrew its part of recovery.checkpoint_disk and was not kept"


@dataclass
class _Member:
    job: Job
    record: RunRecord
    scoreboard: Scoreboard
    loads: list[float] = field(default_factory=list)


class _Pace:
    """Says when a periodic write is due."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._due = seconds, time.monotonic() + seconds

    def due(self) -> bool:
        self._began = time.monotonic()
        return self._began >= self._due

    def done(self) -> None:
        now = time.monotonic()
        self._due = now + (self._seconds and max(self._seconds, _WRITE_RATIO * (now - self._began)))


class Training:
    def __init__(self, order: Order, trial_id: str) -> None:
        self._order, self._folder = order, Folder(order.location)
        self._watch = StallWatch(order.recovery.stall_seconds, self._give_up_on)
        self._members: dict[str, _Member] = {}
        self._records: list[RunRecord] = []
        self._engine: Engine | None = None
        saved, started = {}, time.time()
        for job in order.jobs:
            checkpoint = self._resumable(job)
            record = checkpoint.record if checkpoint else RunRecord.of(job.run)
            record.resumed = (record.resumed or "exactly") if checkpoint else None
            record.params, record.notes = job.run.config.params, [*record.notes, *job.notes]
            record.notes = list(dict.fromkeys(record.notes))
            record.status, record.error, record.ended = "running", None, None
            record.trial_id, record.process, record.started = trial_id, _PROCESS, started
            record.simulated, record.gpu_share = order.site.simulated, order.site.share / ONE
            scoreboard = checkpoint.scoreboard if checkpoint else Scoreboard(job.stop.window)
            self._members[job.run.key] = _Member(job, record, scoreboard)
            self._records.append(record)
            if checkpoint:
                saved[job.run.key] = checkpoint.engine
        self._saved = saved
        self._record_pace = _Pace(RECORD_SECONDS)
        self._checkpoint_pace = _Pace(order.recovery.checkpoint_seconds)
        self._actors: list[dict[str, Any]] = []

    def _resumable(self, job: Job) -> Checkpoint | None:
        """A rerun is evidence only if it is exact, so it starts over unless resuming is."""
        checkpoint = read_checkpoint(self._folder.storage, job.run.key)
        if checkpoint and job.run.rerun and not checkpoint.engine["exact"]:
            return None
        return checkpoint

    @property
    def done(self) -> bool:
        return not self._members

    def advance(self, seconds: float) -> None:
        """Train whole iterations for about this long. The clock decides nothing that is learnt."""
        until = time.monotonic() + seconds
        try:
            self._engine = self._engine or self._start()
            while self._members:
                self._iterate(self._engine)
                if time.monotonic() >= until:
                    break
        except EnvFailure as failure:
            # From a remote runner it comes wrapped in Ray's traceback.
            cause = str(getattr(failure, "cause", failure))
            broken = Broken("diverged" if isinstance(failure, EnvNotFinite) else "failed", cause)
            self._retire(dict.fromkeys(self._members, broken))

    def _start(self) -> Engine:
        runs = [member.job.run for member in self._members.values()]
        self._engine = engine = start_engine(runs, self._order.site, self._saved, self._watch)
        self._saved = {}
        before = {key: member.record.replay for key, member in self._members.items()}
        self._describe(engine)
        for key, member in self._members.items():
            moved = any(before[key].get(fact) != member.record.replay[fact] for fact in _ARITHMETIC)
            if key in engine.inexact or (before[key] and moved):
                member.record.resumed = "inexactly"
        # A crash can fall between a run's last checkpoint and its record.
        self._retire(
            {k: None for k, m in self._members.items() if has_stopped(m.job.stop, m.record)}
        )
        for member in self._members.values():
            self._folder.write_record(member.record)
        return engine

    def _iterate(self, engine: Engine) -> None:
        began = time.perf_counter()
        outcomes = engine.iterate()
        seconds = time.perf_counter() - began
        gpu_seconds = seconds * self._order.gpus / len(outcomes)
        ended: dict[str, Broken | None] = {}
        for key, outcome in outcomes.items():
            member = self._members[key]
            member.record.gpu_seconds += gpu_seconds
            if isinstance(outcome, Progress):
                outcome = _divergence(outcome) or outcome
            if isinstance(outcome, Broken):
                ended[key] = outcome
                continue
            record = member.record
            row = {
                "iteration": record.iterations + 1,
                "steps": record.steps + outcome.steps,
                "seconds": record.seconds + seconds,
                "iteration_seconds": seconds,
            }
            row |= member.scoreboard.add(outcome.episodes, outcome.weights)
            record.append(row | dict(outcome.statistics))
            if has_stopped(member.job.stop, record):
                ended[key] = None
        records_due = self._record_pace.due()
        if ended or records_due:
            self._describe(engine)
        self._retire(ended)
        if records_due:
            for member in self._members.values():
                self._folder.write_record(member.record)
            self._record_pace.done()
        if self._checkpoint_pace.due():
            for key in self._members:
                self._checkpoint(key)
            self._checkpoint_pace.done()

    def _describe(self, engine: Engine) -> None:
        """Note in each record where and how the trial computes."""
        self._actors, computed_in = engine.actors(), engine.computed_in()
        main, site = self._actors[0], self._order.site
        holder = next((actor for actor in self._actors if actor["gpu_ids"]), main)
        peaks = [a["peak_gpu_memory"] for a in self._actors if a["peak_gpu_memory"] is not None]
        load = card_load(str(holder["gpu_ids"][0])) if holder["card"] else None
        facts = computed_in | {
            "node": main["node"],
            "gpu_ids": list(dict.fromkeys(i for a in self._actors for i in a["gpu_ids"])),
            "actors": self._actors,
            "replay": versions()
            | {
                "processor": processor(),
                "instructions": torch.backends.cpu.get_cpu_capability(),
                "card": holder["card"],
                "stack_size": computed_in["stack_size"] if main["card"] else None,
                "env_code": env_code_hash(site.env),
            },
        }
        host_memory = sum(actor["host_memory"] for actor in self._actors)
        for member in self._members.values():
            record = member.record
            vars(record).update({name: value for name, value in facts.items() if value is not None})
            record.peak_host_memory = max(record.peak_host_memory or 0, host_memory)
            if peaks:
                record.peak_gpu_memory = max(record.peak_gpu_memory or 0, sum(peaks))
            if load is not None and record.iterations:
                member.loads.append(load)
                record.gpu_load = sum(member.loads) / len(member.loads)

    def _retire(self, ended: dict[str, Broken | None]) -> None:
        """None stands for a run that has reached its stop."""
        for key, broken in ended.items():
            member = self._members[key]
            status: Status = broken.status if broken else member.job.status_at_stop
            member.record.status, member.record.ended = status, time.time()
            member.record.error = broken.error if broken else None
            if not broken:
                self._checkpoint(key)
            self._folder.write_record(member.record)
            if status == "diverged":
                self._folder.storage.delete(checkpoint_name(key))
            del self._members[key]
        if self._engine:
            self._engine.drop(ended)

    def _checkpoint(self, key: str) -> None:
        assert self._engine is not None
        member, allowance = self._members[key], self._order.checkpoint_allowance
        content = Checkpoint(member.record, member.scoreboard, self._engine.save(key)).encoded()
        if len(content) <= allowance:
            self._folder.storage.write(checkpoint_name(key), content)
        elif _TOO_LARGE not in member.record.notes:
            member.record.notes.append(_TOO_LARGE)

    def _give_up_on(self, key: str, reason: str) -> None:
        """The process is about to end over an env that cannot be interrupted."""
        for member in [self._members[key]] if key in self._members else self._members.values():
            record = member.record
            record.status, record.error, record.ended = "failed", reason, time.time()
            self._folder.write_record(record)

    def report(self) -> dict[str, Any]:
        """What the driver shows, and needs to know, of the trial."""
        fields = ("status", "steps", "iterations", "score")
        runs = {r.key: {name: getattr(r, name) for name in fields} for r in self._records}
        return {"runs": runs, "actors": self._actors}

    def close(self, save: bool) -> None:
        """With `save`, unfinished runs are stored so that they go on from here."""
        try:
            for key, member in self._members.items() if save and self._engine else ():
                self._checkpoint(key)
                self._folder.write_record(member.record)
        finally:
            self._members = {}
            if self._engine:
                self._engine.close()
            self._watch.close()


def _divergence(progress: Progress) -> Broken | None:
    if not math.isfinite(progress.statistics.get("total_loss", 0)):
        return Broken("diverged", "the loss is not finite")
    if not np.isfinite(progress.weights).all():
        return Broken("diverged", "the weights are not finite")
    return None
