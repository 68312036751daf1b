"""Steps the vector CartPoles of all runs of a stack in one call, to save numpy's overhead."""

import copy
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

from packtune.envs.stepping.hosts import WatchedEnvs
from packtune.envs.stepping.run_envs import RunEnvs, StepArrays
from packtune.envs.stepping.vectors import Vector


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

    def step(self, actions: np.ndarray, out: StepArrays, rows: slice | list[int]) -> None:
        """Step all envs. The parts are these `rows` of the arrays, which are [runs, envs, ...]."""
        *results, _ = self._whole.step(actions[rows].ravel().astype(np.int64))
        seen, rewards, terminated, truncated = (
            each.reshape(len(self._parts), -1, *each.shape[1:]) for each in results
        )
        out.observations[rows], outcomes = seen, out.outcomes
        outcomes["reward"][rows] = outcomes["score"][rows] = rewards
        outcomes["terminated"][rows], outcomes["truncated"][rows] = terminated, truncated

    def part(self) -> None:
        """Undo the joining: copy each part's state back into it."""
        for name in _COLUMNS:
            pieces = np.split(getattr(self._whole, name), len(self._parts), axis=-1)
            for part, piece in zip(self._parts, pieces, strict=True):
                setattr(part, name, piece.copy())
        self._whole = None


_COLUMNS = ("state", "steps", "prev_done")


def joined(runs: Sequence[RunEnvs]) -> JoinedCartPoles | None:
    """Join the envs of these runs, or return None unless they are Gymnasium's vector CartPoles.

    They must have been built from the same settings.
    """
    local = (each.envs for each in runs if isinstance(each, WatchedEnvs))
    vectors = [each.inner for each in local if isinstance(each, Vector)]
    fits = vectors and all(type(each) is CartPoleVectorEnv for each in vectors)
    return JoinedCartPoles(vectors) if fits else None
