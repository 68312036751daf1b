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
    # On a busy machine, MLflow takes longer than usual to create its database.
    monkeypatch.setattr(processes, "PATIENCE_SECONDS", 120)
    yield
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        del os.environ[name]


def in_mlflow(name="sweep", uri=None, metric="score"):
    """The runs of the sweep, each with its steps and scores."""
    from mlflow import MlflowClient

    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    client = MlflowClient(uri or f"sqlite:///{os.getcwd()}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    histories = [client.get_metric_history(run.info.run_id, metric) for run in runs]
    return runs, [[(each.step, each.value) for each in history] for history in histories]


def in_wandb(folder):
    """The ids of the offline runs, the steps and scores of all, and their latest summary."""
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {each.key or each.nested_key[0]: json.loads(each.value_json) for each in items}

    ids, rows, summary = set(), [], {}
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        # After the file's header, each record has a checksum, a length and a type.
        content, start = path.read_bytes(), 7
        while start < len(content):
            end = start + 7 + int.from_bytes(content[start + 4 : start + 6], "little")
            record, start = Record.FromString(content[start + 7 : end]), end
            row = values(record.history.item)
            rows += [(row["_step"], row["score"])] if row else []
            summary |= values(record.summary.update)
        ids.add(path.stem)
    return ids, rows, summary


def in_tensorboard(out, tag="score"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (folder,) = out.glob("tensorboard/*/seed-1")
    events = EventAccumulator(str(folder)).Reload().Scalars(tag)
    return [(each.step, pytest.approx(each.value)) for each in events]


def curve_of(done):
    return list(zip(done.history["steps"], done.history["score"], strict=True))


def evaluation_of(done):
    return done.runs["steps"][0], done.runs["evaluation.score"][0]


ALL, EVALUATED = ["tensorboard", "wandb", "mlflow"], {"episodes": 2}


def test_each_tracker_has_one_run_with_every_result_once_after_a_resume(tmp_path):
    """MLflow is left to its default store."""
    out, spec = tmp_path / "out", tiny(loggers=ALL, final_evaluation=EVALUATED)
    evaluations = [evaluation_of(packtune.run(spec, out, overrides=["stop.iterations=2"]))]
    done = packtune.run(spec, out)
    rows = curve_of(done)
    evaluations.append(evaluation_of(done))

    assert (in_tensorboard(out), in_tensorboard(out, "evaluation.score")) == (rows, evaluations)
    (run,), (logged,) = in_mlflow()
    assert (logged, run.data.params["lr"], run.info.status) == (rows, "0.001", "FINISHED")
    assert in_mlflow(metric="evaluation.score")[1] == [evaluations]
    ids, logged, summary = in_wandb(tmp_path)
    assert (len(ids), logged, summary["evaluation.score"]) == (1, rows, evaluations[1][1])


@pytest.mark.long
def test_loggers_and_an_evaluation_that_are_added_later_cover_the_stored_runs(tmp_path):
    out = tmp_path / "out"
    rows = curve_of(packtune.run(tiny(loggers=[]), out))
    packtune.run(tiny(loggers=ALL), out)
    assert in_tensorboard(out) == in_mlflow()[1][0] == in_wandb(tmp_path)[1] == rows

    evaluation = evaluation_of(packtune.run(tiny(loggers=ALL, final_evaluation=EVALUATED), out))
    assert in_tensorboard(out) == in_mlflow()[1][0] == in_wandb(tmp_path)[1] == rows
    assert in_tensorboard(out, "evaluation.score") == [evaluation]
    assert in_mlflow(metric="evaluation.score")[1] == [[evaluation]]
    assert in_wandb(tmp_path)[2]["evaluation.score"] == evaluation[1]


@pytest.mark.parametrize("launches", [(False, True), (True, False, True)])
def test_tensorboard_gets_what_was_trained_without_it(tmp_path, launches):
    for iterations, is_on in enumerate(launches, start=1):
        spec = tiny(loggers=["tensorboard"] * is_on, stop={"iterations": iterations})
        done = packtune.run(spec, tmp_path / "out")
    assert in_tensorboard(tmp_path / "out") == curve_of(done)


def test_tensorboard_gets_an_evaluation_that_is_asked_for_later(tmp_path):
    packtune.run(tiny(), tmp_path / "out")
    done = packtune.run(tiny(final_evaluation=EVALUATED), tmp_path / "out")
    assert in_tensorboard(tmp_path / "out", "evaluation.score") == [evaluation_of(done)]


@pytest.mark.long
def test_a_deleted_experiment_is_named_and_another_gets_every_run(tmp_path, monkeypatch, capfd):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := (tmp_path / "mlruns").as_uri())
    spec = script(tmp_path, "say(1, score=int(sys.argv[1]))", "{seed}", loggers=["mlflow"])
    sweep(spec, "loggers=[]")
    send(tmp_path / "out", "spec")
    experiment = in_mlflow("spec", uri)[0][0].info.experiment_id
    MlflowClient(uri).delete_experiment(experiment)
    sweep(spec, "seeds=2")
    advice = f"restore it with `mlflow experiments restore -x {experiment}`, or rename it"
    assert advice in capfd.readouterr().err

    MlflowClient(uri).restore_experiment(experiment)
    for name in ("spec", "renamed"):
        send(tmp_path / "out", name)
        assert sorted(in_mlflow(name, uri)[1]) == [[(1, 1)], [(1, 2)]]


def send(out, name):
    Sender("mlflow", Folder(out), name, lambda: None).send_new(is_last=True)


def test_no_tracker_stores_a_byte_of_a_secret(tmp_path, monkeypatch):
    planted = {name: f"planted{index}x7Qz" for index, name in enumerate(["key", "url", "env"])}
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("SERVICE_TOKEN", planted["env"])
    project = tmp_path / "project"
    params = {"api_key": planted["key"], "token": {"from_env": "SERVICE_TOKEN"}}
    params["db"] = {"value": {"hosts": [f"postgres://me:{planted['url']}@db/runs"]}}
    keys = {"name": " ".join(planted.values()), "params": params}
    body = "say(1, score=5); sys.exit(os.environ['SERVICE_TOKEN'] + sys.argv[1])"
    project.mkdir()
    sweep(script(project, body, "{params}", loggers=ALL, recovery={"retries": 0}, **keys))

    out = project / "out"
    by_wandb, by_mlflow = bytes_in(tmp_path / "wandb"), bytes_in(tmp_path / "mlruns")
    assert b"postgres://me:***" in by_wandb
    assert b"postgres://me:***" in by_mlflow
    assert b"score" in bytes_in(out / "tensorboard")
    stores = [*set(tmp_path.iterdir()) - {project}, out / "tensorboard", out / "trackers"]
    stored = b"".join(map(bytes_in, stores))
    assert [secret for secret in planted.values() if secret.encode() in stored] == []


def bytes_in(store):
    """The names and contents of a file, or of all files in a folder."""
    files = [each for each in (store, *store.rglob("*")) if each.is_file()]
    return b"".join(bytes(each) + each.read_bytes() for each in files)


WAITS_FOR_THE_TRACKER = """
say(1, score=5)
while not list(pathlib.Path(sys.argv[1]).glob("mlruns/*/*/metrics/score")):
    time.sleep(0.1)
say(2, score=6)
"""


@pytest.mark.long
def test_a_tracker_has_a_runs_results_while_it_trains(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := (tmp_path / "mlruns").as_uri())
    keys = {"loggers": ["mlflow"], "recovery": {"stall_seconds": 120}}
    sweep(script(tmp_path, WAITS_FOR_THE_TRACKER, "{spec_folder}", **keys))
    assert in_mlflow("spec", uri)[1] == [[(1, 5), (2, 6)]]


def test_mlflow_gets_nothing_twice_though_the_folders_note_is_lost(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := (tmp_path / "mlruns").as_uri())
    for scores in ([1.0], [1.0, 2.0]):
        scripted(tmp_path / "out", tiny(), lambda run, scores=scores: scores)
        send(tmp_path / "out", "sweep")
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
