"""Env hosts, which open and step the envs of a trial's runs, and the in-process host."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from packtune.envs.building.builder import load_code, mask_of
from packtune.envs.failures import EnvFailure, call_env
from packtune.envs.kinds.registry import kind_of
from packtune.envs.stepping.run_envs import EnvsWanted, OpenEnvs, RunEnvs, SavedEnvs, StepArrays
from packtune.envs.stepping.stalls import StallWatch
from packtune.search_spaces.configs import RunEnv
from packtune.secret_values import Mask


class Playing(NamedTuple):
    """One run in a step of its stack: its row of the actions, its envs, and where they write."""

    row: int
    envs: Any
    out: StepArrays


class EnvHost(Protocol):
    """Opens and steps a trial's envs, here or in env processes. Their errors are `EnvFailure`s."""

    def open(
        self, owner: str, wanted: EnvsWanted, saved: Sequence[SavedEnvs] | None = None
    ) -> RunEnvs:
        """Build or restore the envs of the run with the key `owner`."""

    def step(self, playing: Sequence[Playing], actions: np.ndarray) -> dict[int, EnvFailure]:
        """Step several runs' envs, each with its row of `actions`. Returns failures by row."""

    def close(self) -> None: ...


class WatchedEnvs:
    """`RunEnvs` whose errors and hangs come out as an `EnvFailure`."""

    def __init__(self, envs: OpenEnvs, watch: StallWatch, owner: str, mask: Mask) -> None:
        self.envs, self._watch, self.owner, self._mask = envs, watch, owner, mask

    def reset(self, seed: int | None, out: StepArrays) -> None:
        call_env(self._watch, self.owner, self.envs.reset, seed, out, mask=self._mask)

    def step(self, actions: np.ndarray, out: StepArrays) -> None:
        call_env(self._watch, self.owner, self.envs.step, actions, out, mask=self._mask)

    def save(self) -> Sequence[SavedEnvs] | None:
        return self.envs.save()

    def close(self) -> None:
        call_env(self._watch, self.owner, self.envs.close, mask=self._mask)


class InProcess:
    """The `EnvHost` that steps one run's envs after another's, in the calling process."""

    def __init__(self, env: RunEnv, watch: StallWatch) -> None:
        self._kind, self._watch, self._mask = kind_of(env), watch, mask_of(env)

    def open(
        self,
        owner: str,
        wanted: EnvsWanted,
        saved: Sequence[SavedEnvs] | None = None,
        positions: range | None = None,
    ) -> WatchedEnvs:
        if saved:
            call_env(self._watch, owner, self._load_code, mask=self._mask)
        arguments = wanted, saved, positions or range(wanted.count)
        envs = call_env(self._watch, owner, self._kind.open, *arguments, mask=self._mask)
        return WatchedEnvs(envs, self._watch, owner, self._mask)

    def _load_code(self) -> None:
        """Saved envs name their classes by modules that only loading the user's files makes."""
        self._kind.maker()
        for wrapper in self._kind.env.wrappers:
            load_code(self._kind.env, wrapper.use)

    def step(self, playing: Sequence[Playing], actions: np.ndarray) -> dict[int, EnvFailure]:
        if not playing:
            return {}
        failures, step = {}, self._kind.stepper(playing[0].envs.envs, actions)
        for row, envs, out in playing:
            try:
                call_env(self._watch, envs.owner, step, envs.envs, row, out, mask=self._mask)
            except EnvFailure as failure:
                failures[row] = failure
        return failures

    def close(self) -> None:
        """The envs are closed by whoever opened them."""
