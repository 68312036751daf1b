"""Gives a VMAS env the step of layout.py, for what plays on the host: checks, and games."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from packtune.envs.agents.layout import AGENT_METRICS, AGENTS, FINAL_STATE, STATE
from packtune.envs.agents.rows import AgentRows, Info
from packtune.envs.spaces.masks import MASK, write_mask
from packtune.envs.stepping.metrics import METRICS
from packtune.envs.stepping.run_envs import FINAL, SavedEnvs, StepArrays
from packtune.envs.vmas.simulator import Build, Simulator, built
from packtune.envs.vmas.steps import mask_columns
from packtune.search_spaces.configs import RunEnv


class Batch:
    """The `RunEnvs` of a VMAS env on the CPU: made by `build(count)`, or restored from `saved`.

    All its agents are always due, and end together. Its state is their observations.
    """

    def __init__(
        self, env: RunEnv, build: Build, count: int, saved: Sequence[SavedEnvs] | None = None
    ) -> None:
        self._saving, self._metrics = env.facts.saving, env.metrics
        if saved:
            self._simulator = Simulator.loaded(saved[0].content, env.metrics, torch.device("cpu"))
        else:
            self._simulator = Simulator(built(build, count), env.metrics)
        self.inner, self._reader = self._simulator.env, self._simulator.reader
        self.spaces, self.rows = self._reader.spaces[0], AgentRows(env, self._reader.spaces)

    @property
    def infos(self) -> list[Info]:
        """The agents' infos in the last step, for the first env."""
        return [
            {key: value[0] for key, value in info.items() if torch.is_tensor(value) and value.ndim}
            for info in self._reader.infos
        ]

    def reset(self, seed: int | None, out: StepArrays) -> None:
        self._simulator.reset(seed)
        out.outcomes[...], out.info[AGENTS][...] = (0, 0, False, False), (0, True, False, False)
        self._show(out)

    def _show(self, out: StepArrays) -> None:
        out.observations[...] = self._simulator.observations.numpy()
        if STATE in out.info:
            out.info[STATE][...] = out.observations
        layout = self.rows.layout
        for place, agent in enumerate(self.rows.facts.agents if MASK in out.info else ()):
            if columns := mask_columns(agent.facts):
                mask = out.observations[:, layout.observations[place]][:, columns]
                write_mask(mask, out.info[MASK][:, layout.masks[place]])

    def step(self, actions: np.ndarray, out: StepArrays) -> None:
        step = self._simulator.step(torch.tensor(actions[:, 1:], dtype=torch.float32))
        last, rewards, terminated, truncated, metrics = (each.numpy() for each in step)
        self._show(out)
        for name in out.info.keys() & {FINAL, FINAL_STATE}:
            out.info[name][truncated] = last[truncated]
        agents, outcomes = out.info[AGENTS], out.outcomes
        agents["reward"], agents["due"] = rewards, True
        agents["terminated"], agents["truncated"] = terminated[:, None], truncated[:, None]
        outcomes["reward"] = outcomes["score"] = rewards.sum(1)
        outcomes["terminated"], outcomes["truncated"] = terminated, truncated
        if METRICS in out.info:
            out.info[METRICS][...] = metrics
        if AGENT_METRICS in out.info:
            self._write_agents_metrics(out.info[AGENT_METRICS])

    def _write_agents_metrics(self, out: np.ndarray) -> None:
        for (place, info), (column, metric) in itertools.product(
            enumerate(self._reader.infos), enumerate(self._metrics)
        ):
            is_given = metric.name in info and not metric.agents
            out[:, place, column] = np.ravel(info[metric.name]) if is_given else np.nan

    def save(self) -> list[SavedEnvs] | None:
        content = self._simulator.saved() if self._saving else None
        return [SavedEnvs("state", 0, self.inner.num_envs, content)] if content else None

    def pickled(self) -> bytes:
        return self._simulator.pickled()

    def close(self) -> None:
        """A VMAS env holds nothing until it renders."""
