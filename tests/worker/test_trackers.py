"""What reaches TensorBoard, W&B and MLflow, in their local stores."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from packtune.interop import trackers
from packtune.store.folder import Folder
from packtune.sweeps.preparation import prepare
from tests.helpers import ROOT, scripted, tiny, train


@pytest.fixture(autouse=True)
def _no_settings_and_no_telemetry(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.chdir(tmp_path)


def publish(spec, out):
    prepared = prepare(spec)
    return trackers.publish(prepared.spec, Folder(out), [run.key for run in prepared.runs])


def in_mlflow(uri=None):
    """The runs of the sweep, each with its steps and scores."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("sweep").experiment_id])
    histories = [client.get_metric_history(run.info.run_id, "score") for run in runs]
    return runs, [[(each.step, each.value) for each in history] for history in histories]


@pytest.mark.slow
def test_each_tracker_gets_every_iteration_once(tmp_path, monkeypatch):
    """MLflow is left to its default store."""
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    settings |= {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    out, spec = tmp_path / "out", tiny(loggers=["tensorboard", "wandb", "mlflow"])
    train(spec, out, ["stop.iterations=2"])
    history = train(spec, out).history
    assert publish(spec, out) == []
    wandb.teardown()
    steps, scores = list(history["steps"]), list(history["score"])

    folder = out / "tensorboard" / prepare(spec).configs[0].config_id / "seed-1"
    events = EventAccumulator(str(folder)).Reload().Scalars("score")
    assert [each.step for each in events] == steps
    assert [each.value for each in events] == pytest.approx(scores)

    (run,), (logged,) = in_mlflow()
    assert logged == list(zip(steps, scores, strict=True))
    assert (run.data.params["lr"], run.info.status) == ("0.001", "FINISHED")

    (offline,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(score).encode() in offline.read_bytes() for score in scores)


@pytest.mark.slow
def test_mlflows_file_store_takes_runs_when_it_is_named_and_when_it_is_found(tmp_path, monkeypatch):
    """With no URI set, MLflow takes an `mlruns` that is already there."""
    spec, uri = tiny(loggers=["mlflow"]), (tmp_path / "mlruns").as_uri()
    scripted(tmp_path / "out", spec, lambda run: [1.0, 2.0])
    with monkeypatch.context() as named:
        named.setenv("MLFLOW_TRACKING_URI", uri)
        assert publish(spec, tmp_path / "out") == []
    assert publish(spec, tmp_path / "out") == []
    assert not [name for name in os.environ if name in trackers.MLFLOW_DEFAULTS]
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    assert in_mlflow(uri)[1] == [[(1000, 1.0), (2000, 2.0)]] * 2


@pytest.mark.parametrize(("own", "seen"), [({}, "true"), ({"MLFLOW_DISABLE_TELEMETRY": "0"}, "0")])
@pytest.mark.slow
def test_mlflow_is_imported_with_its_telemetry_off_unless_the_user_says(tmp_path, own, seen):
    (tmp_path / "mlflow.py").write_text("import os; exit(os.environ['MLFLOW_DISABLE_TELEMETRY'])")
    script = "from packtune.interop.trackers import TRACKERS; TRACKERS['mlflow']('sweep', None)"
    variables = os.environ | own | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True)
    assert done.stderr.decode().strip() == seen


def test_a_tracker_that_fails_draws_a_warning(tmp_path, monkeypatch):
    monkeypatch.setitem(trackers.TRACKERS, "mlflow", mock.Mock(side_effect=OSError("it is down")))
    spec = tiny(loggers=["mlflow"])
    scripted(tmp_path / "out", spec, lambda run: [1.0])
    assert publish(spec, tmp_path / "out") == ["mlflow did not take all runs: OSError: it is down"]
