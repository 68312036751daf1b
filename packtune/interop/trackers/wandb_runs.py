"""Weights & Biases: a group for the sweep's name, and a run for each of its runs."""

import os
from typing import Any

from packtune.interop.trackers.base import labels, rows_after, settings, title
from packtune.store.runs.events import evaluation_rows
from packtune.store.runs.records import RunRecord

# Each open run has its own connection and threads.
MOST_OPEN = 32


class WandbTracker:
    """Logs runs to W&B, under ids made of the sweep's and the run's, so that they can resume."""

    def __init__(self, name: str, sweep_id: str) -> None:
        self._name, self._sweep_id = name, sweep_id
        self._open: dict[str, Any] = {}
        self._steps: dict[str, int] = {}

    @staticmethod
    def destination(name: str) -> list[str | None]:
        return [os.environ.get(f"WANDB_{each}") for each in ("BASE_URL", "ENTITY", "PROJECT")]

    def has_room_for(self, record: RunRecord) -> bool:
        return record.run_id in self._open or len(self._open) < MOST_OPEN

    def send(self, record: RunRecord, sent_steps: int) -> None:
        import wandb

        if record.run_id not in self._open:
            run = self._open[record.run_id] = wandb.init(
                id=f"{self._sweep_id}-{record.run_id}",
                resume="allow",
                reinit="create_new",
                group=self._name,
                name=title(record),
                # This process's output and load say nothing of the run.
                settings=wandb.Settings(console="off", x_disable_stats=True, silent=True),
            )
            run.config.update(settings(record) | labels(record), allow_val_change=True)
            self._steps[record.run_id] = sent_steps if run.offline else run.step - 1
        for steps, numbers in rows_after(record, self._steps[record.run_id]):
            if steps > self._steps[record.run_id]:
                self._open[record.run_id].log(numbers, step=steps, commit=True)
                self._steps[record.run_id] = steps

    def end(self, record: RunRecord) -> None:
        run = self._open.pop(record.run_id)
        run.config.update(labels(record), allow_val_change=True)
        # Its last step is already logged, and W&B takes no more values for such a step.
        run.summary.update(evaluation_rows(record).get(record.steps, {}))
        run.finish(exit_code=1 if record.error else 0)
