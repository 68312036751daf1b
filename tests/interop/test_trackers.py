"""What reaches TensorBoard, W&B and MLflow, in their local stores."""

import json
import os
import socket
import subprocess
import sys

import pytest

import packtune
from packtune.interop.trackers import processes
from packtune.interop.trackers.sending import Sender
from packtune.store.folder import Folder
from tests.helpers import ROOT, scripted, tiny
from tests.own_trainers.scripts import script, sweep

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_ray")]


@pytest.fixture(autouse=True)
def _no_settings_and_no_telemetry(tmp_path, monkeypatch):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("MLFLOW_", "WANDB_"))}
    for name in os.environ.keys() - kept.keys():
        monkeypatch.delenv(name)
    settings = {"DO_NOT_TRACK": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    settings |= {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    yield
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        del os.environ[name]


def in_mlflow(name="sweep", uri=None):
    """The runs of the sweep, each with its steps and scores."""
    from mlflow import MlflowClient

    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    client = MlflowClient(uri or f"sqlite:///{os.getcwd()}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    histories = [client.get_metric_history(run.info.run_id, "score") for run in runs]
    return runs, [[(each.step, each.value) for each in history] for history in histories]


def in_wandb(folder):
    """The ids of the offline runs, and the steps and scores of all."""
    from wandb.proto.wandb_internal_pb2 import Record

    ids, rows = set(), []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        # After the file's header, each record has a checksum, a length and a type.
        content, start = path.read_bytes(), 7
        while start < len(content):
            end = start + 7 + int.from_bytes(content[start + 4 : start + 6], "little")
            record, start = Record.FromString(content[start + 7 : end]), end
            row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
            rows += [(row["_step"], row["score"])] if row else []
        ids.add(path.stem)
    return ids, rows


def test_each_tracker_has_one_run_with_every_iteration_once_after_a_resume(tmp_path):
    """MLflow is left to its default store."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    out, spec = tmp_path / "out", tiny(loggers=["tensorboard", "wandb", "mlflow"])
    packtune.run(spec, out, overrides=["stop.iterations=2"])
    done = packtune.run(spec, out)
    rows = list(zip(done.history["steps"], done.history["score"], strict=True))

    (folder,) = out.glob("tensorboard/*/seed-1")
    events = EventAccumulator(str(folder)).Reload().Scalars("score")
    assert [(each.step, pytest.approx(each.value)) for each in events] == rows
    (run,), (logged,) = in_mlflow()
    assert (logged, run.data.params["lr"], run.info.status) == (rows, "0.001", "FINISHED")
    ids, logged = in_wandb(tmp_path)
    assert (len(ids), logged) == (1, rows)


WAITS_FOR_THE_TRACKER = """
say(1, score=5)
while not list(pathlib.Path(sys.argv[1]).glob("mlruns/*/*/metrics/score")):
    time.sleep(0.1)
say(2, score=6)
"""


def test_a_tracker_has_a_runs_results_while_it_trains(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := (tmp_path / "mlruns").as_uri())
    keys = {"loggers": ["mlflow"], "recovery": {"stall_seconds": 120}}
    sweep(script(tmp_path, WAITS_FOR_THE_TRACKER, "{spec_folder}", **keys))
    assert in_mlflow("spec", uri)[1] == [[(1, 5), (2, 6)]]


def test_mlflow_gets_nothing_twice_though_the_folders_note_is_lost(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := (tmp_path / "mlruns").as_uri())
    for scores in ([1.0], [1.0, 2.0]):
        scripted(tmp_path / "out", tiny(), lambda run, scores=scores: scores)
        Sender("mlflow", Folder(tmp_path / "out"), "sweep", lambda: None).send_new(is_last=True)
        (tmp_path / "out" / "trackers" / "mlflow.json").write_text("{damaged")
    assert in_mlflow(uri=uri)[1] == [[(1000, 1.0), (2000, 2.0)]]


@pytest.mark.parametrize("cause", ["Connection refused", "it did not answer"])
@pytest.mark.long
def test_a_tracker_that_is_down_fails_nothing_and_catches_up(tmp_path, monkeypatch, capfd, cause):
    spec = script(tmp_path, "say(1, score=5)", loggers=["mlflow"])
    with socket.socket() as server, monkeypatch.context() as down:
        server.bind(("127.0.0.1", 0))
        if cause == "it did not answer":
            server.listen()
            down.setattr(processes, "PATIENCE_SECONDS", 1)
        down.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        down.setenv("NO_PROXY", "127.0.0.1")
        assert sweep(spec).complete
    warning = capfd.readouterr().err.partition("warning: mlflow did not take all runs")[2]
    assert cause in warning
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := (tmp_path / "mlruns").as_uri())
    sweep(spec)
    assert in_mlflow("spec", uri)[1] == [[(1, 5)]]


@pytest.mark.parametrize(("own", "seen"), [({}, "true"), ({"MLFLOW_DISABLE_TELEMETRY": "0"}, "0")])
def test_mlflow_is_imported_with_its_telemetry_off_unless_the_user_says(tmp_path, own, seen):
    (tmp_path / "mlflow.py").write_text("import os; exit(os.environ['MLFLOW_DISABLE_TELEMETRY'])")
    program = "from packtune.interop.trackers.sending import TRACKERS; TRACKERS['mlflow']('a', 'b')"
    variables = os.environ | own | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True)
    assert done.stderr.decode().strip() == seen
