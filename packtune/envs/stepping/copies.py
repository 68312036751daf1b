"""Steps copies of a plain Gymnasium env in turn, with no vector env in between."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv

from packtune.envs.building.constructors import WorkerIndex
from packtune.envs.failures import EnvMistake
from packtune.envs.saving.pickles import pickled, saved_state, with_state
from packtune.envs.spaces.actions import ActionDecoder
from packtune.envs.spaces.facts import spaces_of
from packtune.envs.spaces.masks import MASK, mask_reader, write_mask
from packtune.envs.spaces.observations import observation_writer
from packtune.envs.stepping.metrics import METRICS, read_metrics
from packtune.envs.stepping.run_envs import INFO_PREFIX, EnvsWanted, SavedEnvs, StepArrays
from packtune.envs.wrappers import reward_tap
from packtune.errors import short_repr
from packtune.search_spaces.configs import RunEnv
from packtune.store.files.unpickling import unpickled

_NOTHING = 0.0, 0.0, False, False
_PLAIN_NUMBERS, _PLAIN_FLAGS = (float, int, np.generic), (bool, np.bool_)


def single_number(value: Any, name: str) -> Any:
    """A step's reward or flag as a plain number. It may come alone in an array or a list."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if (array := np.asarray(value)).size == 1 and array.dtype.kind in "biuf":
            return array.item()
    wanted = "one number" if name == "reward" else "True or False"
    raise EnvMistake(f"step returned {short_repr(value)} as its {name}; it should be {wanted}")


class Copies:
    """The `RunEnvs` that are copies of a plain env: all of a run's, or those at `positions`.

    They are restored from `saved`, or else made by `build(worker, position)`.
    """

    def __init__(
        self,
        env: RunEnv,
        build: Callable[[WorkerIndex, int], Any],
        wanted: EnvsWanted,
        positions: range,
        saved: Sequence[SavedEnvs] | None = None,
    ) -> None:
        self._build, self._positions, self._worker = build, positions, WorkerIndex()
        self._saving = env.facts.saving
        self._defaults = {
            name: each for name, each in wanted.info.items() if name not in (MASK, METRICS)
        }
        self._metrics = env.metrics if METRICS in wanted.info else ()
        self.envs: list[Any] = []
        self._done: list[bool] = []
        try:
            new = ((build(self._worker, position), False) for position in positions)
            for built, done in new if saved is None else self._restored(saved):
                self.envs.append(built)
                self._done.append(done)
        except BaseException:
            self.close()
            raise
        self.spaces = observations, actions = spaces_of(self.envs[0])
        self._write, self.decoder = observation_writer(observations), ActionDecoder(actions)
        self._taps = [reward_tap(each) for each in self.envs]
        source = env.facts.mask_source
        self._masks = [mask_reader(each, source) for each in self.envs if MASK in wanted.info]

    def _restored(self, saved: Sequence[SavedEnvs]) -> Iterator[tuple[Any, bool]]:
        for kind, first, last, content in saved:
            own = [at - first for at in range(first, last) if at in self._positions]
            if not own:
                continue
            envs, done = _as_lists(unpickled(content))
            for index in own:
                env = envs[index] if kind == "pickle" else self._from_state(first, envs[0])
                yield env, done[index]

    def _from_state(self, position: int, state: bytes) -> Any:
        fresh = self._build(self._worker, position)
        try:
            return with_state(fresh, state)
        except BaseException:
            fresh.close()
            raise

    def reset(self, seed: int | None, out: StepArrays) -> None:
        try:
            for index, (position, env) in enumerate(zip(self._positions, self.envs, strict=True)):
                observation, info = env.reset(seed=None if seed is None else seed + position)
                self._done[index] = False
                self._write(observation, out.observations[index])
                self._write_info(index, observation, info, out)
        except EnvMistake as mistake:
            raise mistake.by(self.envs[0], "reset") from None

    def step(self, actions: np.ndarray, out: StepArrays) -> None:
        self.play(self.decoder.each(actions), 0, out)

    def play(self, chosen: Sequence[Any], first: int, out: StepArrays) -> None:
        """Step with decoded actions. `chosen` is a whole stack's; ours begin at `first`."""
        observations, outcomes, wants_info = out
        done, write, taps = self._done, self._write, self._taps
        try:
            for index, env in enumerate(self.envs):
                if done[index]:
                    observation, info = env.reset()
                    outcomes[index], done[index] = _NOTHING, False
                else:
                    if (tap := taps[index]) is not None:
                        tap.total = 0.0
                    observation, reward, terminated, truncated, info = env.step(
                        chosen[first + index]
                    )
                    if not isinstance(reward, _PLAIN_NUMBERS):
                        reward = single_number(reward, "reward")
                    if not (
                        isinstance(terminated, _PLAIN_FLAGS) and isinstance(truncated, _PLAIN_FLAGS)
                    ):
                        terminated = bool(single_number(terminated, "terminated"))
                        truncated = bool(single_number(truncated, "truncated"))
                    score = reward if tap is None else tap.total
                    outcomes[index] = reward, score, terminated, truncated
                    done[index] = terminated or truncated
                write(observation, observations[index])
                if wants_info:
                    self._write_info(index, observation, info, out)
        except EnvMistake as mistake:
            raise mistake.by(self.envs[0], "step") from None

    def _write_info(self, index: int, observation: Any, info: Any, out: StepArrays) -> None:
        for name, default in self._defaults.items():
            out.info[name][index] = info.get(name.removeprefix(INFO_PREFIX), default)
        if self._metrics:
            out.info[METRICS][index] = read_metrics(self._metrics, info)
        if self._masks:
            write_mask(self._masks[index](observation, info), out.info[MASK][index])

    def save(self) -> list[SavedEnvs] | None:
        kind, positions = self._saving, self._positions
        with contextlib.suppress(Exception):
            if kind == "state":
                return [
                    SavedEnvs(kind, at, at + 1, pickled(([saved_state(env)], [done])))
                    for at, env, done in zip(positions, self.envs, self._done, strict=True)
                ]
            if kind == "pickle" and not self._worker.is_taken:
                content = pickled((self.envs, self._done))
                return [SavedEnvs(kind, positions.start, positions.stop, content)]
        return None

    def close(self) -> None:
        """Closes every env, also if one raises."""
        with contextlib.ExitStack() as closing:
            closing.callback(self._worker.close)
            while self.envs:
                closing.callback(self.envs.pop().close)


def _as_lists(loaded: Any) -> tuple[list[Any], list[bool]]:
    """The saved envs, and which have just ended an episode. Older checkpoints hold a vector env."""
    if not isinstance(loaded, SyncVectorEnv):
        return loaded
    loaded.closed = True
    return loaded.envs, loaded._autoreset_envs.tolist()
