"""Hindsight experience replay (Andrychowicz et al. 2017).

A step is stored as in any buffer. Once its episode has ended it gets `n_sampled_goal` goals that
the episode achieved, each with its reward and discount. A sample takes one of those or the real
one, with equal chances. So the env is asked once for each goal, and never during an update.
"""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from packtune.engines.fused.backends.base import StackSetup
from packtune.engines.fused.device.transfers import to_device, to_host
from packtune.engines.fused.members import Member
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.replay.buffers import Ends, OtherGoals, Replay, Transitions
from packtune.engines.seeding import Stream
from packtune.envs.building.builder import mask_of
from packtune.envs.failures import EnvFailure, call_env
from packtune.envs.goals.judging import ACHIEVED, DESIRED, Info, Judge
from packtune.envs.kinds.registry import kind_of
from packtune.envs.stepping.run_envs import INFO_PREFIX
from packtune.hyperparameters.env_facts import Goals
from packtune.hyperparameters.groups.off_policy import GoalStrategy, ReplayParams
from packtune.store.runs.buffers import SavedBuffer

LONGEST_EPISODE = 1000
"""A longer one is relabelled in stretches of this many steps."""


@dataclass
class _Progress:
    """What is kept of a run beside its rows. It is plain data, for the checkpoint."""

    episodes: list[list[tuple[int, Info]]]
    """Each env's steps that still wait for their goals: the row's number, and the step's info."""
    ends_at_goal: int = 0
    """The real steps at the goal that ended their episode, less those that did not."""


class _Finished(NamedTuple):
    """The steps of a run's episodes that have just ended, one episode after another."""

    steps: list[tuple[int, Info]]
    is_last: list[bool]
    terminated: list[bool]


def goal_steps(is_last: np.ndarray, strategy: GoalStrategy, drawn: np.ndarray) -> np.ndarray:
    """Choose the steps whose achieved goals each step gets, from `drawn` [steps, k] within [0, 1).

    `is_last` marks the end of each episode. A step's own future begins with what it achieved.
    """
    lasts, steps = np.flatnonzero(is_last), np.arange(len(is_last))
    episode = lasts.searchsorted(steps)
    last = lasts[episode]
    first = last if strategy == "final" else steps
    if strategy == "episode":
        first = np.append(0, lasts + 1)[episode]
    return first[:, None] + (drawn * (last + 1 - first)[:, None]).astype(int)


