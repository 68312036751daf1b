"""A choice among fixed names means the same in any letter case."""

import typing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtune.errors import BadInput
from packtune.hyperparameters.registry import all_parameters
from packtune.hyperparameters.values import respelt
from packtune.search_spaces.reading.validation import load_spec
from packtune.sweeps.preparation.preparing import prepare


def spec_in(case):
    return {
        "env": "CartPole-v1",
        "algorithm": {"grid": [case("PPO"), case("DQN"), "DQN"]},
        "preset": case("sb3"),
        "engine": case("fused"),
        "params": {
            f"{case('PPO')}.lambda": 0.5,
            "fcnet_activation": {"grid": [case("relu"), case("tanh")]},
            "model": case("mlp"),
            "num_gpus": case("auto"),
            "tau": {"value": 0.5, "when": {"algorithm": case("DQN")}},
        },
        "exclude": [{"algorithm": case("PPO"), "fcnet_activation": case("relu")}],
        "metrics": [{"Height": case("max")}],
        "search": {
            "method": case("grid"),
            "objective": case("metrics") + ".Height",
            "direction": case("max"),
        },
        "stop": {"steps": 100},
        "checks": {"reward": {"target": 1, "configs": case("all")}},
        "loggers": [case("tensorboard")],
    }


def full_width(name):
    return "".join(chr(ord(letter) + 0xFEE0) for letter in name)


@pytest.mark.parametrize("case", [str.swapcase, str.title, full_width])
def test_a_spec_in_another_case_is_the_same_spec(case):
    assert load_spec(spec_in(case)).written() == load_spec(spec_in(str)).written()


def test_an_override_in_another_case_gives_the_same_runs():
    spec = {"env": "CartPole-v1", "params": {"ppo.lr": 0.5}, "stop": {"steps": 100}}
    typed = ["algorithm=ppo", "Ppo.lr=0.1", "search.objective=AUC", "compile=Eager", "seeds='2'"]
    clean = ["PPO.lr=0.1", "search.objective=auc", "compile=eager", "seeds=2"]
    ids = [[run.run_id for run in prepare(spec, each).runs] for each in (typed, clean)]
    assert ids[0] == ids[1] != [run.run_id for run in prepare(spec, ["seeds=2"]).runs]


def test_every_parameter_with_fixed_names_takes_them_in_capitals():
    pairs = [
        (each, name)
        for each in all_parameters().values()
        if typing.get_origin(each.annotation) is typing.Literal
        for name in typing.get_args(each.annotation)
    ]
    assert pairs
    assert all(each.validated(name.upper()) == name for each, name in pairs)


def test_a_users_own_names_and_values_keep_their_case():
    params = {"ppo.lr": "AUTO", "Lambda": "ReLU"}
    spec = load_spec({"script": {"command": ["a", "{params}"], "score": "Max"}, "params": params})
    assert (spec.written()["params"], spec.script.score) == (params, "Max")


def test_one_parameter_in_two_spellings_is_refused():
    spec = {"env": "CartPole-v1", "params": {"PPO.lr": 1, "ppo.lr": 2}, "stop": {"steps": 1}}
    with pytest.raises(BadInput, match=r"ppo\.lr: is another name for PPO\.lr"):
        load_spec(spec)


@given(st.lists(st.text("aAb", min_size=1, max_size=3)), st.text("aAbB", max_size=3))
def test_a_name_stays_itself_and_only_case_is_ever_changed(names, text):
    assert [respelt(name, names) for name in names] == names
    assert respelt(text, names).lower() == text.lower()
