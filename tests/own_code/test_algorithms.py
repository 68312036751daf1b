"""A user's subclass as a spec's `algorithm`: its parameters, its ids, its folder and its export."""

import json
import pickle
import sys

import gymnasium as gym
import pytest
from ruamel.yaml import YAML

import packtune
from packtune.cli.first_spec import first_spec
from packtune.cluster.upload import user_files
from packtune.errors import BadInput
from packtune.store.files.checksums import sealed_json
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import fingerprints, render, tiny

pytestmark = pytest.mark.usefixtures("without_ray")
OURS = "my.py:MyPPO"
FILE = """\
from __future__ import annotations

from pathlib import Path
from typing import Literal

import packtune

Path(__file__).with_name("ran").touch()


class MyPPO(packtune.PPO):
    logit_l2: float = packtune.number(0, "Penalises large logits.")
    power: int = packtune.shape(2, "Their exponent.")
    centred = packtune.shape(False, "Whether their mean is taken off.")
    over: Literal["mean", "sum"] = packtune.shape("mean", "How samples add up.")
    lambda_ = 0.5

    def extra_loss(self, batch):
        return self.logit_l2 * batch.logits.abs().pow(self.power).mean()


class Other(MyPPO):
    pass


class PPO(packtune.PPO):
    pass


class MySAC(packtune.SAC):
    pass
"""
GRID = {"logit_l2": {"grid": [0, 1e-1]}}


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "my.py").write_text(FILE)
    return tmp_path / "my.py"


def ours(params=None, **keys):
    return tiny(params, **{"algorithm": OURS} | keys)


def values(spec, overrides=()):
    return [each.params for each in prepare(spec, overrides).configs]


def test_its_parameters_take_what_users_type_and_its_numbers_stack():
    given = {"logit_l2": {"grid": [0, "1e-3"]}, "power": 1e1, "centred": "yes", "over": "SUM"}
    configs = prepare(ours(given)).configs
    assert [repr(each.params.logit_l2) for each in configs] == ["0.0", "0.001"]
    params = configs[0].params
    assert (repr(params.power), params.centred, params.over) == ("10", True, "sum")
    assert (params.algorithm, params.variant, configs[0].engine.name) == (OURS, "PPO", "fused")
    assert configs[0].shape == configs[1].shape != prepare(ours()).configs[0].shape
    assert values(ours({"use_lstm": True}))[0].variant == "recurrent PPO"


def test_its_defaults_outrank_a_preset_and_params_outrank_both():
    spec = {"env": "CartPole-v1", "preset": "fast", "stop": {"steps": 10_000}}
    (plain,), (own,) = values(spec), values(spec | {"algorithm": OURS})
    assert plain.lambda_ != own.lambda_ == 0.5
    assert plain.as_dict() | {"lambda_": 0.5} == {n: getattr(own, n) for n in plain.as_dict()}
    assert values(spec | {"algorithm": OURS}, ["lambda=0.7"])[0].lambda_ == 0.7


def test_ids_tell_classes_and_edited_defaults_apart(file):
    names = ["PPO", "my.py:PPO", OURS, "my.py:Other"]
    before = [each.config_id for each in prepare(ours(algorithm={"grid": names})).configs]
    assert len(set(before)) == 4
    assert before[0] == prepare(tiny()).configs[0].config_id
    for old, new in (("lambda_ = 0.5", "lambda_ = 0.65"), ("number(0,", "number(1.5,")):
        file.write_text(FILE.replace(old, new))
        assert prepare(ours()).configs[0].config_id not in before


def test_it_may_lie_in_a_module_or_be_the_class_itself(file):
    file.rename("own_idea.py")
    (by_name,) = values(ours({"logit_l2": 1}, algorithm="own_idea:MyPPO"))
    (by_class,) = values(ours({"logit_l2": 1}, algorithm=sys.modules.pop("own_idea").MyPPO))
    assert by_name == by_class
    assert by_class.algorithm == "own_idea:MyPPO"


