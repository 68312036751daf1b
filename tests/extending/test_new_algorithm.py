"""An algorithm that packtune knows only through two registry entries has all that PPO has."""

import re

import pytest

import packtune
from packtune.engines.fused.algorithms.registry import FUSED_ALGORITHMS
from packtune.hyperparameters.registry import ALGORITHMS
from tests.extending.reinforce import ReinforceParams
from tests.helpers import fingerprints, probe, render, train
from tests.probe_envs import MatchTheSign

PARAMS = {"fcnet_hiddens": [16], "num_envs_per_env_runner": 8, "train_batch_size": 128}
SPEC = {
    "env": probe("MatchTheSign"),
    "algorithm": "REINFORCE",
    "params": PARAMS | {"lr": 0.05, "baseline": {"grid": [0.5, 40]}, "num_gpus": 0},
    "seeds": 2,
    "stop": {"iterations": 12},
}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "REINFORCE", ReinforceParams)
    monkeypatch.setitem(FUSED_ALGORITHMS, "REINFORCE", "tests.extending.reinforce:Reinforce")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("baseline=high", "params.baseline: expected a valid number"),
        ("baselin=1", "did you mean 'baseline'"),
        ("clip_param=0.1", "REINFORCE has no such parameter; it belongs to PPO, PPG, APPO"),
        ("algorithm=PPO", "PPO has no such parameter; it belongs to REINFORCE"),
        ("engine=rllib", "REINFORCE needs the fused engine"),
    ],
)
def test_it_validates(override, message):
    with pytest.raises(packtune.BadInput, match=message):
        packtune.plan(SPEC, overrides=[override])


def test_it_expands_and_plans_as_one_stack():
    assert list(packtune.expand(SPEC)["baseline"]) == [0.5, 40]
    (kind,) = packtune.plan(SPEC, cpus=1).trial_kinds
    assert (kind["engine"], kind["trials"], kind["runs_each"]) == ("fused", 1, 4)


def test_a_run_is_the_same_alone_stacked_and_resumed(tmp_path):
    stacked = train(SPEC, tmp_path / "stacked")
    assert stacked.runs["fingerprint"].is_unique
    alone = ["baseline=40", "seeds=[2]"]
    train(SPEC, tmp_path / "alone", [*alone, "stop.iterations=5"])
    resumed = train(SPEC, tmp_path / "alone", alone)
    assert resumed.runs["resumed"].item() == "exactly"
    assert fingerprints(resumed).items() < fingerprints(stacked).items()


def test_it_learns_is_ranked_by_its_parameter_and_exports(tmp_path):
    sweep = train(SPEC, tmp_path, ["evaluation_interval=12"])
    assert list(sweep.configs["baseline"]) == [0.5, 40]
    assert sweep.configs["score"][0] > 0.9
    assert sweep.history[["policy_loss", "evaluation_score"]].notna().any().all()
    table = render(sweep, "table").decode()
    assert "REINFORCE on" in table
    assert re.search(r"rank +config +baseline +score.*\n.*\n +1 +\w+ +0.5 ", table)
    assert packtune.export(tmp_path, tmp_path / "best") == [
        "RLlib has no REINFORCE, so there is no RLlib script"
    ]
    act = packtune.load_policy(tmp_path / "best", MatchTheSign())
    assert [act({"sign": 0}), act({"sign": 1})] == [5, 6]


@pytest.mark.ray
@pytest.mark.long
def test_it_trains_and_resumes_in_a_worker_whose_registries_never_heard_of_it(tmp_path):
    train(SPEC, tmp_path / "out", ["stop.iterations=5"])
    sweep = packtune.run(SPEC | {"packing": {"max_trials": 1}}, tmp_path / "out", simulate_gpus=1)
    assert set(zip(sweep.runs["stack_size"], sweep.runs["resumed"], strict=True)) == {
        (4, "exactly")
    }
    assert fingerprints(sweep) == fingerprints(train(SPEC, tmp_path / "whole"))
