"""`env_config` reaches a constructor in either form, or the error gives the line that mends it."""

import functools
import re
from typing import TypedDict

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from packtune.envs.kinds.registry import kind_of
from packtune.errors import BadInput, flow_yaml
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import tiny, train, written
from tests.written_envs import LENGTH, Short


class Sized(Short):
    def earn(self, action):
        return self.size


class Cfg(Sized):
    def __init__(self, cfg):
        self.cfg = cfg

    @property
    def size(self):
        return self.cfg.get("size", 1)


class Heir(Cfg):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


class Beside(Cfg):
    def __init__(self, env_params=None, render_mode=None, speed=1):
        self.cfg = env_params or {}


class Settings(TypedDict):
    size: int


class Typed(Cfg):
    def __init__(self, given: Settings):
        self.cfg = given


class LooksUp(Sized):
    def __init__(self, c):
        self.size = c["size"]


class Unclear(Cfg):
    def __init__(self, layout):
        self.cfg = layout if isinstance(layout, dict) else {next(iter(Settings.__annotations__)): 2}


class Keywords(Sized):
    def __init__(self, size=5, wind=False):
        self.size = size


class Required(Sized):
    def __init__(self, size: int):
        self.size = size


def built(env, settings):
    return kind_of(prepare(tiny(env=env, env_config=settings)).runs[0].env).sample().unwrapped


def mending_lines(env, settings):
    with pytest.raises(BadInput, match=r"test_constructors.py:\d+") as refused:
        built(env, settings)
    lines = re.findall(r"`(env_config: .*?)`", str(refused.value))
    return [YAML(typ="safe").load(line)["env_config"] for line in lines]


def test_an_env_in_rllibs_form_trains_whatever_its_argument_is_called(tmp_path):
    assert train(tiny(env=Cfg, env_config={"size": 9}), tmp_path).runs["score"][0] == 9 * LENGTH


@pytest.mark.parametrize("maker", [Cfg, Heir, Beside, Typed, LooksUp, lambda conf: Cfg(conf)])
@pytest.mark.parametrize("is_registered", [False, True])
def test_that_form_shows_in_a_name_a_type_or_a_look_up(monkeypatch, maker, is_registered):
    monkeypatch.setitem(gym.registry, "Own-v0", gym.envs.registration.EnvSpec("Own-v0", maker))
    assert built("Own-v0" if is_registered else maker, {"size": 9}).size == 9


def test_its_dict_has_rllibs_attributes_and_may_be_empty():
    assert built(Cfg, {}).cfg.vector_index == 0
    assert built(lambda _: Keywords(), {}).size == 5


def test_a_setting_with_an_argument_of_its_own_stays_out_of_the_dict():
    assert built(Beside, {"size": 9, "speed": 2}).cfg == {"size": 9}


def test_where_the_form_is_in_doubt_each_of_the_two_lines_mends_it():
    as_keyword, as_dict = mending_lines(Unclear, {"size": 9})
    assert (as_keyword, as_dict) == ({"layout": 9}, {"layout": {"size": 9}})
    assert (built(Unclear, as_keyword).size, built(Unclear, as_dict).size) == (2, 9)


def test_a_misspelt_keyword_does_not_vanish_into_a_dict_beside_it():
    assert mending_lines(Beside, {"sped": 2}) == [{"speed": 2}, {"env_params": {"sped": 2}}]


@pytest.mark.parametrize(
    ("maker", "settings", "mended"),
    [
        (Keywords, {"sise": 9, "wind": True}, {"size": 9, "wind": True}),
        (Keywords, {"colour": "red", "size": 9}, {"size": 9}),
        (Required, {"length": 9}, {"size": 9}),
        (Required, {}, {"size": "VALUE"}),
    ],
)
def test_a_constructor_that_takes_no_dict_gets_one_line(maker, settings, mended):
    assert mending_lines(maker, settings) == [mended]


def test_a_decorator_may_take_keywords_that_the_signature_hides():
    @functools.wraps(lambda cfg=None: None)
    def make(size):
        return Keywords(size)

    assert built(make, {"size": 9}).size == 9


def test_settings_from_the_environment_reach_the_env_and_its_wrappers(tmp_path, monkeypatch):
    def paid(env, pay):
        return gym.wrappers.TimeLimit(env, int(pay))

    monkeypatch.setenv("SIZE", "9000")
    monkeypatch.setenv("PAY", "2")
    spec = tiny(env=lambda size: Keywords(int(size)), env_config={"size": {"from_env": "SIZE"}})
    spec["wrappers"] = [
        {"use": written("Bonus"), "bonus": 0},
        {"use": paid, "pay": {"from_env": "PAY"}},
    ]
    assert train(spec, tmp_path).runs["score"][0] == 2 * 9000
    assert prepare(spec).runs[0].env.settings == {"size": {"from_env": "SIZE"}}
    monkeypatch.delenv("SIZE")
    with pytest.raises(BadInput, match="SIZE is not set"):
        prepare(spec)


_TEXT = st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), max_size=8)
_VALUES = st.recursive(
    _TEXT | st.integers() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3),
    max_leaves=5,
)


@given(_VALUES)
def test_a_suggested_line_reads_back_as_the_value(value):
    line = f"key: {flow_yaml(value)}"
    assert "\n" not in line
    assert YAML(typ="safe", pure=True).load(line) == {"key": value}
