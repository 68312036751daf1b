"""Gathers each agent's own steps, so that its policy learns as if it were alone in an env.

An agent's step runs from one of its actions to its next turn, or to the end of its life. Its reward
is all that the agent earned in between.
"""

import numpy as np
import torch

from packtune.engines.fused.agents.playing import Acted
from packtune.engines.fused.algorithms.base import Rollout
from packtune.engines.fused.device.transfers import to_device
from packtune.engines.fused.state import Arrays
from packtune.envs.stepping.run_envs import FINAL


def nothing_open(like: Acted) -> Arrays:
    """The `carried` entries of one run whose agents have not acted. `like` gives the shapes."""
    columns = like.actions.shape[1]
    return {name: np.zeros_like(each[0]) for name, each in like._asdict().items()} | {
        "rewards": np.zeros(columns),
        "is_open": np.zeros(columns, bool),
        "is_own": np.zeros(columns, bool),
    }


class Trajectories:
    """The rows of one group's rollout, as [runs, rows, columns, ...].

    Each column fills its own rows from the first. `closed` counts those that are complete. The next
    is *open* from an action until the agent's next turn. A row that is open at the rollout's end is
    `carried` to the next rollout, so that no action and no reward is lost.
    """

    def __init__(self, rows: int, carried: Arrays) -> None:
        self._rows, self._carried, self._is_open = rows, carried, carried["is_open"]
        runs, columns = self._is_open.shape
        self.closed = np.zeros((runs, columns), np.int64)
        self._table: Arrays = {}
        for name in (*Acted._fields, "rewards", "is_own"):
            self._table[name] = np.zeros_like(
                carried[name], shape=(runs, rows + 1, *carried[name].shape[1:])
            )
            self._table[name][:, 0] = carried[name]
        self._finals = np.zeros_like(self._table["observations"])
        self._terminated, self._done, self._real = np.zeros((3, runs, rows, columns), bool)

    def _at(self, which: np.ndarray, offset: int = 0) -> tuple[np.ndarray, ...]:
        """The index of the next row of the columns `which`."""
        runs, columns = which.nonzero()
        return runs, self.closed[runs, columns] + offset, columns

    def _write(self, which: np.ndarray, acted: Acted) -> None:
        at = self._at(which)
        for name, values in acted._asdict().items():
            self._table[name][at] = values[which]

    def open(self, which: np.ndarray, acted: Acted, is_own: bool) -> None:
        """These columns have acted. Only rows that the learning policy chose `is_own` are real."""
        self._write(which, acted)
        self._table["is_own"][self._at(which)] = is_own
        self._is_open |= which

    def add(self, steps: np.ndarray, finals: np.ndarray | None) -> None:
        """Take in each column's `AGENT_STEP`, and the last observations of any truncated ones."""
        is_open = self._is_open
        self._table["rewards"][self._at(is_open)] += steps["reward"][is_open]
        if finals is not None:
            cut = is_open & steps["truncated"]
            self._finals[self._at(cut, 1)] = finals[cut]
        ends = steps["terminated"] | steps["truncated"]
        closes = is_open & (ends | steps["due"])
        at = self._at(closes)
        self._terminated[at], self._done[at] = steps["terminated"][closes], ends[closes]
        self._real[at] = self._table["is_own"][at]
        self.closed += closes
        is_open &= ~closes

    def rollout(self, waiting: Acted, device: torch.device) -> Rollout:
        """End the rollout. `waiting` is what the columns with no open row would act on now."""
        self._write(~self._is_open, waiting)
        for name, values in self._table.items():
            self._carried[name][...] = 0
            self._carried[name][self._is_open] = values[self._at(self._is_open)]

        def moved(array: np.ndarray) -> torch.Tensor:
            return to_device(np.ascontiguousarray(array), device)

        table, rows = self._table, self._rows
        outputs, actions = (moved(np.moveaxis(table[n][:, :rows], 3, 1)) for n in Acted._fields[1:])
        rewards = moved(np.where(self._real, table["rewards"][:, :rows], 0.0))
        ends = moved(self._terminated), moved(self._done), moved(self._real)
        observations, info = moved(table["observations"]), {FINAL: moved(self._finals)}
        return Rollout(observations, outputs, actions, rewards, *ends, info, rewards)
