"""A kind of env from outside the package: pure functions of numpy states, with no Gymnasium env.

`pure/Walk` is a line, on which the agent is paid for each step towards the middle.
"""

import pickle
from dataclasses import replace

import gymnasium as gym
import numpy as np

from packtune.envs.kinds.base import EnvKind
from packtune.envs.spaces.facts import facts_of
from packtune.envs.stepping.run_envs import SavedEnvs
from packtune.errors import BadInput


class Walk:
    spaces = gym.spaces.Box(-3, 3, (1,)), gym.spaces.Discrete(2)

    def __init__(self, steps=4):
        self.steps = steps

    def start(self, random, count):
        return random.uniform(-1, 1, count)

    def step(self, places, actions):
        return places + 0.1 * (2 * actions - 1), (actions == (places < 0)).astype(float)


class PureEnvs:
    """One run's envs. Their episodes all have the same length, so they reset together."""

    def __init__(self, functions, count, saved):
        self._functions, self._count, self.spaces = functions, count, functions.spaces
        if saved:
            self._random, self._places, self._age = pickle.loads(saved[0].content)

    def reset(self, seed, out):
        self._random = self._random if seed is None else np.random.default_rng(seed)
        self._places, self._age = self._functions.start(self._random, self._count), 0
        out.observations[:, 0] = self._places

    def step(self, actions, out):
        out.outcomes[:] = 0, 0, False, False
        if self._age == self._functions.steps:
            self.reset(None, out)
            return
        self._places, rewards = self._functions.step(self._places, actions.ravel())
        self._age += 1
        out.observations[:, 0] = self._places
        out.outcomes["reward"] = out.outcomes["score"] = rewards
        out.outcomes["terminated"] = self._age == self._functions.steps

    def save(self):
        state = self._random, self._places, self._age
        return [SavedEnvs("state", 0, self._count, pickle.dumps(state))]

    def close(self):
        pass


class PureKind(EnvKind):
    takes_wrappers, why_no_info = False, "pure functions give no metrics"

    @staticmethod
    def owns_name(reference):
        return reference.startswith("pure/")

    def maker(self):
        if self.env.reference != "pure/Walk":
            raise BadInput("the only pure env is pure/Walk")
        return Walk

    def spaces(self):
        return self.maker().spaces

    def examine(self, stall_seconds, ask_lives):
        return replace(facts_of(*self.spaces()), is_vector=True, saving="state")

    def open(self, wanted, saved, positions):
        return PureEnvs(self.maker()(**self.env.settings), wanted.count, saved)
