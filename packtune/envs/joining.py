"""Steps the vector envs of several runs in one call, where the env's code allows it."""

import copy
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv


class JoinedCartPoles:
    """Steps several of Gymnasium's vector CartPoles as one, with the same results as apart.

    It runs Gymnasium's own `step` on the concatenated arrays of all `parts`. That env draws random
    numbers only to reset. This object stands in for its generator, and hands each draw to the
    generator of the part that resets.
    """

    def __init__(self, parts: Sequence[CartPoleVectorEnv]) -> None:
        whole: Any = copy.copy(parts[0])
        self._parts, self._whole, whole.np_random = parts, whole, self
        whole.num_envs *= len(parts)
        # Its `step` checks the actions, at a fifth of its cost. A sampled action is always valid.
        whole.action_space = SimpleNamespace(contains=lambda actions: True)
        for name in _COLUMNS:
            setattr(whole, name, np.concatenate([getattr(part, name) for part in parts], axis=-1))

    def uniform(self, low: float, high: float, size: tuple[int, int]) -> np.ndarray:
        """Draw the start states of the envs that reset. The joined env's `step` calls this."""
        if not size[1]:
            return np.empty(size)
        resets = self._whole.prev_done.reshape(len(self._parts), -1).sum(axis=1).tolist()
        drawing = [(part, count) for part, count in zip(self._parts, resets, strict=True) if count]
        drawn = [part.np_random.random((size[0], count)) for part, count in drawing]
        return low + (high - low) * np.concatenate(drawn, axis=1)

    def step(self, actions: np.ndarray) -> list[np.ndarray]:
        """Step all envs with actions [parts, envs].

        Returns observations, rewards, terminated and truncated, each with the same first two axes.
        """
        results = self._whole.step(actions.ravel())[:4]
        return [result.reshape(actions.shape + result.shape[1:]) for result in results]

    def part(self) -> None:
        """Undo the joining: copy each part's state back into it."""
        for name in _COLUMNS:
            pieces = np.split(getattr(self._whole, name), len(self._parts), axis=-1)
            for part, piece in zip(self._parts, pieces, strict=True):
                setattr(part, name, piece.copy())
        self._whole = None


_COLUMNS = ("state", "steps", "prev_done")


def joined(envs: Sequence[Any]) -> JoinedCartPoles | None:
    """Join these vector envs, or return None if they are not of a kind that can be joined.

    They must have been built from the same settings.
    """
    fits = envs and all(type(each) is CartPoleVectorEnv for each in envs)
    return JoinedCartPoles(envs) if fits else None
