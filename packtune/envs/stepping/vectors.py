"""Steps an env that is a Gymnasium vector env itself, in any of the three autoreset modes."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate

from packtune.envs.building.constructors import WorkerIndex
from packtune.envs.failures import EnvMistake
from packtune.envs.saving.pickles import pickled, saved_state, with_state
from packtune.envs.spaces.actions import ActionDecoder, choices_of
from packtune.envs.spaces.facts import spaces_of
from packtune.envs.spaces.masks import MASK, mask_reader, write_mask
from packtune.envs.spaces.observations import observation_writer
from packtune.envs.stepping.metrics import METRICS, read_vector_metrics
from packtune.envs.stepping.run_envs import FINAL, EnvsWanted, SavedEnvs, StepArrays
from packtune.envs.wrappers import reward_tap
from packtune.search_spaces.configs import RunEnv
from packtune.store.files.unpickling import unpickled

BuildVector = Callable[[int, int, WorkerIndex], Any]
"""Builds a vector env, given its numbers of envs and of threads."""


def autoreset_mode(envs: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    return AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def one_for_each(values: Any, name: str, count: int) -> np.ndarray:
    """A step's rewards or flags, as a flat array."""
    if np.size(values) != count:
        raise EnvMistake(
            f"step returned {np.size(values)} values as its {name}; it should return one "
            f"for each of its {count} envs"
        )
    return np.ravel(values)


class Vector:
    """The `RunEnvs` of a vector env: newly built, or restored from `saved`.

    One that leaves resets to its caller is reset right after each step, so it `resets_at_once`.
    """

    def __init__(
        self,
        env: RunEnv,
        build: BuildVector,
        wanted: EnvsWanted,
        saved: Sequence[SavedEnvs] | None = None,
    ) -> None:
        self._saving, self._wanted, self._worker = env.facts.saving, wanted, WorkerIndex()
        if saved and saved[0].kind == "pickle":
            self.inner = unpickled(saved[0].content)
        else:
            fresh = build(wanted.count, wanted.threads, self._worker)
            self.inner = with_state(fresh, saved[0].content) if saved else fresh
        self.spaces = space, actions = spaces_of(self.inner)
        self._write = observation_writer(space)
        self._shape = (wanted.count, *space.shape) if isinstance(space, gym.spaces.Box) else None
        self._actions = ActionDecoder(actions)
        self._mode, self._tap = autoreset_mode(self.inner), reward_tap(self.inner)
        self._metrics = env.metrics if METRICS in wanted.info else ()
        self._mask = mask_reader(self.inner, env.facts.mask_source)

    def reset(self, seed: int | None, out: StepArrays) -> None:
        observations, info = self.inner.reset(seed=seed)
        try:
            self._write_results(observations, info, out)
        except EnvMistake as mistake:
            raise mistake.by(self.inner, "reset") from None

    def step(self, actions: np.ndarray, out: StepArrays) -> None:
        try:
            self._step(actions, out)
        except EnvMistake as mistake:
            raise mistake.by(self.inner, "step") from None

    def _step(self, actions: np.ndarray, out: StepArrays) -> None:
        if self._tap:
            self._tap.total = 0.0
        observations, *results, info = self.inner.step(self._actions.batch(actions))
        outcomes = out.outcomes
        for name, values in zip(("reward", "terminated", "truncated"), results, strict=True):
            outcomes[name] = one_for_each(values, name, len(outcomes))
        outcomes["score"] = self._tap.total if self._tap else outcomes["reward"]
        self._write_results(observations, info, out)
        if self._metrics:
            read_vector_metrics(self._metrics, info, out.info[METRICS])
        if self._mode != AutoresetMode.NEXT_STEP:
            self._after_episodes(outcomes["terminated"] | outcomes["truncated"], info, out)

    def _after_episodes(self, done: np.ndarray, info: dict[str, Any], out: StepArrays) -> None:
        """Keep the last observations of the episodes that were cut short, and reset if need be."""
        finals = out.info.get(FINAL)
        if self._mode == AutoresetMode.DISABLED and done.any():
            if finals is not None:
                finals[done] = out.observations[done]
            observations, info = self.inner.reset(options={"reset_mask": done})
            self._write_results(observations, info, out, done)
        elif finals is not None:
            for index in np.flatnonzero(done & ~out.outcomes["terminated"]):
                if FINAL not in info:
                    raise EnvMistake(
                        f"step truncated an episode, and its info has no '{FINAL}'; a vector env "
                        "that resets in the same step should give the last observations there"
                    )
                self._write(info[FINAL][index], finals[index])

    def _write_results(
        self, observations: Any, info: Any, out: StepArrays, envs: Any = slice(None)
    ) -> None:
        """Copy observations and `info` into `out`, for all envs or those that `envs` marks."""
        if type(observations) is np.ndarray and observations.shape == self._shape:
            out.observations[envs] = observations.reshape(len(observations), -1)[envs]
        else:
            each = list(iterate(self.inner.observation_space, observations))
            if len(each) != self._wanted.count:
                raise EnvMistake(
                    f"the env gave {len(each)} observations; it should give one for each of its "
                    f"{self._wanted.count} envs"
                )
            for index in np.arange(len(each))[envs]:
                self._write(each[index], out.observations[index])
        for name, values in out.info.items():
            if name == MASK:
                write_mask(self._mask(observations, info), latest := np.empty_like(values))
                values[envs] = latest[envs]
            elif name not in (FINAL, METRICS):
                given = np.asarray(info[name])[envs] if name in info else self._wanted.info[name]
                values[envs] = given

    def save(self) -> list[SavedEnvs] | None:
        with contextlib.suppress(Exception):
            if self._saving == "state":
                return [SavedEnvs("state", 0, self._wanted.count, saved_state(self.inner))]
            if self._saving == "pickle" and not self._worker.is_taken:
                return [SavedEnvs("pickle", 0, self._wanted.count, pickled(self.inner))]
        return None

    def close(self) -> None:
        try:
            self.inner.close()
        finally:
            self._worker.close()


