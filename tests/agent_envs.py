"""Small PettingZoo envs whose rewards are known. Each observation is one-hot in the time."""

from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.utils import EzPickle
from pettingzoo import AECEnv, ParallelEnv


def one_hot(index, size=8):
    return np.eye(size, dtype=np.float32)[index]


class _Plain:
    metadata: ClassVar = {}
    render_mode = None

    def observation_space(self, agent):
        return Box(0, 1, (8,), np.float32)

    def action_space(self, agent):
        return Discrete(2)


class Turns(_Plain, AECEnv):
    """Turns go a, b, b, a. Move k pays `a` 10^k and `b` -2 * 10^k, whoever makes it.

    So `a` earns 111 for its first move and 1000 for its last. `b` is paid -2 before it moves, -20
    for its first move and -2200 for its second. With `truncates`, a time limit ends the game.
    """

    order = "abba"

    def __init__(self, truncates=False):
        self.possible_agents, self.truncates = ["a", "b"], truncates

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.agent_selection = ["a", "b"], 0, "a"
        self.rewards, self._cumulative_rewards = ({"a": 0, "b": 0} for _ in range(2))
        self.terminations, self.truncations = ({"a": False, "b": False} for _ in range(2))
        self.infos = {"a": {}, "b": {}}

    def observe(self, agent):
        return one_hot(self.time)

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[agent] = 0
        self.rewards = self.payment(action)
        self._accumulate_rewards()
        self.time += 1
        if self.time == len(self.order):
            (self.truncations if self.truncates else self.terminations).update(a=True, b=True)
        self.agent_selection = self.order[self.time % len(self.order)]

    def payment(self, action):
        return {"a": 10**self.time, "b": -2 * 10**self.time}


class AbruptTurns(Turns):
    """Empties `agents` at the end, and gives none a last turn."""

    def step(self, action):
        super().step(action)
        if self.time == len(self.order):
            self.agents = []


class Duel(Turns):
    """`a` names a number of 0 to 2, then `b`. The higher wins 1, and `b` may not name 2."""

    order = "ab"

    def observation_space(self, agent):
        return Dict(observation=super().observation_space(agent), action_mask=Box(0, 1, (3,), "i1"))

    def action_space(self, agent):
        return Discrete(3)

    def observe(self, agent):
        mask = np.array([1, 1, agent == "a"], np.int8)
        return {"observation": one_hot(self.time), "action_mask": mask}

    def payment(self, action):
        if self.time == 0:
            self.first = action
            return {"a": 0, "b": 0}
        assert action < 2, "an illegal move"
        result = int(np.sign(self.first - action))
        return {"a": result, "b": -result}


class Handicapped(Duel):
    """`a` gets 5 from `b` whatever they do. An agent's info says whether it named the higher."""

    def payment(self, action):
        paid = super().payment(action)
        self.infos = {agent: {"won": each > 0} for agent, each in paid.items()}
        return {"a": paid["a"] + 5 * self.time, "b": paid["b"] - 5 * self.time}


class WithEmptySeats(Duel):
    def __init__(self):
        super().__init__()
        self.possible_agents = list("abcdef")


class Lives(_Plain, ParallelEnv):
    """`steady` earns 1 a step until the time limit of 4, and `mortal` 10 until it dies at 2.

    `late` joins at 1, and earns 100 for each of its 3 actions. With `vanishes`, `mortal` leaves
    with no flag. An agent's info has its `pay`.
    """

    pay: ClassVar = {"steady": 1.0, "mortal": 10.0, "late": 100.0}

    def __init__(self, vanishes=False):
        self.possible_agents, self.vanishes = list(self.pay), vanishes

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["steady", "mortal"], 0
        return dict.fromkeys(self.agents, one_hot(0)), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.time += 1
        present = self.agents + ["late"] * (self.time == 1)
        rewards = {agent: self.pay[agent] * (agent in actions) for agent in present}
        terminations = {agent: agent == "mortal" and self.time == 2 for agent in present}
        truncations = dict.fromkeys(present, self.time == 4)
        self.agents = [each for each in present if not (terminations[each] or truncations[each])]
        if self.vanishes and self.time == 2:
            present, terminations = self.agents, dict.fromkeys(self.agents, False)
        infos = {agent: {"pay": self.pay[agent]} for agent in present}
        return dict.fromkeys(present, one_hot(self.time)), rewards, terminations, truncations, infos


class Timed(_Plain, ParallelEnv):
    """Two agents always see the same, and earn 1 and 2 a step until a time limit.

    Bootstrapped, their values are 1 / (1 - gamma) and twice that.
    """

    def __init__(self, limit=3, pay=1.0):
        self.possible_agents, self.limit, self.pay = ["one", "two"], limit, pay

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["one", "two"], 0
        return {"one": one_hot(0), "two": one_hot(1)}, {"one": {}, "two": {}}

    def state(self):
        return np.array([self.time, 1, 2])

    def step(self, actions):
        self.time += 1
        flags = (dict.fromkeys(self.agents, each) for each in (False, self.time == self.limit))
        seen, rewards = (
            {"one": one_hot(0), "two": one_hot(1)},
            {"one": self.pay, "two": 2 * self.pay},
        )
        results = seen, rewards, *flags, {"one": {}, "two": {}}
        self.agents = [] if self.time == self.limit else self.agents
        return results


