"""Envs in the styles in which people write them, and with the slips that they make."""

import ctypes
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.probe_envs import Faulty

LENGTH = 5
ACTION_SPACES = {
    "from 3": Discrete(4, start=3),
    "dials": MultiDiscrete([[3, 2], [2, 5]], start=[[-1, 0], [40, 7]]),
    "keys": MultiBinary([2, 2]),
    "count": Box(1, 6, (2,), np.int32),
    "at least 0": Box(0, np.inf, (3,)),
    "doubles": Box(0.1, 0.3, (2, 2), np.float64),
    "named": Dict(gear=Discrete(3, start=1), throttle=Box(2, 3, (2,)), lights=MultiBinary(2)),
    "nested": Tuple([Box(-1, 0, ()), Dict(arm=MultiDiscrete([2, 3]), grip=Box(0, 9, (1,), int))]),
}


class Short(gym.Env):
    """Episodes of LENGTH steps. A subclass says what it shows and what an action earns."""

    observation_space, action_space = Box(-1, 1, (3,)), Discrete(2)

    def show(self):
        return self.np_random.uniform(-1, 1, 3).astype(np.float32)

    def earn(self, action):
        return float(action)

    def tell(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        return self.show(), self.tell()

    def step(self, action):
        reward = self.earn(action)
        self.clock += 1
        return self.show(), reward, self.clock == LENGTH, False, self.tell()


class Referee(Short):
    """An action earns 1 if it lies in the space, which is given or named."""

    def __init__(self, space):
        self.action_space = ACTION_SPACES[space] if isinstance(space, str) else space

    def earn(self, action):
        return float(action in self.action_space)


class Combination(Short):
    """Each of the four parts of an action earns up to 1 for following the observation's sign."""

    observation_space = Discrete(2)
    action_space = Dict(
        dial=MultiDiscrete([3, 4], start=[5, -4]), key=MultiBinary(1), lever=Box(2, 6, (1,))
    )

    def show(self):
        self.sign = int(self.np_random.integers(2))
        return self.sign

    def earn(self, action):
        dials, key, lever = ([5, -1], 1, 3) if self.sign else ([7, -3], 0, 5)
        hits = np.sum(action["dial"] == dials) + (action["key"][0] == key)
        return hits + 1 - abs(action["lever"][0] - lever) / 3


class Menu(Short):
    """Two of six dishes are on offer. Each earns its price, and any other is an error."""

    def __init__(self, source="info", courses=1):
        self.source, self.courses = source, courses
        self.observation_space = Box(0, 1, (courses, 6))
        self.action_space = Discrete(6) if courses == 1 else MultiDiscrete([6] * courses)
        if source == "observation":
            flags = MultiBinary(6 * courses)
            self.observation_space = Dict(prices=self.observation_space, action_mask=flags)
        if source == "method":
            self.action_masks = self.flags

    def flags(self):
        return self.offered.ravel().astype(np.int8)

    def show(self):
        self.prices = self.np_random.random((self.courses, 6), np.float32)
        self.offered = self.np_random.random((self.courses, 6)).argsort() < 2
        if self.source == "observation":
            return {"prices": self.prices, "action_mask": self.flags()}
        return self.prices

    def tell(self):
        return {"action_mask": self.flags()} if self.source == "info" else {}

    def earn(self, action):
        chosen = np.arange(self.courses), action
        if not self.offered[chosen].all():
            raise ValueError("that is not on offer")
        return self.prices[chosen].mean()


class Cue(Short):
    """Shows a side at first, and then nothing. Naming it at the last step earns 1."""

    observation_space = Box(-1, 1, (1,))

    def show(self):
        if self.clock == 0:
            self.side = int(self.np_random.integers(2))
        return np.float32([(2 * self.side - 1) * (self.clock == 0)])

    def earn(self, action):
        return float(self.clock == LENGTH - 1 and action == self.side)


class Dashboard(Short):
    """A picture and a number each hold one bit, and the action must name both."""

    observation_space = Dict(camera=Box(0, 255, (36, 36, 3), np.uint8), speed=Box(-1, 1, (1,)))
    action_space = MultiBinary(2)

    def show(self):
        self.bits = self.np_random.integers(2, size=2)
        camera = np.full((36, 36, 3), 255 * self.bits[0], np.uint8)
        return {"camera": camera, "speed": np.float32([2 * self.bits[1] - 1])}

    def earn(self, action):
        return np.mean(action == self.bits)


class Cards(Short):
    """Each step earns the sum of the deck's top card and the action."""

    observation_space = Dict(deck=Box(-1, 1, (1,)), hand=Box(-1, 1, (3,)))

    def __init__(self, continuous=False):
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def show(self):
        self.top = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return {"deck": self.top, "hand": super().show()}

    def earn(self, action):
        return float(self.top[0] + np.sum(action))


class Screen(Short):
    def __init__(self, pixels):
        self.observation_space = Box(0, 255, (pixels, pixels, 3), np.uint8)

    def show(self):
        return np.full(self.observation_space.shape, self.clock, np.uint8)


class Workshop(Short):
    """Keeps a log in a folder of its own under `root`, and removes that when it is closed."""

    def __init__(self, root):
        self.bench = Path(tempfile.mkdtemp(dir=root))

    def earn(self, action):
        (self.bench / "log").write_text(f"{self.clock}")
        return float(action)

    def close(self):
        shutil.rmtree(self.bench)


class SavedWorkshop(Workshop):
    def get_state(self):
        return self.clock

    def set_state(self, state):
        self.clock = state


class HalfSavedWorkshop(SavedWorkshop):
    """Its state leaves out the wear, on which its rewards depend."""

    wear = 0

    def earn(self, action):
        self.wear += 1
        return super().earn(action) / self.wear


class Wage(Short):
    """Takes its settings as one dict, and has room for keywords that it ignores."""

    def __init__(self, config=None, **ignored):
        self.wage = config["wage"] if config else -1

    def earn(self, action):
        return self.wage


class Listener(Short):
    """Claims its two indices as it would a port, so a second copy with the same pair raises."""

    def __init__(self, env_config):
        self.claim = Path(
            env_config["root"], f"{env_config.worker_index}-{env_config.vector_index}"
        )
        self.claim.touch(exist_ok=False)

    def close(self):
        self.claim.unlink()


class Talkative(Short):
    """Its info changes in keys, shapes and types."""

    def tell(self):
        size = int(self.np_random.integers(4))
        return {"hits": np.ones(size), f"key {size}": {"a": "b"} if size % 2 else size}


class Loose(Short):
    """Gives what `Short` does, in other forms that Gymnasium accepts."""

    def __init__(self, form):
        self.form = form

    def step(self, action):
        seen, reward, ended, cut, info = super().step(action)
        if self.form == "numpy":
            return seen.astype(float), np.float32(reward), np.bool_(ended), np.bool_(cut), info
        if self.form == "arrays":
            return seen, np.array([reward]), np.array([ended]), np.array(cut), info
        return [seen.tolist(), [reward], int(ended), int(cut), info]


class Wrong(Short):
    def __init__(self, slip=None):
        self.slip = slip

    def reset(self, *, seed=None, options=None):
        seen, info = super().reset(seed=seed)
        return seen if self.slip == "no info" else (seen, info)

    def step(self, action):
        seen, reward, ended, cut, info = super().step(action)
        if self.slip == "old":
            return seen, reward, ended, info
        if self.slip == "typo":
            return self.observaton
        seen = {"short": seen[:2], "infinite": seen * np.inf, "none": None}.get(self.slip, seen)
        reward = {"two rewards": [1, 2], "nan reward": np.nan}.get(self.slip, reward)
        return seen, reward, ended, cut, None if self.slip == "no dict" else info


class Unseedable(Short):
    def reset(self):
        return super().reset()


class Waiting(Short):
    def __init__(self, seconds=0.002):
        self.seconds = seconds

    def earn(self, action):
        time.sleep(self.seconds)
        return float(action)


class Spawning(Short):
    """In training it starts a program that it never ends, and notes a draw under that one's id."""

    def __init__(self, root):
        self.root = Path(root)

    def reset(self, *, seed=None, options=None):
        if seed:
            self.program = subprocess.Popen(["sleep", "60"])
            (self.root / str(self.program.pid)).write_text(str(np.random.rand()))
        return super().reset(seed=seed)


class Crashing(Faulty):
    """Faults that only native code has."""

    def holds_the_gil(self, *_):
        libc = ctypes.PyDLL(None)
        while True:
            libc.sigblock(-1)
            libc.sleep(600)

    def exits(self, *_):
        os._exit(3)


class Flagged(Short):
    def __init__(self, wind=False, mode="calm", options=None):
        self.wind = wind


class Bonus(gym.Wrapper):
    """Changes the reward as a task's own shaping does, so the score counts it."""

    def __init__(self, env, bonus=1):
        super().__init__(env)
        self.bonus = bonus

    def step(self, action):
        seen, reward, *rest = self.env.step(action)
        return seen, reward + self.bonus, *rest


def normalised(records):
    env = Wage({"wage": -7})
    env = gym.wrappers.RecordEpisodeStatistics(env) if records else env
    return gym.wrappers.NormalizeReward(env)


def batch_of(num_envs, mode, kind="Short"):
    """An env that comes only as a vector env. `kind` is a class of this module or the probes'."""
    from tests import probe_envs

    make = globals().get(kind) or getattr(probe_envs, kind)
    return SyncVectorEnv([make] * num_envs, autoreset_mode=AutoresetMode[mode])