class HindsightReplay(Replay):
    """A `Replay` whose rows also have `other_goals`: [runs, rows, k, goal + reward + discount].

    Rows from a run's oldest waiting step on are not `settled`. They are sampled with their real
    goal, and are saved with the checkpoint itself, since they will still change.
    """

    follows_episodes = True

    def __init__(self, params: ReplayParams, setup: StackSetup, blank: Transitions) -> None:
        super().__init__(params.replay_capacity, blank)
        self._watch, self._facts = setup.watch, setup.env.goals or Goals()
        columns = {key: slice(first, first + size) for key, first, size in setup.env.entries}
        self._achieved, self._desired = columns[ACHIEVED], columns[DESIRED]
        self._reward_column = len(setup.env.choices) + setup.env.axes
        width = self._desired.stop - self._desired.start + 2
        self.other_goals = blank.table.new_empty(len(blank.table), 0, params.n_sampled_goal, width)
        # NaN stands for a key that a step's info lacks.
        self.info_defaults = {
            INFO_PREFIX + each.key: np.full(each.shape, np.nan) for each in self._facts.info
        }
        envs = params.num_envs_per_env_runner
        # At most half of a buffer waits.
        self._longest = min(LONGEST_EPISODE, max(self.capacity // (2 * envs), 1))
        self._progress: dict[int, _Progress] = defaultdict(
            lambda: _Progress([[] for _ in range(envs)])
        )
        self._judge: Judge | None = None
        self._lifetime = contextlib.ExitStack()

    @property
    def tensors(self) -> dict[str, Tensor]:
        return super().tensors | {"other_goals": self.other_goals}

    def _hold(self, tensors: dict[str, Tensor]) -> None:
        self.other_goals = tensors.pop("other_goals")
        super()._hold(tensors)

    def settled(self, member: Member) -> int:
        episodes = self._progress[member.slot].episodes
        return min([member.stored, *(steps[0][0] for steps in episodes if steps)])

    def goals_to_sample(self, members: Sequence[Member]) -> OtherGoals:
        firsts = map(self.settled, members)
        waiting = [(n % self.capacity, m.stored - n) for m, n in zip(members, firsts, strict=True)]
        columns = self._desired.start, self._reward_column
        return OtherGoals(self.other_goals, *columns, np.array(waiting, np.int64))

    def follow(self, members: Sequence[Member], ends: Ends, numbers: Numbers) -> None:
        for row, member in enumerate(members):
            if not member.active or member.failure:
                self._progress.pop(member.slot, None)
            elif (finished := self._finished(member, ends, row)).steps:
                gamma, scale = (x[row] for x in to_host(numbers.gamma, numbers.reward_scale))
                try:
                    self._relabel(member, finished, gamma, scale)
                except EnvFailure as failure:
                    member.failure = str(failure)

    def _finished(self, member: Member, ends: Ends, row: int) -> _Finished:
        """Add a run's new steps to its envs' episodes, and take out those that are over."""
        real, ended = ends.real[row].tolist(), ends.ended[row].tolist()
        finished, episodes = _Finished([], [], []), self._progress[member.slot].episodes
        number, oldest = member.stored - sum(map(sum, real)), member.stored - self.capacity
        for step, are_real in enumerate(real):
            for env, steps in enumerate(episodes):
                if not are_real[env]:
                    continue
                steps.append((number, self._info(ends, row, step, env) if ends.info else {}))
                number += 1
                if ended[step][env] or len(steps) == self._longest:
                    if kept := steps if steps[0][0] >= oldest else _since(oldest, steps):
                        finished.steps.extend(kept)
                        finished.is_last.extend([False] * (len(kept) - 1) + [True])
                        finished.terminated.extend([False] * len(kept))
                        finished.terminated[-1] = bool(ends.terminated[row, step, env])
                    episodes[env] = []
        return finished

    def _info(self, ends: Ends, *place: int) -> Info:
        values = ((each, ends.info[INFO_PREFIX + each.key][place]) for each in self._facts.info)
        return {each.key: x.astype(each.dtype) for each, x in values if not np.isnan(x).all()}

    def _relabel(
        self, member: Member, finished: _Finished, gamma: np.ndarray, scale: np.ndarray
    ) -> None:
        params, progress = cast(ReplayParams, member.params), self._progress[member.slot]
        numbers, infos = zip(*finished.steps, strict=True)
        places = to_device(np.array(numbers) % self.capacity, self._device)
        pairs = self.stored.observations[member.slot]
        seen, real_goals = to_host(
            pairs[:, :, self._achieved].index_select(0, places),
            pairs[:, :1, self._desired].index_select(0, places),
        )
        achieved, is_last = seen[:, 1], np.array(finished.is_last)
        # An episode also ends where a resume had to begin new ones.
        is_last[:-1] |= (seen[1:, 0] != achieved[:-1]).any(axis=1)
        drawn = member.streams[Stream.REPLAY].random((len(seen), params.n_sampled_goal))
        goals = achieved[goal_steps(is_last, params.goal_selection_strategy, drawn)]
        asked = achieved, np.concatenate([real_goals, goals], axis=1), infos
        rewards, reached = self._in_env(member, self._outcomes, member, *asked)

        terminated, at_real_goal = np.array(finished.terminated), reached[:, 0]
        ended_there = np.count_nonzero(terminated & at_real_goal)
        progress.ends_at_goal += int(2 * ended_there - np.count_nonzero(at_real_goal))
        # What ended away from its real goal, as by a crash, ends under any other.
        ends = (terminated & ~at_real_goal)[:, None] | (reached & (progress.ends_at_goal >= 0))
        rows = np.empty((*drawn.shape, self.other_goals.shape[3]), np.float32)
        rows[..., :-2], rows[..., -2] = goals, rewards[:, 1:]
        rows[..., -2] = (np.sign(rows[..., -2]) if params.clip_rewards else rows[..., -2]) * scale
        rows[..., -1] = gamma * ~ends[:, 1:]
        self.other_goals[member.slot].index_copy_(0, places, to_device(rows, self._device))

    def _outcomes(self, member: Member, *asked: Any) -> tuple[np.ndarray, np.ndarray]:
        """Ask a spare env, since a run's own may be in another process. All runs share it."""
        if self._judge is None:
            env = kind_of(member.run.env).sample()
            self._lifetime.callback(self._in_env, member, env.close)
            self._judge = Judge(env, self._facts)
        return self._judge.outcomes(*asked)

    def _in_env(self, member: Member, *call: Any) -> Any:
        assert self._watch
        return call_env(self._watch, member.run.key, *call, mask=mask_of(member.run.env))

    def saved(self, member: Member) -> SavedBuffer:
        waiting = tuple(self._rows(member, self.settled(member), member.stored))
        progress = copy.deepcopy(vars(self._progress[member.slot]))
        return replace(super().saved(member), unsettled={"rows": waiting, "progress": progress})

    def restore(self, member: Member, saved: SavedBuffer) -> None:
        super().restore(member, saved)
        self._put(member, *saved.unsettled["rows"])
        self._progress[member.slot] = _Progress(**copy.deepcopy(saved.unsettled["progress"]))

    def close(self) -> None:
        super().close()
        with contextlib.suppress(EnvFailure):
            self._lifetime.close()


def _since(oldest: int, steps: list[tuple[int, Info]]) -> list[tuple[int, Info]]:
    """Those of an episode's steps that a round longer than the buffer has not overwritten."""
    return [each for each in steps if each[0] >= oldest]
