"""Steps an env that is a Gymnasium vector env itself, in any of the three autoreset modes."""

import contextlib
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from packtune.envs.building.builder import EnvBuilder, autoreset_mode
from packtune.envs.building.constructors import WorkerIndex
from packtune.envs.failures import EnvMistake
from packtune.envs.saving.pickles import pickled, saved_state, with_state
from packtune.envs.spaces.actions import ActionDecoder
from packtune.envs.spaces.facts import spaces_of
from packtune.envs.spaces.masks import MASK, mask_reader, write_mask
from packtune.envs.spaces.observations import observation_writer
from packtune.envs.stepping.metrics import METRICS, read_vector_metrics
from packtune.envs.stepping.raw_rewards import reward_tap
from packtune.envs.stepping.run_envs import FINAL, EnvsWanted, SavedEnvs, StepArrays
from packtune.store.files.unpickling import unpickled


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
        self, builder: EnvBuilder, wanted: EnvsWanted, saved: Sequence[SavedEnvs] | None = None
    ) -> None:
        self._kind, self._wanted, self._worker = builder.facts.saving, wanted, WorkerIndex()
        if saved and saved[0].kind == "pickle":
            self.inner = unpickled(saved[0].content)
        else:
            fresh = builder.vector(wanted.count, wanted.threads, self._worker)
            self.inner = with_state(fresh, saved[0].content) if saved else fresh
        self.spaces = space, actions = spaces_of(self.inner)
        self._write = observation_writer(space)
        self._shape = (wanted.count, *space.shape) if isinstance(space, gym.spaces.Box) else None
        self._actions = ActionDecoder(actions)
        self._mode, self._tap = autoreset_mode(self.inner), reward_tap(self.inner)
        self._metrics = builder.env.metrics if METRICS in wanted.info else ()
        self._mask = mask_reader(self.inner, builder.facts.mask_source)

    def reset(self, seed: int | None, out: StepArrays) -> None:
        observations, info = self.inner.reset(seed=seed)
        try:
            self._note(observations, info, out)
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
        self._note(observations, info, out)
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
            self._note(observations, info, out, done)
        elif finals is not None:
            for index in np.flatnonzero(done & ~out.outcomes["terminated"]):
                if FINAL not in info:
                    raise EnvMistake(
                        f"step truncated an episode, and its info has no '{FINAL}'; a vector env "
                        "that resets in the same step should give the last observations there"
                    )
                self._write(info[FINAL][index], finals[index])

    def _note(self, observations: Any, info: Any, out: StepArrays, envs: Any = slice(None)) -> None:
        """Write observations and `info`, of all envs or of those that `envs` marks."""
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
            if self._kind == "state":
                return [SavedEnvs("state", 0, self._wanted.count, saved_state(self.inner))]
            if self._kind == "pickle" and not self._worker.is_taken:
                return [SavedEnvs("pickle", 0, self._wanted.count, pickled(self.inner))]
        return None

    def close(self) -> None:
        try:
            self.inner.close()
        finally:
            self._worker.release()
