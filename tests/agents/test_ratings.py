"""The maths of ratings, and the schedule of a tournament, on made-up results."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq

from packtune.analysis.ratings import PRIOR_DEVIATION, expected_result, fit_ratings
from packtune.analysis.uncertainty import Estimates
from packtune.store.tournament import RANDOM, Match, Pairing
from packtune.sweeps.tournament.schedule import FINAL_PLAYERS, OPPONENTS, League, first_round
from packtune.sweeps.tournament.timing import expected_matches
from tests.agents.made_up_games import drawn_match, played_out

ORIGIN = {RANDOM: 0.0}
SEEDS = st.integers(0, 10**6)


def players(count, tag="x"):
    return [f"run{number}:{tag}" for number in range(count)]


def against_random(wins, draws, losses):
    return fit_ratings([Match("g", "a", RANDOM, wins, draws, losses)], ORIGIN)["a"]


def test_the_scale_is_elos():
    # A lead of 400 gives odds of 10 to 1, so 10/11 of the points and a mean result of 9/11.
    assert expected_result([400, 0, -400]) == pytest.approx([9 / 11, 0, -9 / 11])
    assert round(float(expected_result(100)), 2) == 0.28
    assert against_random(100_000, 0, 10_000) == 400
    assert against_random(30_000, 0, 10_000) == round(400 * math.log10(3), 1) == 190.8


def test_a_draw_is_half_a_win():
    assert against_random(10, 20, 0) == against_random(20, 0, 10) == -against_random(0, 20, 10) > 0
    assert against_random(0, 32, 0) == 0


def test_the_prior_keeps_an_unbeaten_player_finite():
    def slope(rating):
        missed = 32 / (1 + 10 ** (rating / 400))
        return missed * math.log(10) / 400 - rating / PRIOR_DEVIATION**2

    assert against_random(32, 0, 0) == round(brentq(slope, 0, 5000), 1) == 919.8


def test_leads_add_up_along_a_chain():
    chain = [Match("g", "a", "b", 10**6, 0, 10**5), Match("g", "b", RANDOM, 10**6, 0, 10**5)]
    assert fit_ratings(chain, ORIGIN) == {"a": 800, "b": 400}
    assert fit_ratings(chain[:1], {"b": 100}) == {"a": 500}


def test_players_that_beat_each_other_in_a_circle_are_equal():
    circle = [Match("g", a, b, 32, 0, 0) for a, b in ("ab", "bc", "ca")]
    assert fit_ratings(circle, ORIGIN) == dict.fromkeys("abc", 0)


@settings(max_examples=15)
@given(SEEDS, st.randoms())
def test_ratings_follow_neither_the_order_of_matches_nor_of_their_players(seed, random):
    strengths = dict(zip(players(6), np.random.default_rng(seed).normal(0, 300, 6), strict=True))
    matches = played_out(League("g", list(strengths)), strengths, seed).matches
    turned = [
        Match(game, second, first, losses, draws, wins) if random.random() < 0.5 else match
        for match in random.sample(matches, len(matches))
        for game, first, second, wins, draws, losses in [match]
    ]
    assert fit_ratings(turned, ORIGIN) == pytest.approx(fit_ratings(matches, ORIGIN), abs=0.11)


@settings(max_examples=10)
@given(SEEDS, st.integers(2, 60))
def test_a_tournament_recovers_known_strengths(seed, count):
    truth = np.random.default_rng(seed).uniform(-100, 600, count)
    strengths = dict(zip(players(count), truth, strict=True))
    ratings = played_out(League("g", list(strengths)), strengths, seed, games=2000).ratings
    assert ratings == pytest.approx(strengths, abs=20)


@settings(max_examples=20)
@given(st.integers(1, 300))
def test_the_schedule_is_connected_and_grows_as_the_players_do(count):
    pairings = first_round("g", players(count))
    among = [each[1:] for each in pairings if RANDOM not in each]
    met = Counter(name for pair in among for name in pair)
    assert len(pairings) - len(among) == count
    assert max(met.values(), default=0) <= OPPONENTS
    assert len(among) >= min(count - 1, OPPONENTS / 2) * count / 2
    reached = set(players(1))
    while more := {n for pair in among if reached & set(pair) for n in pair} - reached:
        reached |= more
    assert len(reached) == count


def test_added_or_retrained_runs_leave_most_pairs_as_they_were():
    before = first_round("g", players(100))
    assert len(before - first_round("g", players(101))) <= OPPONENTS / 2
    retrained = first_round("g", players(100, "y"))
    assert {Pairing(*(n.replace(":y", ":x") for n in each)) for each in retrained} == before


def test_the_best_all_meet_each_other():
    strengths = {name: 400 * (at < FINAL_PLAYERS) for at, name in enumerate(players(60))}
    found = played_out(League("g", list(strengths)), strengths)
    among = [m for m in found.matches if all(strengths.get(name) for name in m.players)]
    assert len(among) == math.comb(FINAL_PLAYERS, 2)
    assert len(found.matches) == pytest.approx(expected_matches(60, 0), rel=0.1)


def test_held_out_runs_meet_one_panel_and_change_no_other_rating():
    strengths = {name: 10.0 * at for at, name in enumerate(players(40))}
    alone = played_out(League("g", list(strengths)), strengths, games=2000)
    late = {"late1:x": 500.0, "late2:x": 100.0}
    both = played_out(League("g", list(strengths), list(late)), strengths | late, games=2000)
    assert {name: both.ratings[name] for name in strengths} == alone.ratings
    assert {name: both.ratings[name] for name in late} == pytest.approx(late, abs=15)
    panels = [[m.second for m in both.matches if m.first == name] for name in late]
    assert (panels[0], len(panels[0])) == (panels[1], OPPONENTS + 1)


def config_estimates(truth, spread, seed, **options):
    """Configs of 3 seeds each, whose runs' strengths scatter around the `truth`."""
    own = np.random.default_rng(seed).normal(np.repeat(truth, 3), spread)
    strengths = dict(zip(players(len(own)), own, strict=True))
    ratings = played_out(League("g", list(strengths)), strengths, seed, **options).ratings
    by_config = np.array([ratings[name] for name in strengths]).reshape(-1, 3)
    return Estimates.of([[each] for each in by_config])


def test_the_intervals_over_seeds_hold_the_truth():
    truth = np.linspace(0, 450, 8)
    ends = np.array([config_estimates(truth, 40, seed).intervals() for seed in range(40)])
    assert 0.93 < ((ends[..., 0] <= truth) & (truth <= ends[..., 1])).mean() < 1
    assert np.ptp(ends, axis=2).mean() < 200


def test_equal_players_that_mostly_draw_are_not_told_apart_and_a_weak_one_is():
    truth = [400] * 7 + [0]
    tied = np.array([config_estimates(truth, 0, s, draws=0.9).contenders() for s in range(30)])
    assert (tied[:, :7].mean() > 0.95, tied[:, 7].any()) == (True, False)


def test_made_up_games_have_the_lead_that_they_are_given():
    match = drawn_match(Pairing("g", "a", "b"), 100, games=10**6)
    assert (match.wins - match.losses) / match.games == pytest.approx(0.28, abs=0.005)
