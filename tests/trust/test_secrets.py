"""A planted secret reaches its run, and is in no byte of the folder or of what leaves it."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import packtune
from packtune.cli.main import app
from packtune.errors import BadInput
from packtune.search_spaces.reading.validation import load_spec
from packtune.secret_values import MARK
from packtune.store.files.checksums import sealed_json
from packtune.store.folder import Folder
from packtune.store.runs.policies import StoredPolicy
from tests.helpers import BY_SCORE, render, tiny

pytestmark = pytest.mark.usefixtures("without_ray")
LICENSED = Path(__file__).with_name("licensed.py")
SECRET, FROM_ENV = "made-up-secret", {"from_env": "MADE_UP"}


def licensed(token, params=None, **keys):
    spec = tiny(params, env=f"{LICENSED}:Licensed", env_config={"api_token": token})
    return spec | {"stop": {"steps": 100}} | keys


def holders(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [str(path) for path in files if b"made-up-" in path.read_bytes()]


def share(out, where, onnx=False):
    """Write all that is made to be shared."""
    remarks = packtune.export(out, where, config_id=first_config(out), onnx=onnx)
    sweep = packtune.load(out)
    for format in ("table", "csv", "json", "markdown", "html"):
        (where / f"report.{format}").write_bytes(render(sweep, format, "runs"))
    seen = [
        remarks,
        sweep.spec,
        sweep.runs.to_dict(),
        sweep.configs.to_dict(),
        packtune.check(sweep),
    ]
    seen.append(CliRunner().invoke(app, ["watch", str(out), "--once"]).output)
    seen.append(sweep._repr_html_())
    (where / "seen.txt").write_text(str(seen))
    return remarks


def first_config(out):
    return packtune.load(out).configs["config_id"].iloc[0]


@pytest.mark.parametrize(
    "token", [SECRET, pytest.param(FROM_ENV, marks=pytest.mark.long)], ids=["typed", "from_env"]
)
def test_an_envs_secret_stays_in_and_the_sweep_goes_on_exactly(tmp_path, monkeypatch, token):
    monkeypatch.setenv("MADE_UP", SECRET)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlflow").as_uri())
    url = "sim://me:made-up-password@/runs" if token == SECRET else token
    spec = licensed(
        token,
        {"env_config.fails_at": {"grid": [0, 10**6]}},
        wrappers=[{"use": f"{LICENSED}:Reporting", "url": url}],
        final_evaluation={"episodes": 1, "env_config": {"api_token": token}},
        search={"objective": "evaluation.score"},
        loggers=["tensorboard", "mlflow"],
    )
    packtune.run(spec, out := tmp_path / "out")
    sweep = packtune.extend(out, top=2, steps=300)
    assert list(sweep.runs["resumed"]) == ["exactly"] * 2
    assert sweep.configs["evaluation.score"].notna().all()
    share(out, tmp_path / "shared")
    assert holders(tmp_path) == []
    (tmp_path / "spec.json").write_text(json.dumps(licensed(SECRET)))
    assert len(holders(tmp_path)) == 1


def test_an_error_that_quotes_a_secret_is_masked(tmp_path, capsys):
    run = packtune.run(
        licensed(SECRET, {"env_config.fails_at": 2000}, stop={"steps": 10**4}), tmp_path
    ).runs.iloc[0]
    assert MARK.search(run["error"])
    assert holders(tmp_path) == []


def test_an_export_takes_from_the_environment_what_was_typed(tmp_path, monkeypatch):
    packtune.run(licensed(SECRET), tmp_path / "out")
    remarks = packtune.export(tmp_path / "out", tmp_path / "best", onnx=False)
    assert any("set the variable API_TOKEN" in each for each in remarks)
    assert "os.environ['API_TOKEN']" in (tmp_path / "best" / "rllib_config.py").read_text()
    monkeypatch.setenv("API_TOKEN", SECRET)
    again = packtune.run(tmp_path / "best" / "spec.yaml", tmp_path / "again")
    assert (
        again.runs["fingerprint"].item()
        == packtune.load(tmp_path / "out").runs["fingerprint"].item()
    )


@pytest.mark.long
def test_the_onnx_file_and_the_rllib_script_are_made_without_the_secret(tmp_path, monkeypatch):
    packtune.run(licensed(SECRET), tmp_path / "out")
    share(tmp_path / "out", tmp_path / "best", onnx=True)
    assert (tmp_path / "best" / "policy.onnx").exists()
    assert holders(tmp_path) == []
    monkeypatch.setenv("API_TOKEN", SECRET)
    config = runpy.run_path(tmp_path / "best" / "rllib_config.py")["config"]
    assert config.env_config == {"api_token": SECRET}


def test_a_scripts_secrets_stay_in_and_its_export_runs(tmp_path, monkeypatch):
    line = 'echo "$@"; case "$1$2" in *up-secret*up-password*) echo "$0";; esac'
    arguments = [f"--api-key={SECRET}", "--tracker=file://me:made-up-password@/runs"]
    command = ["sh", "-c", line, '{"steps": 1, "score": 1}', *arguments]
    spec = {"script": {"command": command, "score": "score"}}
    assert packtune.run(spec, tmp_path / "out").runs["score"].item() == 1
    share(tmp_path / "out", tmp_path / "best")
    assert holders(tmp_path) == []
    monkeypatch.setenv("SCRIPT_SECRET", SECRET)
    monkeypatch.setenv("SCRIPT_SECRET_2", "made-up-password")
    assert (
        packtune.run(tmp_path / "best" / "spec.yaml", tmp_path / "again").runs["score"].item() == 1
    )
    assert holders(tmp_path) == []


@pytest.mark.long
def test_searched_secrets_stay_apart_and_their_search_goes_on(tmp_path):
    tokens = {"env_config.api_token": {"choice": ["made-up-first", "made-up-second"]}}
    spec = tiny(tokens | {"lr": {"uniform": [1e-4, 1e-3]}}, env=f"{LICENSED}:Licensed")
    spec |= {"search": BY_SCORE | {"method": "optuna", "samples": 2}, "stop": {"steps": 100}}
    packtune.run(spec, tmp_path / "out")
    sweep = packtune.run(spec, tmp_path / "out", overrides=["search.samples=6"])
    assert (len(sweep.runs), sweep.configs["env_config.api_token"].nunique()) == (6, 2)
    share(tmp_path / "out", tmp_path / "shared")
    assert holders(tmp_path) == []


def test_a_new_value_of_a_variable_keeps_the_ids_and_reaches_the_envs(tmp_path, monkeypatch):
    monkeypatch.setenv("MADE_UP", SECRET)
    before = packtune.run(licensed(FROM_ENV), tmp_path).runs.iloc[0]
    monkeypatch.setenv("MADE_UP", "made-up-successor")
    after = packtune.run(licensed(FROM_ENV), tmp_path, overrides=["stop.steps=300"]).runs.iloc[0]
    assert (after["run_id"], after["resumed"]) == (before["run_id"], "inexactly")
    assert "newly built envs" in after["notes"][0]


def test_another_user_reads_the_folder_and_needs_the_spec_to_go_on(tmp_path, monkeypatch):
    packtune.run(licensed(SECRET), out := tmp_path / "out")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "other-user"))
    assert packtune.load(out).complete
    with pytest.raises(BadInput, match="locked with another key"):
        packtune.extend(out, top=1, steps=300, trust=True)
    packtune.run(licensed(SECRET), out)
    assert packtune.extend(out, top=1, steps=300).runs["steps"].item() >= 300


def test_a_folder_of_an_earlier_format_is_masked_as_it_is_read(tmp_path):
    spec, out = licensed(SECRET, stop={"steps": 100, "window": 100}), tmp_path / "out"
    key = packtune.run(spec, out).runs["run_id"].item() + "-0"
    folder = Folder(out)
    record = folder.record(key)
    record.params["env_config.api_token"] = SECRET
    folder.write_record(record)
    policy = StoredPolicy.decoded((path := out / "policies" / f"{key}.safetensors").read_bytes())
    path.write_bytes(replace(policy, params=record.params).encoded())
    stored = json.loads((out / "sweep.json").read_text())
    for name in (
        "checksum",
        "defaults",
        "salt",
        "signature",
        "secrets",
        "evaluation_id",
    ):
        del stored[name]
    for name in ("sweep.json", "sweep.backup.json"):
        typed = {"format": 4, "spec": load_spec(spec).written()}
        (out / name).write_bytes(sealed_json(stored | typed))
    assert len(holders(out)) == 4
    share(out, tmp_path / "shared")
    assert holders(tmp_path / "shared") == []
    assert packtune.extend(out, top=1, steps=300, trust=True).runs["steps"].item() >= 300
    assert holders(out) == []


def test_a_typed_secret_draws_a_warning_that_does_not_repeat_it():
    (warning,) = packtune.plan(licensed(SECRET)).warnings
    assert "env_config.api_token: this looks like a secret" in warning
    assert SECRET not in warning


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (tiny({"lr": FROM_ENV}), "cannot come from the environment"),
        (tiny(rllib={"grad_clip": FROM_ENV}), "from_env works only in"),
        (licensed({"from_env": "$MADE_UP"}), "bare name"),
        (licensed("***0a1b2c"), "a secret was masked here"),
        (licensed(FROM_ENV), "MADE_UP is not set"),
        ({"script": {"command": "echo {t}", "score": "s"}, "params": {"t": FROM_ENV}}, "not set"),
    ],
)
def test_a_secret_that_cannot_reach_its_run_is_refused_at_once(tmp_path, spec, message):
    with pytest.raises(BadInput, match=message):
        packtune.run(spec, tmp_path)
    assert not (tmp_path / "runs").exists()
