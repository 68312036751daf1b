"""A launcher that packtune knows only through a registry entry serves all four job commands."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import packtune
from packtune.cli.main import app
from packtune.cluster.launchers.registry import LAUNCHERS
from tests.extending.spool import Spool
from tests.helpers import tiny


@pytest.fixture(autouse=True)
def _registered(monkeypatch, tmp_path):
    monkeypatch.setitem(LAUNCHERS, "spool", Spool)
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)
    monkeypatch.chdir(tmp_path)
    Path("tiny.json").write_text(json.dumps(tiny()))


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.mark.usefixtures("without_ray")
def test_its_job_runs_the_sweep_and_is_found_by_its_id():
    done = command("submit --spool tiny.json --set stop.iterations=1 --wait")
    assert (done.exit_code, done.output.split()[0]) == (0, "spool-0")
    assert packtune.load("results/tiny").runs["iterations"].item() == 1
    assert command("status spool-0").output == "spool-0: ended\n"
    assert "rank" in command("logs spool-0").output
    assert command("logs spool-0 --follow").output == command("logs spool-0").output


def test_its_job_is_stopped():
    job = command("submit tiny.json --spool").output.strip()
    assert command(f"status {job}").output == f"{job}: waiting\n"
    assert command(f"stop {job}").exit_code == 0
    with pytest.raises(packtune.BadInput, match="the spool has no job"):
        command(f"status {job}")


def test_it_has_its_own_flags_arguments_and_help():
    shown = command("submit tiny.json --spool --print --out /shared -- --time=4 --print")
    assert shown.output == "/shared --time=4 --print\n"
    assert not Path("spool").exists()
    assert "--spool: Queue the sweep" in command("submit --help").output


def test_it_refuses_a_sweep_that_does_not_fit_its_nodes():
    with pytest.raises(packtune.BadInput, match="GPU"):
        command("submit tiny.json --spool --set num_gpus=0.5")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("submit tiny.json --out /shared", "Missing option '--address'"),
        ("submit tiny.json --address http://127.0.0.1:1", "Missing option '--out'"),
        ("submit tiny.json --print", "No such option"),
        ("status packtune-1", "Missing option '--address'"),
    ],
)
def test_a_ray_job_stays_the_default(line, message):
    done = command(line)
    assert (done.exit_code, message in done.output) == (2, True)