def test_beside_others_an_entry_may_be_for_it_alone():
    given = {"MyPPO.lr": 0.5, "my_py_PPO.lr": 0.25, "logit_l2": 1}
    given["gamma"] = {"value": 0.5, "when": {"algorithm": "MyPPO"}}
    spec = ours(given, algorithm={"grid": ["PPO", "my.py:PPO", OURS]})
    found = [(p.lr, p.gamma, getattr(p, "logit_l2", None)) for p in values(spec)]
    assert found == [(1e-3, 0.99, None), (0.25, 0.99, None), (0.5, 0.5, 1)]
    assert values(spec, ["MyPPO.lr=0.1"])[2].lr == 0.1


def test_it_gets_the_built_in_space_and_a_first_spec():
    search = {"space": "builtin", "samples": 2, "method": "random"}
    spec = {"env": "CartPole-v1", "search": search, "stop": {"steps": 10_000}}
    plain = prepare(spec).spec
    assert prepare(spec | {"algorithm": OURS}).spec.params == plain.params != {}
    both = prepare(spec | {"algorithm": {"grid": ["PPO", OURS]}}).spec
    assert both.params["MyPPO.lr"] == plain.params["lr"]
    first = first_spec("Pendulum-v1", "my.py:MySAC")
    assert "algorithm: my.py:MySAC" in first
    assert "critic_lr" in first


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algorithm": "my.py:MyPO"}, "algorithm: my.py has no class .* did you mean 'MyPPO'"),
        ({"algorithm": "my.py", "params": {}}, "name its class too"),
        ({"algorithm": "my.py:Path"}, "is no subclass of packtune.PPO"),
        ({"engine": "rllib"}, "my.py:MyPPO needs the fused engine"),
        ({"params": {"num_env_runners": 1}}, "supports num_env_runners=1"),
        ({"params": {"logit_12": 1}}, "did you mean 'logit_l2'"),
        ({"params": {"logit_l2": "much"}}, "params.logit_l2: expected a valid number"),
        ({"params": {"power": 0.5}}, "params.power: expected a valid integer"),
    ],
)
def test_a_faulty_spec_says_why_once(change, message):
    with pytest.raises(BadInput, match=message) as caught:
        prepare(ours(GRID) | change)
    assert len(str(caught.value).splitlines()) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lr: float = packtune.number(0.1, '')", "PPO has a parameter lr already.* lr = 0.1"),
        ("rounds: int = packtune.shape(1, '')", "packtune.PPO uses the name rounds"),
        ("score: float = packtune.number(1, '')", "score is a column of the results"),
        ("num_gpus_per_learner = packtune.shape(1, '')", "another name for num_gpus"),
        ("stop: float = packtune.number(1, '')", "stop is a key of the spec"),
        ("_hidden: float = packtune.number(1, '')", "must start with a letter"),
        ("beta: float = packtune.number('a', '')", "the default of beta: expected a valid number"),
        ("beta: list[float] = packtune.number([1], '')", "declare it with packtune.shape"),
        ("gamma = 2", "the default of gamma: expected less than or equal to 1"),
        ("beta: float = 0.1", "does not declare it: write beta = packtune.number"),
        ("beta = packtune.number(1.0, ''); loss = lambda _, batch: batch.logit", "logits"),
        ("learning_rate = 1e-5", "nothing uses its learning_rate; packtune calls it lr"),
        ("lamda = 0.9", "nothing uses its lamda; packtune calls it lambda_"),
        ("def extra_losses(self, batch): ...", "its extra_losses; packtune calls it extra_loss"),
        ("def compute_loss(self, batch): ...", "nothing uses its compute_loss"),
        ("beta = packtune.number(1.0, '')", "declares beta but overrides no loss"),
    ],
)
def test_a_faulty_class_says_why(file, line, message):
    file.write_text(f"import packtune\nclass MyPPO(packtune.PPO):\n    {line}\n")
    with pytest.raises(BadInput, match=message):
        prepare(ours({"beta": 1}))


def _scaled(algorithm, value):
    return algorithm.discount * value


def test_constants_and_helpers_may_have_any_name_if_they_are_used():
    class Tidy(packtune.PPO):
        LR = 1e-5
        lr = LR
        eps, lam, discount, author = 1e-8, 0.5, 0.9, "me"

        @property
        def weight(self):
            return self.lam

        def extra_losses(self, batch):
            return [(each.square() + self.eps).mean() for each in (batch.logits, batch.values)]

        def extra_loss(self, batch):
            return _scaled(self, self.weight * sum(self.extra_losses(batch)))

    (run,) = prepare({"env": "CartPole-v1", "algorithm": Tidy, "stop": {"steps": 1}}).runs
    assert run.config.params.lr == 1e-5


