"""MLflow: an experiment for the sweep's name, and a run for each of its runs."""

import os
import re
import time

from packtune.errors import SweepError
from packtune.interop.trackers.base import labels, rows_after, settings, title
from packtune.store.runs.events import evaluation_rows
from packtune.store.runs.records import RunRecord

DEFAULTS = {
    # MLflow otherwise refuses a file store, even an `mlruns` that it has picked by itself.
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # Its own retries take minutes, and would hide that the server is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
}
_STATUSES = {"running": "KILLED", "paused": "KILLED", "pruned": "KILLED", "finished": "FINISHED"}
_MOST_METRICS = 1000
_PROGRESS = "steps"


def _valid(name: str) -> str:
    return re.sub(r"[^\w. /-]|\.\.|^[./]|/(?=/|$)", "_", name)[:250]


class MlflowTracker:
    """Logs runs to MLflow. Each batch ends with the metric `steps`, from which a resume goes on."""

    def __init__(self, name: str, sweep_id: str) -> None:
        os.environ.update(DEFAULTS | dict(os.environ))
        from mlflow import MlflowClient

        self._client, self._sweep_id = MlflowClient(), sweep_id
        known = self._client.get_experiment_by_name(name)
        if known and known.lifecycle_stage == "deleted":
            raise SweepError(
                f"its experiment '{name}' is deleted, so restore it with `mlflow experiments "
                f"restore -x {known.experiment_id}`, or rename it with the spec's key 'name'"
            )
        self._experiment = known.experiment_id if known else self._client.create_experiment(name)
        self._ids: dict[str, str] = {}
        self._steps: dict[str, float] = {}
        self._open: set[str] = set()
        wanted, token = f"tags.sweep_id = '{sweep_id}'", None
        while True:
            page = self._client.search_runs([self._experiment], wanted, page_token=token)
            for run in page:
                ours = run.data.tags["run_id"]
                self._ids[ours] = run.info.run_id
                self._steps[ours] = run.data.metrics.get(_PROGRESS, -1)
            if not (token := page.token):
                break

    @staticmethod
    def destination(name: str) -> list[str | None]:
        return [name, os.environ.get("MLFLOW_TRACKING_URI")]

    def has_room_for(self, record: RunRecord) -> bool:
        return True

    def _opened(self, record: RunRecord) -> str:
        from mlflow.entities import Param

        if record.run_id not in self._ids:
            tags = labels(record) | {"sweep_id": self._sweep_id}
            run = self._client.create_run(self._experiment, run_name=title(record), tags=tags)
            self._ids[record.run_id] = run.info.run_id
        theirs = self._ids[record.run_id]
        if theirs not in self._open:
            self._client.update_run(theirs, "RUNNING")
            # A parameter cannot change, as a share or a population's values may.
            if not self._client.get_run(theirs).data.params:
                params = [Param(_valid(key), str(each)) for key, each in settings(record).items()]
                self._client.log_batch(theirs, params=params)
            self._open.add(theirs)
        return theirs

    def send(self, record: RunRecord, sent_steps: int) -> None:
        from mlflow.entities import Metric

        theirs, now = self._opened(record), int(1000 * (record.ended or record.started or 0))
        rows = rows_after(record, self._steps.get(record.run_id, -1))
        size = max(_MOST_METRICS // (len(record.history) + 1), 1)
        for batch in (rows[first : first + size] for first in range(0, len(rows), size)):
            metrics = [
                Metric(_valid(k), v, now, steps) for steps, row in batch for k, v in row.items()
            ]
            last = batch[-1][0]
            self._client.log_batch(theirs, [*metrics, Metric(_PROGRESS, last, now, last)])
            self._steps[record.run_id] = last

    def _send_evaluations(self, theirs: str, record: RunRecord) -> None:
        from mlflow.entities import Metric

        rows, now = evaluation_rows(record).items(), int(1000 * time.time())
        metrics = [Metric(_valid(k), v, now, steps) for steps, row in rows for k, v in row.items()]
        known = {
            (name, each.step, each.value)
            for name in {each.key for each in metrics}
            for each in self._client.get_metric_history(theirs, name)
        }
        if new := [each for each in metrics if (each.key, each.step, each.value) not in known]:
            self._client.log_batch(theirs, new)

    def end(self, record: RunRecord) -> None:
        theirs = self._ids[record.run_id]
        self._send_evaluations(theirs, record)
        self._client.set_tag(theirs, "status", record.status)
        self._client.set_terminated(theirs, _STATUSES.get(record.status, "FAILED"))
        self._open.discard(theirs)
