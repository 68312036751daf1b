"""The time that `plan` and `init` estimate for a sweep."""

import pytest

import packtune
from packtune.cli.first_spec import first_spec
from packtune.envs.kinds.base import EnvKind
from packtune.hyperparameters.env_facts import EnvTiming
from packtune.resources import run_time
from packtune.resources.machines.speed import Slowness
from packtune.sweeps.preparation import wall_clock
from packtune.sweeps.preparation.wall_clock import duration

SAMPLED = {"lr": {"loguniform": [1e-4, 1e-2]}}
OPTUNA = {"method": "optuna", "samples": 8}
RUN = 10_240
"""The seconds of one run: as many steps of a second each, beside which all else is nothing."""


@pytest.fixture(autouse=True)
def steps_of_a_second(monkeypatch):
    second = 1 / run_time._OF_TIMED
    monkeypatch.setattr(EnvKind, "timing", lambda self: EnvTiming(second, second, 512))
    for module in (run_time, wall_clock):
        monkeypatch.setattr(module, "slowness_here", Slowness)


def planned(cpus=2, gpus=0, nodes=1, params=None, **keys):
    spec = {"env": "Pendulum-v1", "preset": "fast", "stop": {"steps": RUN}}
    spec["params"] = {"train_batch_size": 512} | (params or {})
    return packtune.plan(spec | keys, cpus=cpus, gpus=gpus, nodes=nodes)


@pytest.mark.parametrize(
    ("settings", "runs_in_a_row"),
    [
        ({}, 1),
        ({"seeds": 8}, 4),
        ({"seeds": 8, "nodes": 4}, 1),
        ({"seeds": 8, "cpus": 8, "packing": {"max_trials": 1}}, 8),
        ({"seeds": 8, "params": {"num_cpus_for_main_process": 0.25}}, 4),
        ({"cpus": 4, "params": {"num_env_processes": 4}}, 0.25),
        ({"cpus": 2, "params": {"num_env_processes": 8}}, 0.5),
        ({"seeds": 2, "checks": {"confirm_seeds": 4}}, 1 + 2),
        ({"seeds": 2, "checks": {"confirm_seeds": 4, "reruns": 2}}, 3 * (1 + 2)),
        ({"final_evaluation": {"episodes": 10}}, 1.5),
        ({"stop": {"iterations": 10}}, 0.5),
        ({"stop": {"steps": RUN, "seconds": RUN / 4 - 9}}, 0.25),
        ({"seeds": 4, "stop": {"seconds": RUN - 9}}, 2),
        ({"params": SAMPLED, "search": {"method": "random", "samples": 6}}, 3),
        ({"params": SAMPLED, "search": {"method": "random", "seconds": RUN}}, 1),
        ({"params": SAMPLED, "search": {"method": "random", "samples": 9, "seconds": RUN}}, 1),
        ({"params": SAMPLED, "search": {"method": "random", "samples": 2, "seconds": 1e6}}, 1),
        ({"params": SAMPLED, "search": OPTUNA | {"batch": 1}}, 8),
        ({"params": SAMPLED, "search": OPTUNA | {"batch": 1, "overlap": True}}, 4),
        ({"params": SAMPLED, "search": OPTUNA | {"halving": True}}, 4 * 0.25 + 0.75),
        ({"params": SAMPLED, "search": {"method": "pbt", "interval": 2048}}, 4),
    ],
)
def test_the_estimate_counts_the_runs_that_a_core_trains(settings, runs_in_a_row):
    assert planned(**settings).estimated_seconds == pytest.approx(runs_in_a_row * RUN, rel=0.02)


def test_an_env_that_waits_needs_no_cores_for_its_processes(monkeypatch):
    monkeypatch.setattr(EnvKind, "timing", lambda self: EnvTiming(1 / run_time._OF_TIMED, 0))
    seconds = planned(params={"num_env_processes": 8}).estimated_seconds
    assert seconds == pytest.approx(RUN / 8, rel=0.02)


def test_a_tiny_sweep_takes_its_start():
    assert 5 < planned(env="packtune/CartPole-v1").estimated_seconds < 15


def test_the_plan_says_it_and_what_cannot_be_known(tmp_path):
    assert str(planned()).endswith("\n\nit takes about 2.8 hours")
    assert planned(stop={"steps": RUN, "reward": 0}).estimate == (
        "it takes up to about 2.8 hours; less if runs meet stop.reward"
    )
    assert "no run on a GPU has checked" in planned(gpus=1, params={"num_gpus": 1}).estimate
    (tmp_path / "own.py").write_text("def train(params, run): pass")
    own = {"trainer": f"{tmp_path}/own.py:train", "seeds": 4}
    unknown = packtune.plan(own, cpus=2).as_dict()
    assert unknown["estimated_seconds"] is None
    assert "cannot be known" in unknown["estimate"]
    bounded = packtune.plan(own | {"stop": {"seconds": 3600}}, cpus=2)
    assert bounded.estimate.startswith("it takes up to about 2 hours")


def test_init_writes_the_time_and_warns_of_a_long_sweep(capsys):
    assert "To shorten it" in first_spec("Acrobot-v1", "PPO").splitlines()[-1]
    assert "this is a long sweep" in capsys.readouterr().err
    assert first_spec("packtune/CartPole-v1", "PPO").endswith(" seconds.\n")
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(1, "1 second"), (104, "100 seconds"), (150, "2.5 minutes"), (4e7, "460 days")],
)
def test_a_duration_has_two_digits(seconds, text):
    assert duration(seconds) == text
