"""A folder keeps the rule that chose its engines, also once a later release has another."""

import functools

import pytest

import analysis
import sweeps
from packtune.cli.frontend import TERMINAL
from packtune.cluster.connection import RayOptions
from packtune.engines.fused.algorithms.registry import FUSED_ALGORITHMS
from packtune.engines.fused.engine import FusedEngine
from packtune.engines.routing import ROUTING_RULES, Router, RoutingRule
from packtune.hyperparameters.algorithms.dqn import DQNParams
from packtune.hyperparameters.algorithms.ppo import PPOParams
from packtune.search_spaces.reading.validation import SpecReader
from packtune.sweeps.preparation.preparing import prepare, prepare_spec
from packtune.sweeps.resume.verification import verify_sweep
from tests.helpers import BY_SCORE, probe, tiny, written
from tests.release.samples import SAMPLES, copy_of

LATER = max(ROUTING_RULES) + 1


@pytest.fixture(autouse=True)
def _a_later_rule(monkeypatch):
    monkeypatch.setitem(ROUTING_RULES, LATER, RoutingRule(lambda params, env: "rllib"))


@pytest.fixture
def run(trials_in_this_process):
    return functools.partial(sweeps.run, simulate_gpus=1)


@pytest.mark.ray
def test_a_new_folder_takes_the_latest_rule_and_keeps_it(tmp_path, monkeypatch, run):
    spec = tiny(stop={"iterations": 1})
    assert run(spec, tmp_path).runs["engine"].item() == "rllib"
    monkeypatch.setitem(ROUTING_RULES, LATER + 1, ROUTING_RULES[1])
    assert list(run(spec, tmp_path, overrides=["seeds=2"]).runs["engine"]) == ["rllib"] * 2
    monkeypatch.delitem(ROUTING_RULES, LATER)
    with pytest.raises(sweeps.BadInput, match=rf"rule {LATER}.*upgrade packtune"):
        run(spec, tmp_path)


@pytest.mark.ray
def test_format_1_keeps_rule_1_for_new_seeds_and_values_and_for_verify(tmp_path, run):
    out = copy_of("format-1", tmp_path)
    before = analysis.load(out).runs
    runs = run(out / "spec.json", out, overrides=["seeds=3", "lr={grid: [1e-3, 1e-2]}"]).runs
    assert set(before["run_id"]) < set(runs["run_id"])
    assert (set(runs["engine"]), len(runs.query("rerun == 0"))) == ({"fused"}, 12)
    stored = before.query("status == 'finished'")["run_id"].iloc[0]
    verify_sweep(out, RayOptions(simulate_gpus=1), TERMINAL, [stored])
    rerun = analysis.load(out).runs.query("rerun == 2")
    assert rerun[["run_id", "engine"]].to_numpy().tolist() == [[stored, "fused"]]


@pytest.mark.ray
def test_format_1_keeps_rule_1_for_optunas_later_batches(tmp_path, run):
    out = copy_of("format-1-optuna", tmp_path)
    runs = run(out / "spec.json", out).runs
    assert set(runs["run_id"]) == SAMPLES["format-1-optuna"]["extended"].keys()


@pytest.mark.parametrize(("rule", "models"), [(1, ["mlp", "mlp"]), (2, ["mlp", "nature_cnn"])])
def test_a_rule_says_whose_env_chooses_the_default_model(rule, models):
    reader = SpecReader(
        tiny({"env_config.side": {"grid": [8, 36]}}, env=probe("Beacon"), search=BY_SCORE)
    )
    prepared = prepare_spec(reader.spec, reader.document, routing=rule)
    assert [config.params.model for config in prepared.configs] == models


@pytest.mark.parametrize(("rule", "model"), [(2, "mlp"), (3, "mlp"), (4, "nature_cnn")])
def test_a_normalised_image_within_a_dict_gets_a_cnn_from_rule_4(rule, model):
    params = {"normalize_observations": True}
    reader = SpecReader({"env": written("Dashboard"), "params": params, "stop": {"steps": 1}})
    assert prepare_spec(reader.spec, reader.document, routing=rule).configs[0].params.model == model


def test_rllibs_model_config_beside_an_image_within_a_dict_is_refused_from_rule_4():
    rllib = {"model_config": {"use_lstm": True}}
    spec = {"env": written("Dashboard"), "rllib": rllib, "stop": {"steps": 1}}
    stored, new = SpecReader(spec), SpecReader(spec)
    assert prepare_spec(stored.spec, stored.document, routing=3).configs[0].params.model == "mlp"
    with pytest.raises(sweeps.BadInput, match="nature_cnn replaces"):
        prepare_spec(new.spec, new.document, routing=4)


def test_rule_1_does_not_follow_what_the_fused_engine_learns_later(monkeypatch):
    monkeypatch.setitem(FUSED_ALGORITHMS, "DQN", "a later module:DQN")
    monkeypatch.setattr(FusedEngine, "unsupported", lambda *_: iter(()))
    many_buttons = prepare(tiny(env=probe("ManyButtons"))).runs[0].env.facts
    for params, env in [(DQNParams(), None), (PPOParams(), many_buttons)]:
        assert Router("auto", 1).choose(params, env).name == "rllib"
