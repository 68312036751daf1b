"""Plays an env of several agents at random, to find out about it before a sweep."""

import time
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from packtune.envs.agents.layout import AGENTS, AgentLayout, side_by_side
from packtune.envs.agents.rows import AgentRows, Info, mean_metrics
from packtune.envs.spaces.actions import axes_of, choices_of
from packtune.envs.spaces.facts import Spaces
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.run_envs import EnvsWanted, OpenEnvs
from packtune.hyperparameters.env_facts import EnvFacts, StepTime
from packtune.search_spaces.schema.metrics import Metric


class AgentEnvs(OpenEnvs, Protocol):
    """Open envs of several agents."""

    rows: AgentRows

    @property
    def infos(self) -> list[Info]:
        """The agents' infos in the last step of a lone env."""

    def pickled(self) -> bytes:
        """Raises, with the reason, where they do not pickle."""


def wanted_for_play(facts: EnvFacts, count: int, state: bool = False) -> EnvsWanted:
    layout = AgentLayout(facts)
    return EnvsWanted(count, layout.features, info=layout.info(True, state))


class RandomActions:
    """Takes each legal action equally often. `spaces` are those of the env's agents."""

    def __init__(self, spaces: Sequence[Spaces]) -> None:
        self._choices = [side_by_side(choices_of(actions)) for _, actions in spaces]
        self._axes = [axes_of(actions) for _, actions in spaces]

    def draw(self, agent: int, masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """The flat actions of the agent at this place, from its masks [envs, options]."""
        scores, (low, high, centre, radius) = (
            generator.random(masks.shape) + masks,
            self._axes[agent],
        )
        chosen = [scores[:, options].argmax(axis=1) for options in self._choices[agent]]
        drawn = centre + radius * generator.uniform(-1, 1, (len(masks), len(centre)))
        return np.column_stack([*chosen, drawn.clip(low, high)]).astype(np.float32)


class AgentPlayer:
    """Plays seeded random legal actions. For the checks of metrics it is like a `Player`."""

    def __init__(self, envs: AgentEnvs, wanted: EnvsWanted, spaces: Sequence[Spaces]) -> None:
        self.envs, self.out, self._random = envs, wanted.blank(), np.random.default_rng(0)
        self._actions = RandomActions(spaces)
        self.step_time = StepTime()
        """That of its quickest step."""

    @property
    def ended(self) -> np.ndarray:
        return self.out.outcomes["terminated"] | self.out.outcomes["truncated"]

    @property
    def is_done(self) -> bool:
        return bool(self.ended.any())

    @property
    def info(self) -> dict[str, Any]:
        return {key: value for info in self.envs.infos for key, value in info.items()}

    def metric_values(self, metrics: Sequence[Metric]) -> np.ndarray:
        return np.array([mean_metrics(metrics, self.envs.infos)], float)

    def reset(self, seed: int | None = 0) -> None:
        self.envs.reset(seed, self.out)

    def action(self) -> np.ndarray:
        layout, legal = self.envs.rows.layout, self.out.info[MASK]
        actions = np.ones((len(legal), layout.entries), np.float32)
        for place in np.flatnonzero(self.out.info[AGENTS]["due"].any(0)).tolist():
            masks = legal[:, layout.masks[place]]
            actions[:, layout.actions[place]] = self._actions.draw(place, masks, self._random)
        return actions

    def step(self) -> np.ndarray:
        """Take one random step. Returns its actions."""
        actions, began, cpu = self.action(), time.perf_counter(), time.process_time()
        self.envs.step(actions, self.out)
        taken = StepTime(time.perf_counter() - began, time.process_time() - cpu)
        self.step_time = min(self.step_time, taken) if self.step_time.seconds else taken
        return actions

    def seen(self) -> bytes:
        """What the due agents observe, and which agents have ended, as bytes for comparing."""
        agents, parts = self.out.info[AGENTS], self.envs.rows.layout.observations
        due = (self.out.observations[agents["due"][:, at], each] for at, each in enumerate(parts))
        flags = (agents[name] for name in ("due", "terminated", "truncated"))
        return b"".join(each.tobytes() for each in (*due, *flags))
