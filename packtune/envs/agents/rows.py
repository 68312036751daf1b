"""Writes what an env's agents see and earn into its row of a step, as layout.py has it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from packtune.envs.agents.layout import AGENT_METRICS, AGENTS, STATE, AgentLayout
from packtune.envs.failures import EnvMistake
from packtune.envs.spaces.actions import ActionDecoder
from packtune.envs.spaces.facts import Spaces
from packtune.envs.spaces.masks import MASK, write_mask
from packtune.envs.spaces.observations import observation_writer
from packtune.envs.stepping.metrics import METRICS, read_metrics
from packtune.envs.stepping.run_envs import StepArrays
from packtune.hyperparameters.env_facts import MaskSource
from packtune.search_spaces.configs import RunEnv
from packtune.search_spaces.schema.metrics import Metric

Info = Mapping[str, Any]


class Happened:
    """What one step of one env has brought each agent, by its place."""

    def __init__(self, agents: int) -> None:
        self.rewards = [0.0] * agents
        self.due = [False] * agents
        self.terminated, self.truncated = [False] * agents, [False] * agents
        self.infos: dict[int, Info] = {}
        self.is_over = False


def mean_metrics(metrics: Sequence[Metric], infos: Sequence[Info]) -> list[float]:
    """Each metric's mean over the agents whose info gives it, or NaN."""
    columns = zip(*(read_metrics(metrics, info) for info in infos or [{}]), strict=True)
    given = ([value for value in column if not math.isnan(value)] for column in columns)
    return [sum(values) / len(values) if values else math.nan for values in given]


def flat_state(env: Any) -> np.ndarray:
    """An env's own `state()`, as a vector."""
    state = env.state()
    if isinstance(state, dict | tuple):
        state = gym.spaces.flatten(env.state_space, state)
    return np.asarray(state, np.float32).ravel()


class AgentRows:
    """Knows each agent's columns. One serves all of a run's envs."""

    def __init__(self, env: RunEnv, spaces: Sequence[Spaces]) -> None:
        self.facts, self.layout, self._metrics = env.facts, AgentLayout(env.facts), env.metrics
        self._writers = [observation_writer(observations) for observations, _ in spaces]
        self._decoders = [ActionDecoder(actions) for _, actions in spaces]
        self._has_choices = [bool(agent.facts.choices) for agent in env.facts.agents]
        self.mask_sources: dict[int, MaskSource] = {}
        """Where each agent has been seen to have a mask, by its place."""

    def decoded(self, actions: np.ndarray) -> list[Any]:
        """From rows of actions, each agent's actions as its env takes them: [agents][rows]."""
        parts = zip(self._decoders, self.layout.actions, strict=True)
        chosen = (decoder.each(actions[:, columns]) for decoder, columns in parts)
        # PettingZoo's wrappers check and compute far faster with Python's ints than with numpy's.
        pairs = zip(chosen, self.facts.agents, strict=True)
        return [own.tolist() if each.facts.actions == "discrete" else own for own, each in pairs]

    def observe(self, place: int, observation: Any, row: np.ndarray) -> None:
        """Write an agent's observation into its part of a row that has all agents'."""
        try:
            self._writers[place](observation, row[self.layout.observations[place]])
        except EnvMistake as mistake:
            raise EnvMistake(f"for {self.facts.agents[place].name}, {mistake}") from None

    def show(self, place: int, observation: Any, info: Info, out: StepArrays, env: int) -> None:
        """Write what an agent that is due acts on."""
        self.observe(place, observation, out.observations[env])
        if MASK not in out.info or not self._has_choices[place]:
            return
        if isinstance(observation, dict) and (mask := observation.get(MASK)) is not None:
            self.mask_sources[place] = "observation"
        elif (mask := info.get(MASK)) is not None:
            self.mask_sources[place] = "info"
        try:
            write_mask(mask, out.info[MASK][env, self.layout.masks[place]])
        except EnvMistake as mistake:
            raise EnvMistake(f"for {self.facts.agents[place].name}, {mistake}") from None

    def write_own_state(self, game: Any, row: np.ndarray) -> None:
        if len(state := flat_state(game)) != len(row):
            raise EnvMistake(
                f"{STATE}() returned {len(state)} numbers, and {len(row)} after its first reset; "
                "it should always return as many"
            )
        row[...] = state

    def write(self, steps: Sequence[Happened], out: StepArrays, envs: slice | list[int]) -> None:
        """Write the rewards, flags and metrics of these envs' steps."""
        agents, outcomes = out.info[AGENTS], out.outcomes
        agents["reward"][envs] = rewards = np.array([step.rewards for step in steps])
        agents["due"][envs] = [step.due for step in steps]
        agents["terminated"][envs] = [step.terminated for step in steps]
        agents["truncated"][envs] = [step.truncated for step in steps]
        outcomes["reward"][envs] = outcomes["score"][envs] = [sum(step.rewards) for step in steps]
        outcomes["truncated"][envs] = [s.is_over and True in s.truncated for s in steps]
        outcomes["terminated"][envs] = [s.is_over and True not in s.truncated for s in steps]
        if (metrics := out.info.get(METRICS)) is None:
            return
        for column, metric in enumerate(self._metrics):
            if metric.agents:
                metrics[envs, column] = sum(rewards[:, place] for place in metric.agents)
            else:
                infos = (list(step.infos.values()) for step in steps)
                metrics[envs, column] = [mean_metrics([metric], each)[0] for each in infos]
        if AGENT_METRICS in out.info:
            out.info[AGENT_METRICS][envs] = list(map(self._of_each_agent, steps))

    def _of_each_agent(self, step: Happened) -> list[list[float]]:
        infos = (step.infos.get(place, {}) for place in range(len(step.due)))
        return [
            [math.nan if m.agents else read_metrics([m], info)[0] for m in self._metrics]
            for info in infos
        ]
