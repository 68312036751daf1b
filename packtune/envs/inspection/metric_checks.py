"""Finds out before a sweep whether an env's `info` has the sweep's metrics."""

import time
from collections.abc import Iterator

import numpy as np

from packtune.envs.building.builder import mask_of
from packtune.envs.failures import EnvMistake
from packtune.envs.inspection.random_play import Player, time_limit
from packtune.envs.kinds.registry import kind_of
from packtune.envs.stepping.stalls import Stalled
from packtune.errors import close_name, suggestion
from packtune.search_spaces.configs import RunEnv
from packtune.search_spaces.schema.metrics import Metric
from packtune.store.runs.scores import are_flags

_EPISODES, _STEPS, _SECONDS = 20, 3000, 3.0
_SECONDS_ONCE_ALL_ARE_SEEN = 0.3
# A run fails if its first episodes all lack a metric, which a rarer flag would leave to luck.
_RARE = 1 / 3


def never_given(name: str, where: str) -> str:
    """The message for a metric that `info` lacked. `where` says in which episodes or steps."""
    return (
        f"the env's info had no '{name}' {where}. If only some episodes give it, say what the "
        f"others count as: metrics: [{{{name}: {{default: 0}}}}]"
    )


def metric_faults(env: RunEnv, stall_seconds: float, objectives: list[str]) -> Iterator[str]:
    """Play an env at random, and yield a message for each metric that its `info` lacks.

    If no episode ends in time, nothing is said, and the runs will find out instead.
    """
    if reason := kind_of(env).why_no_info:
        yield reason
        return
    if (known := env.facts.info_keys) is not None:
        unknown = (each.name for each in env.metrics if each.name not in known)
        yield from (f"the env's info has no '{n}'; {suggestion(n, known)}" for n in unknown)
        return
    seen = _MetricsSeen(env.metrics)
    try:
        seen.play(env, stall_seconds)
    except EnvMistake as mistake:
        yield mask_of(env).text(str(mistake))
        return
    except (Exception, SystemExit, Stalled):
        return  # This machine need not be one that trains.
    for metric in seen.missing if seen.episodes else ():
        if metric.name in seen.keys:
            yield never_given(metric.name, "at an episode's last step") + (
                f", or take it from all steps: metrics: [{{{metric.name}: max}}]"
            )
        elif hint := close_name(metric.name, seen.keys):
            yield f"the env's info has no '{metric.name}'; {hint}"
        else:
            keys = ", ".join(sorted(seen.keys)[:20]) or "none"
            yield never_given(metric.name, f"under random play (its keys: {keys})")
    for metric in (each for each in env.metrics if each.may_be_flag and each not in seen.missing):
        values = np.array(seen.values.get(metric, ()))
        if lacking := int(np.isnan(values).sum()):
            is_ranked_by = bool({metric.column, metric.evaluation_column} & set(objectives))
            if 1 - lacking / len(values) < _RARE if are_flags(values) else is_ranked_by:
                where = f"in {lacking} of {len(values)} episodes of random play"
                yield never_given(metric.name, where)


class _MetricsSeen:
    """Which of the metrics turn up in `info` during random play, and in how many episodes."""

    def __init__(self, metrics: tuple[Metric, ...]) -> None:
        self._metrics, self.episodes = metrics, 0
        self.missing = [each for each in metrics if each.default is None]
        self.keys: set[str] = set()
        self.values: dict[Metric, list[float]] = {each: [] for each in self.missing}
        """For each episode that has ended, the last value that counts, or NaN."""
        self._latest = np.full((1, len(metrics)), np.nan)

    def play(self, env: RunEnv, stall_seconds: float) -> None:
        with time_limit(stall_seconds), kind_of(env).player() as player:
            began = time.monotonic()
            player.reset()
            for _ in range(_STEPS):
                player.step()
                self._note(player)
                seconds = _SECONDS if self.missing else _SECONDS_ONCE_ALL_ARE_SEEN
                is_over = self.episodes >= _EPISODES or time.monotonic() > began + seconds
                if is_over or not self.values:
                    break

    def _note(self, player: Player) -> None:
        values = player.metric_values(self._metrics)
        self.keys |= {str(key) for key in player.info if not str(key).startswith("_")}
        self.episodes += int(player.ended.sum())
        is_last = np.array([each.reduce == "last" for each in self._metrics])
        counts = np.isfinite(values) & (player.ended[:, None] | ~is_last)
        self._latest = np.where(counts, values, self._latest)
        for column, metric in enumerate(self._metrics):
            if counts[:, column].any():
                self.missing = [each for each in self.missing if each != metric]
            if metric in self.values:
                self.values[metric] += self._latest[player.ended, column].tolist()
        if player.is_done:
            self._latest.fill(np.nan)
