"""The hash of an env that the running script defines covers what the env reads, and no more."""

import pickle
import sys
from types import ModuleType

import pytest
from gymnasium.envs.registration import EnvSpec

from packtune.provenance.program_hashes import hashes_of_program

SCRIPT = """
import functools
import numpy as np

GRAVITY, MASS, WIND, DRAG, LENGTH, SPIN, LIMIT = 101, 102, 103, 104, 105, 106, 107
GOAL, SETTINGS, WALLS = np.array([108.0]), {(0, 1): [109], "rng": object()}, {"a", "110"}
spec, SEEDS = {"seeds": 201}, 202

def unused():
    return 203

def bonus():
    return 111

BONUSES = {"flat": bonus}
BONUSES["all"] = BONUSES

def in_a_property():
    return 112

class Base:
    def close(self):
        return 113

class Mine(Base):
    mass = MASS

    def __init__(self, wind=WIND, *, drag=DRAG, size=0, height=0):
        super().__init__()
        self.spec, self.SEEDS = None, None

    def step(self, action):
        return GRAVITY, GOAL, SETTINGS, WALLS, [BONUSES["flat"]() * LENGTH for _ in "ab"], Mine

    @property
    def reward(self):
        return in_a_property()

    @staticmethod
    def spin():
        return SPIN

def factory(limit):
    return lambda **settings: Mine(limit, **settings)

maker = functools.partial(factory(LIMIT), size=114)
registration = {"kwargs": {"height": 115}, "max_episode_steps": 116}
"""


@pytest.fixture
def hashes(tmp_path, monkeypatch):
    def of(source, pickled=False):
        script = tmp_path / f"script_{len(list(tmp_path.iterdir()))}.py"
        script.write_text(source)
        monkeypatch.setitem(sys.modules, "__main__", program := ModuleType("__main__"))
        program.__file__ = str(script)
        exec(compile(source, script, "exec"), vars(program))
        if pickled:
            pickle.dumps(program.Mine())
        return hashes_of_program(EnvSpec("Mine-v0", program.maker, **program.registration))

    return of


def test_each_value_that_the_env_reads_counts(hashes):
    original = hashes(SCRIPT)
    assert list(original) == ["__main__:<lambda>"]
    missed = [n for n in range(101, 117) if hashes(SCRIPT.replace(str(n), "999")) == original]
    assert missed == []


def test_the_rest_of_the_script_does_not_count(hashes):
    edited = SCRIPT.replace("201", "9").replace("202", "9").replace("203", "9")
    assert hashes(f"# A new first line.\n{edited}", pickled=True) == hashes(SCRIPT)


@pytest.mark.parametrize("entry_point", ["my_module:Env", dict])
def test_an_env_from_a_module_has_no_such_hash(entry_point):
    assert hashes_of_program(EnvSpec("Mine-v0", entry_point)) == hashes_of_program(None) == {}
