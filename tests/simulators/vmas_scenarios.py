"""VMAS scenarios that are quick to step, with the habits that keep runs from sharing one."""

import itertools
import random

import torch
import vmas
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario


class Drift(BaseScenario):
    """Agents earn their distance to the right. An episode ends early once the first is past 0.28.

    Each sees its place and the steps of its episode. `total` counts those of all its env's.
    """

    def make_world(self, batch_dim, device, habit=None, noise=0.0):
        world, self.habit, self.calls, self.noise = World(batch_dim, device), habit, 0, noise
        for name in ("left_0", "boss", "left_1"):
            world.add_agent(Agent(name, collide=False, u_multiplier=4))
        self.age, self.level = (torch.zeros(batch_dim, device=device) for _ in range(2))
        self.total = self.age.long()
        counter = itertools.count()
        self.hidden = lambda: next(counter)
        return world

    def reset_world_at(self, env_index=None):
        rows = slice(None) if env_index is None else env_index
        shape = (self.world.batch_dim, 2) if env_index is None else (2,)
        for agent in self.world.agents:
            agent.set_pos(torch.rand(shape, device=self.world.device) * 0.3, env_index)
        self.age[rows] = 0
        if self.habit == "one goal for all":
            self.goal = random.choice(self.world.agents)
        elif self.habit == "counts episodes":
            self.level[rows] += 1
        elif self.habit == "levels up":
            self.level[rows] = 0 if env_index is None else self.level[rows] + 1

    def post_step(self):
        self.age += 1
        self.total += 1
        self.calls += self.habit == "counts in Python"
        if self.habit == "fails" and (self.total > 1000).any():
            raise ValueError("too old")
        if self.habit == "asserts":
            assert (self.total < 12).all(), "too old"

    def reward(self, agent):
        earned = agent.state.pos[:, 0].clone()
        if self.habit == "noise":
            earned += torch.randn_like(earned)
        elif self.habit == "no noise":
            earned += torch.empty_like(earned).uniform_(-self.noise, self.noise)
        elif self.habit == "rare draw":
            earned[earned > 9] = torch.rand_like(earned[earned > 9])
        elif self.habit == "Python's draw":
            earned += random.random() > 2
        elif self.habit == "rare event":
            earned += (earned > 9).any()
        elif self.habit == "branch":
            earned += len([each for each in earned.tolist() if each > 9])
        elif self.habit == "neighbour":
            earned += earned.roll(1)
        elif self.habit == "closure":
            earned += self.hidden()
        return earned

    def observation(self, agent):
        seen = torch.column_stack([agent.state.pos, self.age])
        if self.habit != "mask":
            return seen
        only = torch.arange(9, device=seen.device) == 2 + self.world.agents.index(agent)
        return {"seen": seen, "action_mask": only.expand(len(seen), -1).float()}

    def done(self):
        return self.world.agents[0].state.pos[:, 0] > 0.28

    def info(self, agent):
        return {"age": self.age, "total": self.total}


def without_device(num_envs):
    return vmas.make_env(Drift(), num_envs, max_steps=4)


def elsewhere(num_envs, device="cpu"):
    env = without_device(num_envs)
    env.device = torch.device("meta")
    return env