class VectorGroups:
    """`RunEnvs` for an evaluation or a video, made of vector envs of the size that training uses.

    The envs beyond those that are wanted play along, and what they give is dropped.
    """

    def __init__(self, env: RunEnv, build: BuildVector, wanted: EnvsWanted) -> None:
        self._count, self._size = wanted.count, env.count
        self._groups: list[Vector] = []
        try:
            for _ in range(0, self._count, self._size):
                self._groups.append(Vector(env, build, replace(wanted, count=self._size)))
        except BaseException:
            self.close()
            raise
        self.spaces = observations, actions = self._groups[0].spaces
        self._choices, features = choices_of(actions), gym.spaces.flatdim(observations)
        self._all = replace(wanted, count=len(self._groups) * self._size, features=features).blank()

    def _rows(self, group: int) -> slice:
        return slice(group * self._size, (group + 1) * self._size)

    def reset(self, seed: int | None, out: StepArrays) -> None:
        for index, group in enumerate(self._groups):
            rows = self._rows(index)
            group.reset(None if seed is None else seed + rows.start, self._all.at(rows))
        self._hand_over(out)

    def step(self, actions: np.ndarray, out: StepArrays) -> None:
        padded = np.resize(actions, (len(self._all.outcomes), *actions.shape[1:]))
        if MASK in self._all.info:
            spare = self._all.info[MASK][self._count :]
            for choice, legal in enumerate(np.split(spare, np.cumsum(self._choices), 1)[:-1]):
                padded.reshape(len(padded), -1)[self._count :, choice] = legal.argmax(1)
        for index, group in enumerate(self._groups):
            group.step(padded[self._rows(index)], self._all.at(self._rows(index)))
        self._hand_over(out)

    def _hand_over(self, out: StepArrays) -> None:
        for target, source in zip(out.arrays, self._all.arrays, strict=True):
            target[...] = source[: self._count]

    def save(self) -> None:
        """Only the envs of training are ever saved."""

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            while self._groups:
                closing.callback(self._groups.pop().close)
