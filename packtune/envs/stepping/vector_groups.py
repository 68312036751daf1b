"""Plays any number of envs on a vector env that comes only in certain sizes."""

import contextlib
from dataclasses import replace

import gymnasium as gym
import numpy as np

from packtune.envs.building.builder import EnvBuilder
from packtune.envs.spaces.actions import choices_of
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.run_envs import EnvsWanted, StepArrays
from packtune.envs.stepping.vectors import Vector


class VectorGroups:
    """`RunEnvs` for an evaluation or a video, made of vector envs of the size that training uses.

    The envs beyond those that are wanted play along, and what they give is dropped.
    """

    def __init__(self, builder: EnvBuilder, wanted: EnvsWanted) -> None:
        self._count, self._size = wanted.count, builder.env.count
        self._groups: list[Vector] = []
        try:
            for _ in range(0, self._count, self._size):
                self._groups.append(Vector(builder, replace(wanted, count=self._size)))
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
