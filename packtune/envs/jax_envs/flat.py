"""Turns one env's state, observation and action into flat rows and back, inside JAX."""

from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from jax import Array, lax

from packtune.envs.failures import EnvMistake
from packtune.envs.spaces.actions import as_keys, by_parts, holds_whole_numbers, leaves, part_at
from packtune.errors import BadInput

_WORD = np.dtype(np.int32)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_words(leaf: Array) -> Array:
    leaf = jax.random.key_data(leaf) if _is_key(leaf) else leaf
    if leaf.dtype.itemsize < _WORD.itemsize:
        leaf = leaf.astype(np.float32 if jnp.issubdtype(leaf.dtype, np.floating) else _WORD)
    return lax.bitcast_convert_type(leaf, _WORD).ravel()


def _from_words(words: Array, like: Any) -> Array:
    if _is_key(like):
        data = _from_words(words, jax.eval_shape(jax.random.key_data, like))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(jnp.zeros((), like.dtype)))
    if like.dtype.itemsize < _WORD.itemsize:
        wide = np.float32 if jnp.issubdtype(like.dtype, np.floating) else _WORD
        return lax.bitcast_convert_type(words, wide).astype(like.dtype).reshape(like.shape)
    pairs = (2,) if like.dtype.itemsize > _WORD.itemsize else ()
    return lax.bitcast_convert_type(words.reshape(like.shape + pairs), like.dtype)


class StateWords:
    """Lays a state out as one row of 32-bit words, which torch can hold and a checkpoint can save.

    `like` has the shapes and dtypes of a state from `reset`.
    """

    def __init__(self, like: Any) -> None:
        self._tree: Any
        named, self._tree = jax.tree.flatten_with_path(like)
        self._names = [jax.tree_util.keystr(path) for path, _ in named]
        self._leaves = [leaf for _, leaf in named]
        sizes = [each.size for each in jax.eval_shape(lambda x: [*map(_as_words, x)], self._leaves)]
        self._ends, self.size = np.cumsum(sizes).tolist(), sum(sizes)

    def __str__(self) -> str:
        parts = zip(self._names, self._leaves, strict=True)
        return ", ".join(f"{name} {leaf.dtype}{list(leaf.shape)}" for name, leaf in parts)

    def packed(self, state: Any) -> list[Array]:
        """The pieces of a state's row. Raises EnvMistake unless it has the form of the first."""
        given, tree = jax.tree.flatten(state)
        if tree != self._tree:
            names = {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)}
            differing = ", ".join(sorted(names ^ set(self._names))[:5]) or "their types"
            raise EnvMistake(f"the states that step and reset give differ in {differing}")
        pieces = []
        for name, leaf, like in zip(self._names, given, self._leaves, strict=True):
            leaf = jnp.asarray(leaf)
            loses_fraction = leaf.dtype != like.dtype and not jnp.issubdtype(like.dtype, np.inexact)
            if leaf.shape != like.shape or (loses_fraction and leaf.dtype.kind == "f"):
                raise EnvMistake(
                    f"step gave a state whose {name} is {leaf.dtype}{list(leaf.shape)}; it should "
                    f"be {like.dtype}{list(like.shape)}, as after reset"
                )
            pieces.append(_as_words(leaf if leaf.dtype == like.dtype else leaf.astype(like.dtype)))
        return pieces

    def unpacked(self, row: Array) -> Any:
        parts = zip([0, *self._ends], self._ends, self._leaves, strict=False)
        return self._tree.unflatten([_from_words(row[a:b], like) for a, b, like in parts])


def require_plain(space: gym.Space[Any], name: str) -> None:
    for path, leaf in leaves(space):
        if not isinstance(leaf, Box | Discrete):
            raise BadInput(f"its {name}{as_keys(path)} is {leaf}; it should be a Box or a Discrete")


def flat_observation(space: gym.Space[Any], observation: Any, dtype: np.dtype[Any]) -> Array:
    """As Gymnasium's `flatten`. Raises EnvMistake where the observation does not fit the space."""
    parts = []
    for path, leaf in leaves(space):
        try:
            part = jnp.asarray(part_at(observation, path))
        except (LookupError, TypeError):
            raise EnvMistake(
                f"the env gave an observation that has no array at {as_keys(path) or 'its top'}, "
                "as its observation_space declares"
            ) from None
        if part.squeeze().shape != tuple(size for size in leaf.shape if size != 1):
            raise EnvMistake(
                f"the env gave an observation{as_keys(path)} of the shape {part.shape}; it should "
                f"have the shape {leaf.shape}, as its observation_space declares"
            )
        if isinstance(leaf, Discrete):
            part = jax.nn.one_hot(part - int(leaf.start), int(leaf.n))
        parts.append(part.astype(dtype).ravel())
    return jnp.concatenate(parts)


def action_of(space: gym.Space[Any], flat: Array) -> Any:
    """The action that a flat one stands for; envs/spaces/actions.py has the layout."""

    def of_leaf(part: Any, entries: slice) -> Array:
        values = flat[entries].reshape(part.shape)
        if not isinstance(part, Box):
            return values.astype(np.int32) + int(part.start)
        if holds_whole_numbers(part):
            values = jnp.round(values).clip(part.low, part.high)
        return values.astype(jax.dtypes.canonicalize_dtype(part.dtype))

    return by_parts(space, of_leaf)
