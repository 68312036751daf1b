"""Sends ended runs to Weights & Biases and MLflow. Each reads its own environment variables."""

import os
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from packtune.errors import describe_error
from packtune.process import environment
from packtune.search_spaces.spec import Spec
from packtune.store.records import RunRecord

if TYPE_CHECKING:
    from packtune.store.folder import Folder

MLFLOW_DEFAULTS = {
    # MLflow otherwise refuses a file store, even an `mlruns` that it has picked by itself.
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def _labels(record: RunRecord) -> dict[str, str]:
    names = "run_id", "config_id", "env", "algorithm", "status", "simulated"
    return {name: str(getattr(record, name)) for name in names}


def _to_wandb(name: str, record: RunRecord) -> None:
    import wandb

    from packtune.worker.tensorboard import scalar_rows

    title, settings = f"{record.config_id}-{record.label}", record.params | _labels(record)
    with wandb.init(group=name, name=title, config=settings | {"seed": record.seed}) as run:
        for steps, numbers in scalar_rows(record):
            run.log(numbers, step=steps)


def _to_mlflow(name: str, record: RunRecord) -> None:
    with environment({key: os.environ.get(key, value) for key, value in MLFLOW_DEFAULTS.items()}):
        _log_mlflow_run(name, record)


def _log_mlflow_run(name: str, record: RunRecord) -> None:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    from packtune.worker.tensorboard import scalar_rows

    client, now = MlflowClient(), int(time.time() * 1000)
    known = client.get_experiment_by_name(name)
    experiment = known.experiment_id if known else client.create_experiment(name)
    title = f"{record.config_id}-{record.label}"
    run = client.create_run(experiment, run_name=title, tags=_labels(record)).info.run_id
    client.log_batch(
        run,
        [Metric(k, v, now, steps) for steps, row in scalar_rows(record) for k, v in row.items()],
        [Param(key, str(value)) for key, value in (record.params | {"seed": record.seed}).items()],
    )
    client.set_terminated(run, "FAILED" if record.error else "FINISHED")


TRACKERS: dict[str, Callable[[str, RunRecord], None]] = {"wandb": _to_wandb, "mlflow": _to_mlflow}


def publish(spec: Spec, folder: "Folder", keys: Iterable[str]) -> list[str]:
    """Send the runs with these keys to the spec's trackers, at the end of a launch.

    Errors are returned as warnings: a tracker that is down must not fail a sweep whose results are
    safe.
    """
    warnings, keys = [], sorted(keys)
    for tracker in [name for name in spec.loggers if name in TRACKERS]:
        try:
            for record in filter(None, map(folder.record, keys)):
                if not record.rerun and record.status != "running":
                    TRACKERS[tracker](spec.name, record)
        except Exception as error:
            warnings.append(f"{tracker} did not take all runs: {describe_error(error)}")
    return warnings
