"""Decides whether a run goes on from its checkpoint, and which parts of that it can still use."""

import contextlib
from dataclasses import replace

from packtune.store.files.checksums import Damaged
from packtune.store.files.layout import checkpoint_name, set_aside
from packtune.store.folder import Folder
from packtune.store.migrations import upgrade_record
from packtune.store.runs.checkpoints import UNTRUSTED, Checkpoint, read_checkpoint
from packtune.store.runs.records import RunRecord
from packtune.worker.conditions import TrialConditions
from packtune.worker.jobs import Job


def resume_point(
    job: Job, folder: Folder, conditions: TrialConditions
) -> tuple[Checkpoint | None, list[str]]:
    """The checkpoint from which a job goes on, or None to start over; and notes for its record.

    A saved env holds the old code's attributes, so it is dropped where that code has changed. A
    rerun that cannot go on exactly starts over instead.
    """
    try:
        checkpoint = read_checkpoint(folder, job.run.key)
    except Damaged as damage:
        set_aside(folder.storage, checkpoint_name(job.run.key))
        return None, [f"{damage}, so it started over"]
    if checkpoint is None or not job.is_on_course(checkpoint.record):
        return None, []
    upgrade_record(checkpoint.record, job.run.env.reference)
    if job.evaluation:
        _recall_evaluations(checkpoint.record, folder)
    changed = conditions.changed_since(checkpoint.record)
    if not changed and not job.new_envs:
        is_exact = checkpoint.engine["exact"] and not checkpoint.engine.get(UNTRUSTED)
        return (checkpoint if is_exact or not job.run.rerun else None), []
    if job.run.rerun:
        return None, []
    cause = f"{', '.join(changed)} had changed" if changed else "its env had failed"
    without_envs = replace(checkpoint, engine=checkpoint.engine | {"envs": None, "exact": False})
    return without_envs, [f"went on with newly built envs, since {cause}"]


def _recall_evaluations(record: RunRecord, folder: Folder) -> None:
    """Give a checkpoint's record the evaluations that were made after it was written."""
    with contextlib.suppress(Damaged):
        if stored := folder.record(record.key):
            own = set(record.history.get("fingerprint", ()))
            later = [each for each in stored.evaluations if each not in record.evaluations]
            record.evaluations += [each for each in later if each["fingerprint"] in own]
