"""The rules of a run's score, and of when the run stops. They are the same for every engine.

The score is the mean return of the latest episodes: the last `stop.window`, or by default those
that `final_window` counts. scoreboard.py applies these rules as a trial trains.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from packtune.search_spaces.schema.sections import Stop
from packtune.store.runs.records import RunRecord

Episode = tuple[float, int]
"""A finished episode's return and length."""
EPISODE = np.dtype([("return", "<f8"), ("length", "<i8")])
Episodes = Sequence[Episode] | np.ndarray
"""In the order in which they ended. An array of `EPISODE` spares a large stack the tuples."""

MOST_EPISODES, FEWEST_EPISODES = 100, 10
"""The bounds of the default window."""
_FEWEST_REPORTS = 4
SCORED_EPISODES = "scored_episodes"
"""The column of history with the size of the default window."""


def final_window(late: Any, held: Any) -> Any:
    """How many of the `held` latest episodes the default score counts. Takes numbers or arrays.

    They are the `late` ones, which ended in the last tenth of the run's steps. Where those are too
    few for a steady mean it reaches further back, but to no more than a quarter of all.
    """
    return np.maximum(late, np.minimum(FEWEST_EPISODES, -(-held // 4)))


def reports_window(values: Sequence[float], usual: int) -> int:
    """How many of a script's latest reports its score counts. Each may be a return or a mean.

    It is the `usual` one, unless that mean would lag behind the latest report by more than the
    reports ever jitter about a straight line. They are then means already, and the latest counts
    alone. One lucky episode never does: it jitters by more than it leads.
    """
    if len(values) < _FEWEST_REPORTS:
        return min(usual, 1)
    if not 1 < usual < MOST_EPISODES:
        return usual
    lag = abs(values[-1] - sum(values[-usual:]) / usual)
    return 1 if lag > np.abs(np.diff(values[-usual - 2 :], 2)).max() else usual


def as_array(episodes: Episodes) -> np.ndarray:
    return episodes if isinstance(episodes, np.ndarray) else np.array(list(episodes), EPISODE)


def are_flags(values: Iterable[float]) -> bool:
    return all(each in (0, 1) for each in values if math.isfinite(each))


class Progress(NamedTuple):
    """The fields of a record that a stop reads. Each is a number, or an array over many runs."""

    iterations: Any
    steps: Any
    seconds: Any
    episodes: Any
    score: Any


PROGRESS_COLUMNS = ("iteration", *Progress._fields[1:])
"""The same, as columns of a history."""


def has_enough_episodes(
    stop: Stop, episodes: Any, steps: Any, iterations: Any, seconds: Any
) -> Any:
    """Whether a run's score may count towards a target. Takes numbers or arrays.

    That takes a full window, so that a few lucky episodes meet no target. But a good policy may
    have such long episodes that its whole budget holds fewer. Then `FEWEST_EPISODES` will do, or
    all that there is room for at its pace. A script's reports may be means, so it waits for no
    more than a tenth of those.
    """
    wanted = stop.window or FEWEST_EPISODES
    used = (stop.steps, steps), (stop.iterations, iterations), (stop.seconds, seconds)
    shares = [amount / budget for budget, amount in used if budget]
    if stop.waits_for_full_window or not shares:
        return episodes >= wanted
    room = np.floor(episodes / np.maximum(np.max(shares, axis=0), 1e-12))
    if stop.counts_reports and not stop.window:
        return episodes >= np.clip(room // 10, 1, FEWEST_EPISODES)
    return episodes >= np.where(room >= wanted, wanted, np.clip(room, 1, FEWEST_EPISODES))


def meets_stop(stop: Stop, run: Progress | RunRecord) -> Any:
    """Whether a run has used up a budget, or met the reward. Gives an array for arrays."""
    budgets = (
        (stop.steps, run.steps),
        (stop.iterations, run.iterations),
        (stop.seconds, run.seconds),
    )
    is_met: Any = False
    for budget, used in budgets:
        is_met = is_met if budget is None else is_met | (used >= budget)
    if stop.reward is None or run.score is None or not np.any(is_high := run.score >= stop.reward):
        return is_met
    return is_met | is_high & has_enough_episodes(stop, run.episodes, *(u for _, u in budgets))


def has_stopped(stop: Stop, record: RunRecord) -> bool:
    """Whether a run is done: it meets its stop, or its own trainer ended under this budget."""
    has_ended = record.ended_under is not None and record.ended_under >= (stop.steps or 0)
    return has_ended or bool(meets_stop(stop, record))
