"""The spec's `schedules`, from the spec to the folder. tests/extending has what they compute."""

import pytest
from ruamel.yaml import YAML

import packtune
from packtune.errors import BadInput
from packtune.search_spaces.reading.validation import load_spec
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import fingerprints, render, tiny

pytestmark = pytest.mark.usefixtures("without_ray")
COSINE = {"cosine": {"to": 0.0, "warmup": 0.0}}
OPTIONS = [None, "cosine", {"points": [[0, 1], [0.5, 0.1]]}]


def scheduled(schedules=None, params=None, **keys):
    return tiny(params, **{"schedules": schedules, "stop": {"steps": 256}} | keys)


def only(spec, overrides=()):
    (config,) = prepare(spec, overrides).configs
    return config


def test_a_schedule_has_one_id_however_it_is_written():
    config = only(scheduled({"lr": {"cosine": {"to": 0}}}))
    assert config.params.as_dict()["schedules.lr"] == COSINE | {"steps": 256}
    alike = [
        only(scheduled({"lr": "Cosine"})),
        only(scheduled(params={"schedules.lr": COSINE})),
        only(scheduled(), ["schedules.lr=cosine"]),
        only(scheduled({"lr": COSINE | {"steps": 256}}, stop={"steps": 999})),
    ]
    assert {each.config_id for each in alike} == {config.config_id}
    plain = only(scheduled())
    assert (plain.shape, plain.config_id) == (config.shape, only(tiny()).config_id)
    assert only(scheduled({"lr": COSINE}, stop={"steps": 999})).config_id != config.config_id
    spec = load_spec(scheduled({"lr": "linear"}, {"schedules.gamma": {"grid": OPTIONS}}))
    assert load_spec(spec.written()) == spec


def test_it_applies_where_its_number_has_an_effect():
    spec = {"env": "Pendulum-v1", "algorithm": {"grid": ["PPO", "SAC"]}, "stop": {"steps": 99_000}}
    spec |= {"params": {"entropy_coeff": {"grid": [0, 0.1]}}}
    spec |= {"schedules": {"entropy_coeff": "linear", "actor_lr": "linear"}}
    found = [[n for n in c.params.as_dict() if "schedules." in n] for c in prepare(spec).configs]
    assert sorted(found) == [[], ["schedules.actor_lr"], ["schedules.entropy_coeff"]]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (scheduled({"gama": "cosine"}), "schedules.gama: .* did you mean 'gamma'"),
        (scheduled(params={"schedules.gama": "cosine"}), "did you mean 'gamma'"),
        (scheduled({"num_epochs": "cosine"}), "fixed for a whole run"),
        (scheduled({"lr": {"cosin": {}}}), "schedules.lr.cosin: .* did you mean 'cosine'"),
        (scheduled({"lr": {"cosine": {"warmpu": 1}}}), "did you mean 'warmup'"),
        (scheduled({"lr": {"grid": OPTIONS}}), "put schedules.lr under params"),
        (scheduled({"lr": "cosine"}, stop={"iterations": 1}), "needs a length"),
        (scheduled({"entropy_coeff": "cosine"}), "schedules.entropy_coeff: has no effect"),
        (scheduled({"lr": "cosine"}, engine="rllib"), "needs the fused engine"),
        ({"trainer": print, "schedules": {"lr": "cosine"}}, "trainer would ignore it"),
    ],
)
def test_a_faulty_one_says_why(spec, message):
    with pytest.raises(BadInput, match=message):
        prepare(spec)


@pytest.mark.parametrize("method", ["grid", "auto", "optuna"])
@pytest.mark.long_except("grid")
def test_searched_schedules_are_ranked_reported_and_exported(tmp_path, method):
    form, budget = ("grid", {}) if method == "grid" else ("choice", {"samples": 8})
    params = {"schedules.lr": {form: OPTIONS}}
    spec = scheduled(params=params, seeds=2, search={"method": method} | budget)
    sweep = packtune.run(spec, tmp_path / "out")
    assert len(sweep.configs) == 3
    assert len(set(fingerprints(sweep).values())) == len(sweep.runs)
    assert list(sweep.parameters.index) == ["schedules.lr"]
    assert all(b"cosine" in render(sweep, each) for each in ("text", "markdown", "html"))
    exported = []
    for config_id in sweep.configs["config_id"]:
        packtune.export(tmp_path / "out", tmp_path / config_id, config_id=config_id, onnx=False)
        exported.append(YAML().load(tmp_path / config_id / "spec.yaml").get("schedules"))
        assert only(tmp_path / config_id / "spec.yaml").config_id == config_id
    assert None in exported
    assert {"lr": COSINE | {"steps": 256}} in exported


def test_a_longer_budget_keeps_its_length(tmp_path):
    packtune.run(scheduled({"lr": "cosine"}), tmp_path)
    with pytest.raises(BadInput, match="add steps: 256 to the schedule of lr"):
        packtune.run(scheduled({"lr": "cosine"}, stop={"steps": 512}), tmp_path)
    with pytest.raises(BadInput, match="learning rate has reached 0"):
        packtune.extend(tmp_path, top=1, steps=512)
    longer = scheduled({"lr": COSINE | {"steps": 256}}, stop={"steps": 512})
    assert packtune.run(longer, tmp_path).runs["steps"].item() >= 512
