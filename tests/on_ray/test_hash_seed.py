"""Each process that steps an env has a fixed hash seed, so a set of strings keeps its order."""

import os

import pytest

import packtune
from packtune.child_processes import HASH_SEED, HASH_SEED_IS_OURS
from tests.hashing_envs import reward_under
from tests.helpers import ROOT, tiny, train
from tests.own_trainers.scripts import only_run, script

ENV = f"{ROOT}/tests/hashing_envs.py:PaysAHash"


def paying(params=None, **keys):
    return tiny(params, env=ENV, stop={"iterations": 1}, **keys)


@pytest.mark.parametrize(
    "spec",
    [
        paying(),
        pytest.param(paying({"num_env_runners": 1}, engine="rllib"), marks=pytest.mark.long),
    ],
    ids=["trial", "remote runner"],
)
def test_the_workers_of_the_embedded_ray_have_one(tmp_path, spec):
    assert packtune.run(spec, tmp_path).runs["score"].item() == reward_under(
        os.environ.get(HASH_SEED, 0)
    )


@pytest.mark.parametrize("own", [None, pytest.param(7, marks=pytest.mark.long)])
def test_an_env_process_has_one(tmp_path, monkeypatch, own):
    monkeypatch.delenv(HASH_SEED_IS_OURS, raising=False)
    monkeypatch.setenv(HASH_SEED, str(own or ""))
    sweep = train(paying({"num_env_processes": 1}), tmp_path)
    assert sweep.runs["score"].item() == reward_under(own or 0)


@pytest.mark.usefixtures("trials_in_this_process")
@pytest.mark.parametrize(("is_ours", "expected"), [(True, 5), (False, 0)])
def test_a_script_gets_its_runs_seed_unless_the_user_has_set_one(
    tmp_path, monkeypatch, is_ours, expected
):
    monkeypatch.setenv(HASH_SEED, "0")
    monkeypatch.setenv(HASH_SEED_IS_OURS, "1" * is_ours)
    spec = script(tmp_path, "say(1, score=hash('a string') % 100_000)", seeds=[5])
    assert only_run(spec)["score"] == reward_under(expected)