class Unlike(ParallelEnv):
    """Three agents with different spaces see a random cue, and earn up to 1 a step by echoing it.

    The mask of `chooser`, in its info, forbids its last option. An episode has 5 steps.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    spaces: ClassVar = {
        "chooser": (Discrete(2), Discrete(3)),
        "pusher": (Box(-1, 1, (1,), np.float32), Box(-2, 2, (2,), np.float32)),
        "dialler": (Dict(cue=Discrete(2), time=Box(0, 5, (1,))), MultiDiscrete([2, 2])),
    }

    def __init__(self, render_mode=None):
        self.possible_agents, self.render_mode = list(self.spaces), render_mode
        self.random = np.random.default_rng()

    def observation_space(self, agent):
        return self.spaces[agent][0]

    def action_space(self, agent):
        return self.spaces[agent][1]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents, self.time = list(self.spaces), 0
        return self._next_cue()

    def _next_cue(self):
        self.cue = cue = int(self.random.integers(2))
        time = np.array([self.time], np.float32)
        seen = cue, np.array([2 * cue - 1], np.float32), {"cue": cue, "time": time}
        infos = {"chooser": {"action_mask": np.array([1, 1, 0])}, "pusher": {}, "dialler": {}}
        return dict(zip(self.spaces, seen, strict=True)), infos

    def step(self, actions):
        assert all(self.action_space(agent).contains(each) for agent, each in actions.items())
        assert actions["chooser"] != 2, "an illegal move"
        rewards = {
            "chooser": float(actions["chooser"] == self.cue),
            "pusher": 1 - abs(actions["pusher"][0] - (2 * self.cue - 1)) / 3,
            "dialler": np.mean(actions["dialler"] == self.cue),
        }
        self.time += 1
        flags = [dict.fromkeys(self.agents, each) for each in (self.time == 5, False)]
        self.agents = [] if self.time == 5 else self.agents
        seen, infos = self._next_cue()
        return seen, rewards, *flags, infos

    def render(self):
        return np.full((4, 4, 3), 50 * self.time, np.uint8)


class Unpicklable(Unlike, EzPickle):
    """Pickles only its arguments, as PettingZoo's own envs do."""

    def __init__(self):
        Unlike.__init__(self)
        EzPickle.__init__(self)


class Unsavable(Unpicklable):
    """It also counts its episodes, so an episode cannot be played again from its seed."""

    episodes = 0

    def reset(self, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed=None if seed is None else seed + self.episodes)


class Faulty(Timed):
    """Breaks PettingZoo's API in the way that `fault` names, at its second step."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        if fault == "nobody":
            del self.possible_agents

    def step(self, actions):
        seen, rewards, *flags, infos = results = super().step(actions)
        if self.time < 2:
            return results
        if self.fault == "stranger":
            self.agents, seen["three"] = [*self.agents, "three"], one_hot(0)
        return {
            "old": (seen, rewards, flags[0], infos),
            "flag": (seen, rewards, False, False, infos),
            "shape": (seen | {"two": np.zeros(3)}, *results[1:]),
            "unseen": ({"one": seen["one"]}, *results[1:]),
            "nan": (seen, rewards | {"two": np.nan}, *results[2:]),
            "text": (seen, rewards | {"two": "1"}, *results[2:]),
        }.get(self.fault, results)


class Undead(Turns):
    """Never removes the agents that have ended."""

    def _was_dead_step(self, action):
        pass


def vmas_balance(num_envs, max_steps=None):
    import vmas

    return vmas.make_env("balance", num_envs, max_steps=max_steps, dict_spaces=True)


class Pictures(Timed):
    """Each agent earns 1 for saying which half of its own image is lit."""

    def __init__(self, side):
        super().__init__()
        self.side, self.random = side, np.random.default_rng()

    def observation_space(self, agent):
        return Box(0, 255, (self.side, self.side, 1), np.uint8)

    def _shown(self):
        self.lit = dict(zip(self.possible_agents, self.random.integers(2, size=2), strict=True))
        is_lower = np.indices((self.side, self.side, 1))[0] > self.side // 2
        return {agent: np.uint8(255) * (is_lower == each) for agent, each in self.lit.items()}

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        return self._shown(), super().reset()[1]

    def step(self, actions):
        rewards = {agent: float(each == self.lit[agent]) for agent, each in actions.items()}
        return self._shown(), rewards, *super().step(actions)[2:]
