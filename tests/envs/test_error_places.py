"""Every error from a user's env gives its file and line, and no secret."""

import pytest

from packtune.errors import BadInput
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import tiny, train

SOURCE = """\
import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text import FrozenLakeEnv

class Maze(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, fault, after=0, api_key=None):
        self.fault, self.left, self.api_key = fault, after, api_key
        if fault == "built":
            raise NotImplementedError  # bare
        if fault == "type":
            len(5)  # typed
        if fault == "in numpy":
            np.stack([])  # stacked
        if fault == "in another env":
            FrozenLakeEnv(map_name="none")  # nested
        if fault == "refused":
            raise PermissionError(f"{api_key} is not valid")

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):  # stepped
        self.left -= 1
        if self.left < 0 and self.fault == "raises":
            raise KeyError(self.api_key)  # raised
        size = 3 if self.left < 0 and self.fault == "shape" else 2
        return np.zeros(size, np.float32), 0.0, False, False, {}

def wrap(env):
    return env.no_such_thing  # wrapped

gym.register("PlacedMaze-v0", Maze)
"""
SECRET = "not-a-real-key-0123"


def at(comment):
    (number,) = (i for i, line in enumerate(SOURCE.splitlines(), 1) if f"# {comment}" in line)
    return f"(maze.py:{number}"


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.setattr("gymnasium.envs.registration.logger.warn", lambda *_: None)
    (tmp_path / "maze.py").write_text(SOURCE)

    def make(fault, name="Maze", **settings):
        return tiny(env=f"{tmp_path}/maze.py:{name}", env_config={"fault": fault} | settings)

    return make


def refusal(spec):
    with pytest.raises(BadInput) as refused:
        prepare(spec)
    return str(refused.value)


@pytest.mark.parametrize("name", ["Maze", "PlacedMaze-v0"])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("built", f"NotImplementedError at `raise NotImplementedError  # bare` {at('bare')})"),
        ("type", f"{at('typed')})"),
        ("in numpy", f"{at('stacked')})"),
        ("in another env", f"{at('nested')}, then gymnasium/envs/toy_text/frozen_lake.py:"),
        ("shape", f"declares {at('stepped')})"),
    ],
)
def test_before_a_sweep(spec, name, fault, expected):
    assert expected in refusal(spec(fault, name))


def test_in_a_wrapper(spec, tmp_path):
    assert at("wrapped") in refusal(spec("none") | {"wrappers": [f"{tmp_path}/maze.py:wrap"]})


@pytest.mark.parametrize(("fault", "comment"), [("raises", "raised"), ("shape", "stepped")])
def test_in_training(spec, tmp_path, capsys, monkeypatch, fault, comment):
    monkeypatch.setenv("KEY", SECRET)
    runs = train(spec(fault, after=20, api_key={"from_env": "KEY"}), tmp_path / "out").runs
    assert at(comment) in runs["error"][0]
    assert SECRET not in runs["error"][0] + capsys.readouterr().err


@pytest.mark.parametrize("key", [SECRET, {"from_env": "KEY"}], ids=["typed", "from_env"])
def test_no_message_of_the_check_holds_a_secret(spec, monkeypatch, key):
    monkeypatch.setenv("KEY", SECRET)
    messages = [
        refusal(spec("refused", api_key=key)),
        refusal(spec("type", "PlacedMaze-v0", api_key=key)),
        refusal(spec("none", api_key=key, aftr=1)),
        *prepare(spec("raises", api_key=key)).warnings,
    ]
    assert sum("***" in each or "from_env" in each for each in messages) >= 4
    assert SECRET not in "".join(messages)


def test_a_mending_line_names_the_variable_and_not_its_value(spec, monkeypatch):
    monkeypatch.setenv("KEY", "abc")
    message = refusal(spec("none", api_key={"from_env": "KEY"}, aftr=1))
    assert "`env_config: {fault: none, api_key: {from_env: KEY}, after: 1}`" in message
