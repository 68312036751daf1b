"""Steps and resets a batch of JAX envs, each of which is a row in a few arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from packtune.envs.failures import EnvMistake
from packtune.envs.jax_envs.base import JaxEnv
from packtune.envs.jax_envs.flat import StateWords, action_of, flat_observation, require_plain
from packtune.envs.spaces.facts import facts_of

REWARD, TERMINATED, TRUNCATED, INFO = range(4)
"""The columns of `Rows.outcomes`. From `INFO` on there is one for each of `info_keys`."""
KEY_WORDS = 2
# Added to an env's key for its next step and for a reset. Threefry's streams are independent for
# any two keys, so counting does what splitting would, at no cost.
_NEXT_STEP, _FOR_RESET = np.array([0, 1], np.uint32), np.array([1, 0], np.uint32)


class Rows(NamedTuple):
    """The envs after their latest step. An env that has ended is already in its next episode."""

    words: Any  # [envs, words] of int32: the env's own key, and then its state
    observations: Any  # [envs, features]
    finals: Any  # [envs, features]: the observation before any reset
    outcomes: Any  # [envs, columns]


def _when(flag: Any, change: Callable[[Rows], Rows], rows: Rows) -> Rows:
    if isinstance(flag, bool):
        return change(rows) if flag else rows
    return jax.lax.cond(flag, change, lambda same: same, rows)


def _is_number(value: Any) -> bool:
    if not isinstance(value, Array | np.generic | float | int) or jnp.size(value) != 1:
        return False
    return not jax.dtypes.issubdtype(jnp.asarray(value).dtype, jax.dtypes.extended)


class RowEnv:
    """An env as functions of `Rows`. Building it traces the env, which raises for most mistakes.

    Every number in `info` is worked out, whichever a sweep's metrics ask for. The compiled code
    is then the same for all sweeps, and so are its bits.
    """

    def __init__(self, env: JaxEnv) -> None:
        require_plain(env.observation_space, "observation_space")
        require_plain(env.action_space, "action_space")
        self.env, self.facts = env, facts_of(env.observation_space, env.action_space)
        self.entries = len(self.facts.choices) + self.facts.axes
        self._dtype = np.dtype(np.uint8 if self.facts.uint8 else np.float32)
        key = jax.ShapeDtypeStruct((KEY_WORDS,), np.uint32)
        self.state = StateWords(jax.eval_shape(env.reset, key)[0])
        self.info_keys: tuple[str, ...] = ()
        # Under `jit`, the env is traced once for all that follows.
        self._step_one, self._reset_one = jax.jit(self._step), jax.jit(self._reset)
        words = jax.ShapeDtypeStruct((KEY_WORDS + self.state.size,), np.int32)
        self._reset_one.eval_shape(words)
        self.like = self._step_one.eval_shape(words, jax.ShapeDtypeStruct((self.entries,), "f"))
        """The shapes and dtypes of one env's `Rows`."""

    @property
    def spaces(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        return self.env.observation_space, self.env.action_space

    @property
    def row_bytes(self) -> int:
        return sum(each.size * each.dtype.itemsize for each in self.like)

    def require_like_finals(self) -> None:
        """Raises EnvMistake if a wrapper has changed only one of a step's two observations.

        This compiles one env's step.
        """
        words, _ = self._reset_one(np.zeros(self.like.words.shape, np.int32))
        rows = self._step_one(words, np.zeros(self.entries, np.float32))
        are_alike = np.allclose(rows.observations, rows.finals, atol=1e-5, equal_nan=True)
        if not (are_alike or rows.outcomes[TERMINATED:INFO].any()):
            raise EnvMistake(
                "step gave an info['final_observation'] that is not its observation, though the "
                "episode went on; a wrapper must change both alike, since a time limit "
                "bootstraps from the former"
            )

    def advanced(self, rows: Rows, actions: Array, is_first: Any, may_branch: bool) -> Rows:
        """Step all envs; or with `is_first`, reset them, for which `rows` need hold only keys.

        With `may_branch`, resets are worked out only if an env needs one.
        """

        def stepped(rows: Rows) -> Rows:
            return jax.vmap(self._step_one)(rows.words, actions)

        def with_resets(rows: Rows) -> Rows:
            words, seen = jax.vmap(self._reset_one)(rows.words)
            return rows._replace(
                words=jnp.where(is_due[:, None], words, rows.words),
                observations=jnp.where(is_due[:, None], seen, rows.observations),
            )

        rows = _when(not is_first if isinstance(is_first, bool) else ~is_first, stepped, rows)
        is_due = jnp.broadcast_to(is_first, len(actions))
        if self.env.resets_itself:
            return _when(is_first, with_resets, rows)
        is_due |= (rows.outcomes[:, TERMINATED] + rows.outcomes[:, TRUNCATED]) > 0
        return _when(is_due.any() if may_branch else True, with_resets, rows)

    # On a card, XLA would multiply float32 matrices in TF32, which upsets physics.
    @jax.default_matmul_precision("highest")
    def _reset(self, words: Array) -> tuple[Array, Array]:
        key = words[:KEY_WORDS].view(np.uint32)
        state, observation = self.env.reset(key + _FOR_RESET)
        return self._words(key, state), self._flat(observation)

    @jax.default_matmul_precision("highest")
    def _step(self, words: Array, action: Array) -> Rows:
        key, state = words[:KEY_WORDS].view(np.uint32), self.state.unpacked(words[KEY_WORDS:])
        step = self.env.step(key, state, action_of(self.env.action_space, action))
        for name in ("reward", "terminated", "truncated"):
            if not _is_number(value := getattr(step, name)):
                raise EnvMistake(
                    f"step gave a {name} of the shape {jnp.shape(value)}, not a number"
                )
        numbers = {str(name): each for name, each in step.info.items() if _is_number(each)}
        self.info_keys = tuple(numbers)
        flags = (jnp.asarray(each, bool) for each in (step.terminated, step.truncated))
        outcomes = [
            jnp.asarray(x, np.float32).ravel() for x in (step.reward, *flags, *numbers.values())
        ]
        seen, final = self._flat(step.observation), self._flat(step.final)
        return Rows(self._words(key, step.state), seen, final, jnp.concatenate(outcomes))

    def _words(self, key: Array, state: Any) -> Array:
        return jnp.concatenate([(key + _NEXT_STEP).view(np.int32), *self.state.packed(state)])

    def _flat(self, observation: Any) -> Array:
        return flat_observation(self.env.observation_space, observation, self._dtype)
