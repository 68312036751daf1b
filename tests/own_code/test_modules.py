"""How a spec names a user's torch modules and their keywords, from the spec to the export."""

import shutil
import sys

import gymnasium as gym
import pytest
from ray import tune
from ruamel.yaml import YAML

import packtune
from packtune.cluster.upload import user_files
from packtune.errors import BadInput
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import MODELS, probe, render, tiny
from tests.probe_models import Normed

pytestmark = pytest.mark.usefixtures("without_ray")
NET = {"model": "nets.py:Normed"}
WIDTHS = {"model_config.width": {"grid": [4, 8]}}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    for name in ("nets.py", "critics.py"):
        shutil.copy(MODELS, tmp_path / name)


def ids(params, overrides=()):
    return [each.config_id for each in prepare(tiny(params), overrides).configs]


def test_keywords_are_shapes_and_may_be_written_in_each_way():
    first, second = prepare(tiny(NET | WIDTHS)).configs
    assert (first.params.model_config, second.params.model_config) == ({"width": 4}, {"width": 8})
    assert first.shape != second.shape
    expected = [first.config_id, second.config_id]
    assert ids(NET | {"model_config": {"width": {"grid": [4, 8]}}}) == expected
    assert ids(NET | {"model_config": {"width": tune.grid_search([4, 8])}}) == expected
    assert ids(NET, ["model_config.width={grid: [4, 8]}"]) == expected
    assert ids(NET)[0] not in expected


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (tiny(NET | {"model_config.widht": 4}), "params.model_config.widht: .* 'width'"),
        (tiny(NET | {"model_config.activation": {"grid": ["Tanh", "Tan"]}}), "AttributeError"),
        (tiny(NET | {"critic": "critics.py:Nomed"}), "params.critic: .* 'Normed'"),
        (tiny(NET, model_config={"width": 4}), "it belongs under params"),
        (tiny(NET | {"model_config": 4}), "as in model_config.width: 64"),
        (tiny({"model": Normed((4,))}), "give its class"),
    ],
)
def test_a_fault_is_found_before_anything_starts(spec, message):
    with pytest.raises(BadInput, match=message):
        prepare(spec)


def test_a_critic_and_keywords_are_shipped_hashed_exported_and_inherited(tmp_path):
    spec = tiny(NET | WIDTHS | {"critic": "critics.py:Normed"}, stop={"iterations": 1})
    assert tmp_path / "critics.py" in user_files(prepare(spec).spec)[1]
    sweep = packtune.run(spec, "out")
    assert b"model_config.width" in render(sweep, "text")
    (wide,) = sweep.configs["config_id"][sweep.configs["model_config.width"] == 8]
    with (tmp_path / "critics.py").open("a") as file:
        file.write("raise SystemExit('the critic was imported')\n")
    packtune.export("out", "best", config_id=wide)
    assert (tmp_path / "best" / "policy.onnx").exists()
    params = YAML().load(tmp_path / "best" / "spec.yaml")["params"]
    assert (params["critic"], params["model_config.width"]) == (f"{tmp_path}/critics.py:Normed", 8)
    env = gym.make("CartPole-v1")
    assert packtune.load_policy("best", env, model=Normed)(env.reset(seed=0)[0]) in (0, 1)

    (tmp_path / "critics.py").write_text(MODELS.read_text() + "# edited\n")
    with pytest.raises(BadInput, match=r"critics\.py has changed since"):
        packtune.run(spec, "out", overrides=["seeds=2"])
    more = tiny(NET | {"critic": "critics.py:Normed"}, start_from="best")
    assert prepare(more).configs[0].params.model_config == {"width": 8}


def test_a_trainers_parameter_named_model_takes_no_class():
    with pytest.raises(BadInput, match=r"params\.model: expected a number, text"):
        prepare({"trainer": print, "params": {"model": Normed}})


def test_a_module_stacks_unless_its_images_are_large():
    stacks = [
        prepare(tiny(NET, env=probe("Beacon"), env_config={"side": side})).configs[0].stacks
        for side in (8, 36)
    ]
    assert stacks == [True, False]
