"""Steps a VMAS env, which holds all of a run's envs as one batch of tensors."""

import contextlib
import io
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from vmas.simulator.environment import Environment

from packtune.envs.agents.layout import AGENT_METRICS, AGENTS, FINAL_STATE, STATE
from packtune.envs.agents.rows import AgentRows, Info
from packtune.envs.failures import EnvMistake
from packtune.envs.spaces.actions import leaves, part_at
from packtune.envs.spaces.facts import Spaces
from packtune.envs.stepping.metrics import METRICS
from packtune.envs.stepping.run_envs import FINAL, SavedEnvs, StepArrays
from packtune.search_spaces.configs import RunEnv

_PICKLE: Any = SimpleNamespace(__name__="pickle", Pickler=cloudpickle.Pickler)


def new_generators() -> list[Any]:
    """Seeded states of torch's, numpy's and Python's generators, as VMAS keeps them."""
    states = torch.Generator().manual_seed(0).get_state(), np.random.RandomState(0).get_state()
    return [*states, random.Random(0).getstate()]


@contextlib.contextmanager
def drawing_from(generators: list[Any]) -> Iterator[None]:
    """Have VMAS use and advance these states. By itself it has one set for all its envs."""
    shared = Environment.vmas_random_state
    before, shared[:] = shared[:], generators
    try:
        yield
    finally:
        generators[:], shared[:] = shared, before


def spaces_of_agents(env: Environment) -> list[Spaces]:
    def listed(spaces: Any) -> list[Any]:
        is_named = hasattr(spaces, "keys")
        return [spaces[each.name if is_named else at] for at, each in enumerate(env.agents)]

    pairs = zip(listed(env.observation_space), listed(env.action_space), strict=True)
    return [(_converted(observations), _converted(actions)) for observations, actions in pairs]


def _converted(space: Any) -> gym.Space[Any]:
    """VMAS has the spaces of the old Gym."""
    if hasattr(space, "keys"):
        return gym.spaces.Dict({key: _converted(part) for key, part in space.items()})
    if hasattr(space, "nvec"):
        return gym.spaces.MultiDiscrete(space.nvec)
    if hasattr(space, "n"):
        return gym.spaces.Discrete(space.n)
    return gym.spaces.Box(space.low, space.high, dtype=np.float32)


class Batch:
    """The `RunEnvs` of a VMAS env: made by `build(count)`, or restored from `saved`.

    All its agents are always due, and end together. Its state is their observations.
    """

    def __init__(
        self,
        env: RunEnv,
        build: Callable[[int], Environment],
        count: int,
        saved: Sequence[SavedEnvs] | None = None,
    ) -> None:
        self._saving, self._metrics = env.facts.saving, env.metrics
        if saved:
            content = io.BytesIO(saved[0].content)
            self.inner, self._generators = torch.load(content, weights_only=False)
        else:
            self._generators = new_generators()
            with drawing_from(self._generators):
                self.inner = build(count)
        spaces = spaces_of_agents(self.inner)
        self.spaces, self.rows = spaces[0], AgentRows(env, spaces)
        self._paths = [[path for path, _ in leaves(observations)] for observations, _ in spaces]
        self._infos: list[Info] = []

    @property
    def infos(self) -> list[Info]:
        """The agents' infos in the last step, for the first env."""
        return [
            {key: value[0] for key, value in info.items() if torch.is_tensor(value) and value.ndim}
            for info in self._infos
        ]

    def reset(self, seed: int | None, out: StepArrays) -> None:
        with drawing_from(self._generators):
            out.observations[...] = self._joined(self.inner.reset(seed))
        out.outcomes[...], out.info[AGENTS][...] = (0, 0, False, False), (0, True, False, False)
        if STATE in out.info:
            out.info[STATE][...] = out.observations

    def _joined(self, observations: Sequence[Any]) -> np.ndarray:
        each = zip(observations, self._paths, strict=True)
        parts = (part_at(seen, path) for seen, paths in each for path in paths)
        return torch.cat([part.reshape(len(part), -1) for part in parts], 1).numpy()

    def step(self, actions: np.ndarray, out: StepArrays) -> None:
        whole = torch.tensor(actions, dtype=torch.float32)
        with drawing_from(self._generators):
            results = self.inner.step([whole[:, columns] for columns in self.rows.layout.actions])
            observations, rewards, terminated, truncated, self._infos = results
            out.observations[...] = self._joined(observations)
            terminated = terminated.numpy().ravel()
            truncated = truncated.numpy() & ~terminated
            if (done := terminated | truncated).any():
                for name in out.info.keys() & {FINAL, FINAL_STATE}:
                    out.info[name][truncated] = out.observations[truncated]
                out.observations[done] = self._joined(self._restart(done))[done]
        agents, outcomes = out.info[AGENTS], out.outcomes
        agents["reward"] = torch.stack([each.reshape(len(done)) for each in rewards], 1).numpy()
        agents["terminated"], agents["truncated"] = terminated[:, None], truncated[:, None]
        agents["due"] = True
        outcomes["reward"] = outcomes["score"] = agents["reward"].sum(1)
        outcomes["terminated"], outcomes["truncated"] = terminated, truncated
        if STATE in out.info:
            out.info[STATE][...] = out.observations
        if METRICS in out.info:
            self._write_metrics(agents["reward"], out.info[METRICS])
        if AGENT_METRICS in out.info:
            self._write_agents_metrics(out.info[AGENT_METRICS])

    def _restart(self, done: np.ndarray) -> Any:
        if done.all():
            return self.inner.reset()
        for index in np.flatnonzero(done).tolist():
            self.inner.reset_at(index, return_observations=False)
        return self.inner.get_from_scenario(True, False, False, False)[0]

    def _write_metrics(self, rewards: np.ndarray, out: np.ndarray) -> None:
        for column, metric in enumerate(self._metrics):
            if metric.agents:
                out[:, column] = rewards[:, metric.agents].sum(1)
                continue
            given = [np.ravel(info[metric.name]) for info in self._infos if metric.name in info]
            if any(len(each) != len(out) for each in given):
                raise EnvMistake(
                    f"the env's info has several numbers for each env under '{metric.name}'; a "
                    "metric should be one number or a flag"
                )
            out[:, column] = np.mean(given, axis=0, dtype=float) if given else np.nan

    def _write_agents_metrics(self, out: np.ndarray) -> None:
        for (place, info), (column, metric) in itertools.product(
            enumerate(self._infos), enumerate(self._metrics)
        ):
            is_given = metric.name in info and not metric.agents
            out[:, place, column] = np.ravel(info[metric.name]) if is_given else np.nan

    def save(self) -> list[SavedEnvs] | None:
        with contextlib.suppress(Exception):
            if self._saving:
                return [SavedEnvs("state", 0, self.inner.num_envs, self.pickled())]
        return None

    def pickled(self) -> bytes:
        """Through torch, since a plain pickle would part the tensors that share memory."""
        torch.save((self.inner, self._generators), content := io.BytesIO(), _PICKLE)
        return content.getvalue()

    def close(self) -> None:
        """A VMAS env holds nothing until it renders."""
