"""Gives the runs that stop or pause their final evaluation, and enters it in their records."""

import contextlib
import copy
from collections.abc import Iterable

from packtune.engines.trainer import RunFailure, Trainer
from packtune.search_spaces.schema.metrics import EVALUATION_SCORE
from packtune.store.files.checksums import Damaged
from packtune.store.folder import Folder
from packtune.store.runs.records import RunRecord
from packtune.store.runs.scores import mean_of_given
from packtune.worker.bookkeeping import ActiveRun


def evaluate(runs: Iterable[ActiveRun], trainer: Trainer) -> dict[str, RunFailure]:
    """Evaluate those of the runs whose jobs still ask for that. Returns who failed."""
    due = {each.record.key: each for each in runs if each.job.lacks_evaluation(each.record)}
    if not due or not (request := next(iter(due.values())).job.evaluation):
        return {}
    failures = {}
    for key, result in trainer.evaluate(due.keys(), request.settings).items():
        if isinstance(result, RunFailure):
            failures[key] = RunFailure("failed", f"{result.error}, in the final evaluation")
            continue
        record, metrics = due[key].record, due[key].job.run.env.metrics
        # A metric may have been added since the run trained.
        board, played = copy.copy(due[key].scoreboard), result.metrics
        board.add_metrics(played, record.steps, [m.name for m in metrics if m.may_be_flag])
        values = {m.evaluation_column: board.mean(m.name, played[m.name]) for m in metrics}
        entry = {
            "steps": record.steps,
            "fingerprint": record.fingerprint,
            "settings": request.settings_id,
            "values": {EVALUATION_SCORE: mean_of_given([result.score])} | values,
        }
        record.evaluations = [*record.evaluations, entry]
    return failures


def recall_evaluations(record: RunRecord, folder: Folder) -> None:
    """Give a checkpoint's record the evaluations that were made after it was written."""
    with contextlib.suppress(Damaged):
        if stored := folder.record(record.key):
            own = set(record.history.get("fingerprint", ()))
            later = [each for each in stored.evaluations if each not in record.evaluations]
            record.evaluations += [each for each in later if each["fingerprint"] in own]
