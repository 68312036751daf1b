"""Plays an env at random, to find out about it before a sweep."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from packtune.envs.saving.pickles import saved_state, with_state
from packtune.envs.spaces.actions import ActionDecoder, axes_of
from packtune.envs.spaces.facts import spaces_of
from packtune.envs.spaces.masks import mask_reader, write_mask
from packtune.envs.stepping.metrics import read_metrics, read_vector_metrics
from packtune.envs.stepping.stalls import StallWatch
from packtune.hyperparameters.env_facts import EnvFacts, MaskSource, StepTime
from packtune.search_spaces.schema.metrics import Metric

_MASK_SOURCES: tuple[MaskSource, ...] = ("observation", "action_masks()", "info")
# A first step may pay for warming up, so more are timed, unless each takes a second.
_TIMED_STEPS = 3
_COMPARED_STEPS = 8
Build = Callable[[], Any]
"""Builds a new env like the one that is being played."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[StallWatch]:
    """Raise `Stalled` in this block once it has lasted this long. The env's warnings are hidden."""
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.closing(StallWatch(seconds, ends_process=False)) as watch,
    ):
        watch.begin("")
        yield watch


class Player:
    """Plays seeded random actions, legal ones where the env has a mask, and notes what it sees."""

    def __init__(self, env: Any, facts: EnvFacts, seed: int = 0) -> None:
        self._env, self._facts, self._random = env, facts, np.random.default_rng(seed)
        self._seed = seed
        actions = spaces_of(env)[1]
        self._decoder, self._axes = ActionDecoder(actions), axes_of(actions)
        self.count = env.num_envs if facts.is_vector else 1
        self._legal = np.ones((self.count, sum(facts.choices)), bool)
        self._times: list[StepTime] = []
        self.is_done = self.lives = False
        self.ended = np.zeros(self.count, bool)
        """Which envs ended an episode in the last step. If any did, the next resets them all."""
        self.info: Any = {}
        self.mask_source: MaskSource | None = None

    @property
    def step_time(self) -> StepTime:
        return min(self._times, default=StepTime())

    def wants_more_timing(self) -> bool:
        return len(self._times) < _TIMED_STEPS and self.step_time.seconds < 1

    def reset(self) -> None:
        self.note_reset(self._env.reset(seed=self._seed))

    def note_reset(self, results: Any) -> None:
        observation, info = results
        self.is_done, self.lives = False, "lives" in info
        self._read_mask(observation, info)

    def _read_mask(self, observation: Any, info: Any) -> None:
        for source in [self.mask_source] if self.mask_source else _MASK_SOURCES:
            # A mask that does not fit is no mistake, unless the spec asks for masks.
            with contextlib.suppress(Exception):
                if (mask := mask_reader(self._env, source)(observation, info)) is not None:
                    write_mask(mask, self._legal if self._facts.is_vector else self._legal[0])
                    self.mask_source = source
                    return

    def action(self) -> Any:
        ends = np.cumsum(self._facts.choices, dtype=int)
        draws = np.split(self._random.random(self._legal.shape) + self._legal, ends, axis=1)[:-1]
        low, high, centre, radius = self._axes
        spread = self._random.uniform(-1, 1, (self.count, len(low)))
        axes = np.clip(centre + radius * spread, low, high)
        flat = np.column_stack([*(each.argmax(1) for each in draws), axes]).astype(np.float32)
        return self._decoder.batch(flat) if self._facts.is_vector else self._decoder.each(flat)[0]

    def step(self) -> tuple[Any, bytes]:
        """Take one random action. Returns it, and the step's results as bytes for comparing."""
        if self.is_done:
            self.reset()
        action, began, cpu = self.action(), time.perf_counter(), time.process_time()
        results = self._env.step(action)
        self._times.append(StepTime(time.perf_counter() - began, time.process_time() - cpu))
        self.note(results)
        return action, as_bytes(*results[:-1])

    def note(self, results: Any) -> None:
        """Take in what a step of the env has returned."""
        observation, *outcome, info = results
        self.ended = np.logical_or(np.ravel(outcome[1]), np.ravel(outcome[2]))
        self.is_done = bool(self.ended.any())
        self._read_mask(observation, info)
        self.info = info

    def metric_values(self, metrics: Sequence[Metric]) -> np.ndarray:
        """[envs, metrics]: what the last step's `info` holds, with NaN where it has nothing."""
        values = np.empty((self.count, len(metrics)))
        if self._facts.is_vector:
            read_vector_metrics(metrics, self.info, values)
        else:
            values[0] = read_metrics(metrics, self.info)
        return values

    def record(self) -> Callable[[Build], bool] | None:
        """Save the env's state and play on, to learn whether that state is enough to resume from.

        Returns a test that gives it to a new env and compares their steps; None if saving fails.
        """
        if self.is_done:
            self.reset()
        try:
            state = saved_state(self._env)
        except Exception:
            return None
        steps: list[tuple[Any, bytes]] = []
        while len(steps) < _COMPARED_STEPS and not (steps and self.is_done):
            steps.append(self.step())
        next_start = as_bytes(self._env.reset()[0])

        def replay(build: Build) -> bool:
            with contextlib.closing(build()) as fresh:
                env = with_state(fresh, state)
                same = all(as_bytes(*env.step(action)[:4]) == seen for action, seen in steps)
                return same and as_bytes(env.reset()[0]) == next_start

        return replay


def as_bytes(*values: Any) -> bytes:
    """Nested arrays and numbers in a form that can be compared for equality."""

    def content(value: Any) -> bytes:
        if isinstance(value, dict | tuple):
            return as_bytes(*(value.values() if isinstance(value, dict) else value))
        return repr(np.asarray(value).tolist()).encode()

    return b",".join(map(content, values))
