"""A seeded, quick form of benchmarks/interval_coverage.py, and what holds for any scores."""

import runpy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtune.analysis import uncertainty
from packtune.analysis.uncertainty import Estimates, difference
from tests.helpers import ROOT

BENCHMARK = runpy.run_path(ROOT / "benchmarks" / "interval_coverage.py")
CLAIMS, POPULATIONS, share = BENCHMARK["CLAIMS"], BENCHMARK["populations"](), BENCHMARK["share"]
INTERVAL = "a config's interval has its true value, 3 seeds"
WINNER = "the same, best of 24 equal configs"
CONTENDERS = "the same, of 2 equal configs"
CLEAR_WIN = "a clear win for a lead of 4 deviations over 7 others, 5 seeds"
TRIALS = 150


def holds(title, population="normal", trials=TRIALS):
    claim, goal = CLAIMS[title]
    return share(claim, POPULATIONS[population], trials) >= goal


@pytest.mark.parametrize("title", [title for title, (_, goal) in CLAIMS.items() if goal])
def test_each_claim_holds_on_normal_scores(title):
    is_cheap = title == CONTENDERS or "one config" in title
    assert holds(title, trials=1000 if is_cheap else TRIALS)


@pytest.mark.parametrize("population", ["skewed", "with a ceiling", "with failures"])
def test_the_intervals_and_contenders_hold_on_real_scores(population):
    assert holds(INTERVAL, population)
    assert holds("the same, best of 8 equal configs", population)
    assert holds("those that may be as good include the true best", population)


@pytest.mark.parametrize(
    ("title", "factor"), [(INTERVAL, 0.5), (WINNER, 0.5), (CONTENDERS, 0.5), (CLEAR_WIN, 1.5)]
)
def test_a_claim_fails_with_margins_too_narrow_or_too_wide(monkeypatch, title, factor):
    real = uncertainty._t
    monkeypatch.setattr(uncertainty, "_t", lambda *given: factor * real(*given))
    assert not holds(title)


def estimates(configs):
    return Estimates.of([[np.array(each, float)] for each in configs])


def test_one_config_of_three_seeds_has_students_interval():
    reach = 4.302653 * 2 / np.sqrt(3)
    assert estimates([[8, 10, 12]]).intervals()[0] == pytest.approx([10 - reach, 10 + reach])


def test_a_difference_has_welchs_interval_and_each_choice_widens_its_own_end():
    first, second = estimates([[8, 10, 12]]), estimates([[1, 3, 5]])
    # Student's t with 4 degrees of freedom, and Blom's expected maximum of 5 normal values.
    usual = 2.776445 * np.sqrt(4 / 3 + 4 / 3)
    of_five = usual + 1.179761 * np.sqrt(4 / 3)
    assert difference(first, second) == pytest.approx((7, 7 - usual, 7 + usual))
    assert difference(first, second, (5, 1)) == pytest.approx((7, 7 - of_five, 7 + usual))
    assert difference(first, second, (1, 5)) == pytest.approx((7, 7 - usual, 7 + of_five))
    few = estimates([[2, 4], [1, 3, 5]])
    assert difference(first, few) == pytest.approx((7, np.nan, np.nan), nan_ok=True)


def test_without_the_widening_a_larger_search_alone_looks_like_a_better_method():
    claim, _ = CLAIMS["the same without widening for the choice"]
    assert share(claim, POPULATIONS["normal"], 60) < 0.95


def test_seeds_that_agree_by_chance_get_the_noise_of_the_other_configs():
    for seeds in ([50, 50, 50], [49.5, 50, 50.5]):
        low, high = estimates([seeds, [10, 20, 30], [15, 25, 35]]).intervals()[0]
        assert high - low > 10


def test_a_wild_config_does_not_hide_the_lead_of_a_steady_one():
    steady = np.linspace(-1, 1, 5)
    found = estimates([steady + 10, steady, 1000 * steady - 10_000])
    assert found.contenders().tolist() == [True, False, False]
    few = estimates([[2, 3, 4], [-1, 0, 1], [-9000, -10_000, -11_000]])
    assert 3 < few.seeds_to_settle() < 10


def test_an_interval_ends_at_a_ceiling():
    assert estimates([[500, 500, 400], [500, 300, 350]]).intervals()[:, 1].tolist() == [500, 500]


def test_a_smaller_lead_asks_for_more_seeds_and_none_for_no_seeds():
    asked = [estimates([[n - 1, n, n + 1], [-1, 0, 1]]).seeds_to_settle() for n in (1.5, 0.7, 0)]
    assert 3 < asked[0] < asked[1]
    assert asked[2] is None


SWEEPS = st.lists(
    st.lists(st.integers(-1000, 1000), min_size=3, max_size=8), min_size=1, max_size=6
)


@given(SWEEPS)
def test_an_interval_holds_its_value_and_widens_with_the_choice(configs):
    found = estimates(configs)
    (low, high), (lower, as_high) = found.intervals().T, found.intervals(10).T
    assert ((lower <= low) & (low <= found.values) & (found.values <= high)).all()
    assert (high == as_high).all()


@given(SWEEPS)
def test_the_highest_is_always_a_contender(configs):
    found = estimates(configs)
    assert found.contenders()[found.values == found.values.max()].all()


@given(SWEEPS, st.sampled_from([2.0**-20, 4, 2.0**20]), st.integers(-(10**6), 10**6))
def test_the_unit_of_the_scores_changes_nothing(configs, scale, shift):
    found, moved = estimates(configs), estimates([(np.add(c, shift)) * scale for c in configs])
    assert moved.intervals() / scale - shift == pytest.approx(found.intervals(), abs=1e-5)
    assert (moved.contenders() == found.contenders()).all()


@given(SWEEPS)
def test_the_order_of_configs_and_seeds_changes_no_interval(configs):
    backwards = estimates([each[::-1] for each in configs[::-1]])
    assert backwards.intervals()[::-1] == pytest.approx(estimates(configs).intervals(), abs=1e-6)
