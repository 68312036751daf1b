"""A run's score, when it meets a target, and its fingerprint."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtune.search_spaces.schema.sections import FirstStop, Stop
from packtune.store.runs.fingerprints import Sha256
from packtune.store.runs.scoreboard import SavedScores, Scoreboard
from packtune.store.runs.scores import as_array, has_enough_episodes

WEIGHTS = np.zeros(2)


class OneRun:
    """A scoreboard of one run, which is saved and taken up again before each iteration."""

    def __init__(self, window):
        self.board = Scoreboard([SavedScores(window)], Sha256())

    def add(self, episodes, weights, steps):
        self.board, bounds = Scoreboard([self.saved], Sha256()), np.array([0, len(episodes)])
        return plain(self.board.add(as_array(episodes), bounds, weights[None], np.array([steps])))

    def add_metrics(self, metrics, steps):
        return plain(self.board.add_metrics(metrics, None, np.array([steps])))

    @property
    def saved(self):
        return self.board.saved(0)


def plain(columns):
    return {name: None if np.isnan(each[0]) else each.item() for name, each in columns.items()}


def rows(returns, window=None, length=200):
    """One episode an iteration."""
    board = OneRun(window)
    return [board.add([(r, length)], WEIGHTS, length * n) for n, r in enumerate(returns, start=1)]


def test_an_explicit_window_is_that_many_episodes():
    board = OneRun(window=3)
    assert board.add([], WEIGHTS, 1)["score"] is None
    assert board.add([(10.0, 1), (20.0, 1)], WEIGHTS, 2)["score"] == 15
    assert board.add([(100.0, 1), (3.0, 1)], WEIGHTS, 3)["score"] == 41
    assert board.add([], WEIGHTS, 1000)["score"] == 41


@pytest.mark.parametrize(
    ("episodes", "counted"), [(1, 1), (4, 1), (12, 3), (40, 10), (100, 10), (500, 50), (2000, 100)]
)
def test_the_default_score_is_of_the_end_however_short_the_run(episodes, counted):
    last = rows(range(episodes))[-1]
    assert last["scored_episodes"] == counted
    assert last["score"] == np.mean(range(episodes)[-counted:])


def test_a_random_start_is_no_part_of_the_default_score():
    returns = [-1200] * 30 + [-150] * 70
    assert (rows(returns)[-1]["score"], rows(returns, 100)[-1]["score"]) == (-150, -465)


@given(st.lists(st.lists(st.integers(-9, 9), max_size=40), min_size=1, max_size=15))
def test_a_metric_has_the_window_of_the_score(iterations):
    board = OneRun(None)
    for index, returns in enumerate(iterations, start=1):
        row = board.add([(each, 1) for each in returns], WEIGHTS, 50 * index)
        metrics = board.add_metrics({"same": np.array(returns, float)}, 50 * index)
        assert metrics["metrics.same"] == row["score"]


@pytest.mark.parametrize(
    ("stop", "length", "needed"),
    [
        (Stop(steps=40_000), 20, 10),
        (Stop(steps=40_000, window=100), 20, 100),
        (Stop(steps=40_000, window=100), 500, 10),  # the budget holds 80
        (Stop(iterations=80, window=100), 500, 10),
        (Stop(steps=40_000), 10_000, 4),
        (Stop(steps=40_000, window=2), 10_000, 2),
        (FirstStop(steps=40_000, window=100), 500, 100),
    ],
)
def test_a_target_waits_for_no_more_episodes_than_the_budget_holds(stop, length, needed):
    episodes = np.arange(1, 200)
    enough = has_enough_episodes(stop, episodes, length * episodes, episodes, episodes)
    assert list(episodes[enough]) == list(range(needed, 200))


def test_a_fingerprint_covers_weights_and_every_return():
    def fingerprint(first, weight):
        board = OneRun(window=1)
        board.add([(first, 1)], np.zeros(1), 1)
        return board.add([(5.0, 1)], np.array([weight]), 2)["fingerprint"]

    assert len({fingerprint(1, 0), fingerprint(2, 0), fingerprint(1, 1e-30)}) == 3
