"""Several agents and self-play work with every way of searching and of going on."""

import pytest

import packtune
from tests.helpers import fingerprints, tiny

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("without_ray")]
GAME = {"env": "tests.agent_envs:Duel", "self_play": {"pool": 2}}
TEAM = {"env": "tests.agent_envs:Unlike"}
each_kind = pytest.mark.parametrize("kind", [GAME, TEAM], ids=["game", "team"])
RATES = {"lr": {"loguniform": [1e-3, 3e-2]}}


def spec_of(kind, params, steps=1024, **keys):
    return tiny(params, stop={"steps": steps}, **kind, **keys)


@each_kind
@pytest.mark.parametrize(
    "search",
    [
        {"method": "auto", "samples": 5},
        {"method": "optuna", "samples": 4, "halving": True},
        {"method": "pbt", "population": 4, "interval": 256},
    ],
    ids=lambda each: each["method"],
)
def test_a_search_finds_a_winner_whose_rerun_is_the_same(tmp_path, kind, search):
    checks = {"reruns": 1, "confirm_seeds": 2}
    sweep = packtune.run(spec_of(kind, RATES, search=search, seeds=2, checks=checks), tmp_path)
    assert sweep.best is not None
    assert {verdict.outcome for verdict in packtune.check(sweep)} == {"pass"}
    assert ("rating" in sweep.configs) == (kind is GAME)


@each_kind
def test_a_sweep_that_goes_further_equals_one_that_was_that_long(tmp_path, kind):
    params = {"lr": {"grid": [1e-3, 1e-2]}, "normalize_observations": True}
    packtune.run(spec_of(kind, params, 384), tmp_path / "parts")
    further, whole = (packtune.run(spec_of(kind, params), tmp_path / n) for n in ("parts", "whole"))
    assert fingerprints(further) == fingerprints(whole)
    column = "rating" if kind is GAME else "score"
    assert further.configs[column].equals(whole.configs[column])


@each_kind
def test_a_run_starts_from_an_exported_team_and_follows_a_schedule(tmp_path, kind):
    first = packtune.run(spec_of(kind, {"lr": 0.02, "central_value": True}), tmp_path / "first")
    packtune.export(tmp_path / "first", tmp_path / "best", onnx=False)
    keys = {"start_from": str(tmp_path / "best"), "schedules": {"lr": {"linear": {"to": 0}}}}
    history = packtune.run(spec_of(kind, {}, 256, **keys), tmp_path / "second").history
    assert history["score"].iloc[0] > first.history["score"].iloc[0]
    assert history["scheduled_lr"].tolist() == pytest.approx([1e-3, 5e-4], rel=0.02)


@pytest.mark.parametrize("side", [5, 40])
def test_agents_that_see_images_get_a_cnn_and_learn(tmp_path, side):
    spec = spec_of({"env": "tests.agent_envs:Pictures"}, {"gamma": 0.0}, env_config={"side": side})
    del spec["params"]["fcnet_hiddens"]
    sweep = packtune.run(spec | {"final_evaluation": {"episodes": 10}}, tmp_path)
    assert sweep.runs["evaluation.score"].item() == 6