def test_a_run_travels_without_its_code_and_finds_it_again(file):
    (run,) = prepare(ours({"logit_l2": 1})).runs
    arrived = pickle.loads(pickle.dumps(run.config.params))
    assert arrived.as_dict() == run.params.as_dict()
    with pytest.raises(RuntimeError, match="has not been loaded"):
        arrived.extra_loss(None)
    assert pickle.loads(pickle.dumps(run)).with_code().params == run.params
    assert file in user_files(prepare(ours()).spec)[1]


def test_its_folder_is_read_and_exported_without_its_code(file, tmp_path):
    spec = ours(GRID, algorithm={"grid": ["PPO", OURS]}, seeds=2)
    trained = packtune.run(spec, "out")
    assert len(set(fingerprints(trained).values())) == 6
    packtune.run(tiny(seeds=2), "plain")
    for path in (file, tmp_path / "ran"):
        path.unlink()

    sweep = packtune.load("out")
    own = sweep.configs[sweep.configs["algorithm"] == OURS].sort_values("logit_l2")
    assert own[["logit_l2", "lambda_"]].to_numpy().tolist() == [[0, 0.5], [0.1, 0.5]]
    assert "logit_l2" in sweep.parameters.index
    assert all(OURS.encode() in render(sweep, form) for form in ("text", "markdown", "html"))
    assert "plain" in str(packtune.compare_sweeps(["out", "plain"]))
    packtune.export("out", "best", config_id=own["config_id"].iloc[1])
    assert (tmp_path / "best" / "policy.onnx").exists()
    env = gym.make("CartPole-v1")
    assert packtune.load_policy("best", env)(env.reset(seed=0)[0]) in (0, 1)

    file.write_text(FILE)
    packtune.load("out")
    assert not (tmp_path / "ran").exists()
    exported = YAML().load(tmp_path / "best" / "spec.yaml")
    assert exported["algorithm"] == f"{file}:MyPPO"
    again = packtune.run("best/spec.yaml", "again")
    expected = trained.runs[trained.runs["config_id"] == own["config_id"].iloc[1]]
    assert sorted(again.runs["fingerprint"]) == sorted(expected["fingerprint"])
    assert values(ours(start_from="best"))[0].fcnet_hiddens == [16]


def test_a_folder_that_lacks_the_declaration_still_runs_no_code(file, tmp_path):
    packtune.run(ours(stop={"iterations": 1}), "out")
    manifest = json.loads((tmp_path / "out" / "sweep.json").read_text())
    del manifest["algorithms"], manifest["checksum"]
    (tmp_path / "out" / "sweep.json").write_bytes(sealed_json(manifest))
    (tmp_path / "ran").unlink()
    file.write_text(FILE)
    with pytest.raises(BadInput, match=r"does not say which parameters my\.py:MyPPO has"):
        packtune.load("out")
    assert not (tmp_path / "ran").exists()


def test_it_extends_and_resumes_until_its_file_changes(file):
    spec = ours(GRID, stop={"steps": 256})
    packtune.run(spec, "out")
    assert packtune.extend("out", top=1, steps=512).runs["steps"].max() >= 512
    file.write_text(FILE.replace(".abs()", ""))
    with pytest.raises(BadInput, match=r"my\.py has changed since"):
        packtune.run(spec, "out", overrides=["seeds=2"])
    file.write_text(FILE.replace("lambda_ = 0.5", "lambda_ = 0.65"))
    with pytest.raises(BadInput, match=r"changed its default of lambda_: was 0\.5, now 0\.65"):
        packtune.run(spec, "out", accept_code_change=True)


def test_pbt_varies_its_numbers():
    search = {"method": "pbt", "population": 4, "interval": 128}
    spec = ours({"logit_l2": {"loguniform": [0.01, 1]}}, search=search, stop={"steps": 384})
    sweep = packtune.run(spec, "out")
    changes = [change for schedule in sweep.runs["schedule"] for change in schedule]
    assert any(change["parent"] and change["values"]["logit_l2"] for change in changes)
    assert b"logit_l2" in render(sweep, "text")
