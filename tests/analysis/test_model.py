"""The maths of the model behind `method: auto`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packtune.analysis.model.beliefs import Belief, Result
from packtune.analysis.model.coordinates import Coordinates
from packtune.analysis.model.gaussian_process import Data, GaussianProcess, Geometry
from packtune.search_spaces.schema.axes import Axis
from packtune.sweeps.searches.auto.opening import opening
from packtune.sweeps.searches.auto.proposals import knowledge_gradient


def geometry(*guess, directions=0):
    shape = (3, len(guess))
    return Geometry(np.ones(shape[1], bool), np.array(guess, float), np.zeros(shape) + directions)


def data(positions, values, source=0):
    count = len(values)
    return Data(
        np.array(positions, float), np.array(values), np.ones(count), np.full(count, source)
    )


def test_one_result_at_the_guess_by_hand():
    process = GaussianProcess.fit(data([[0.5]], [1.8]), geometry(0.5))
    (mean,), (deviation,) = process.predict(np.array([[0.5]]))
    # The prior's variance there is 1 + 0.7, and the noise's 0.4.
    assert (mean, deviation**2) == pytest.approx((1.8 * 1.7 / 2.1, 1.7 * 0.4 / 2.1))


def test_before_any_evidence_values_fall_away_from_the_guess():
    positions = np.array([[0.2, 0.5], [0.7, 0.5], [0.2, 1.0]])
    np.testing.assert_allclose(geometry(0.2, np.nan).expected(positions), [0, -0.75, -0.25])


def test_a_fit_finds_the_noise_and_the_axis_that_matters():
    random = np.random.default_rng(0)
    positions = random.random((120, 2))
    truth = np.sin(8 * positions[:, 0])
    fits = [
        GaussianProcess.fit(data(positions, truth + random.normal(0, sd, 120)), geometry(0.5, 0.5))
        for sd in (0.2, 0.8)
    ]
    assert [each.noise**0.5 for each in fits] == pytest.approx([0.2, 0.8], rel=0.25)
    assert fits[0].lengths[1] > 3 * fits[0].lengths[0]
    assert np.abs(fits[0].predict(positions)[0] - truth).mean() < 0.1


def test_runs_under_way_lower_the_doubt_and_move_no_mean():
    process = GaussianProcess.fit(data([[0.1], [0.5], [0.6]], [0.0, 1.0, -1.0]), geometry(0.5))
    line = np.linspace(0, 1, 5)[:, None]
    (before, doubt), (after, less) = (
        process.predict(line),
        process.expecting(line[-1:]).predict(line),
    )
    np.testing.assert_allclose(after, before, atol=1e-9)
    assert less[-1] < 0.7 * doubt[-1]
    np.testing.assert_allclose(process.predict_jointly(line)[1].diagonal(), doubt**2)


def test_the_knowledge_gradient_by_hand():
    # With no lead it is the deviation of the change, 3 / sqrt(3 + 1), times 1 / sqrt(2 pi).
    worth = knowledge_gradient(np.array([0, -9, 0.0]), np.array([3, 3, 0.0]), noise=1)
    np.testing.assert_allclose(worth, [1.5 * 0.398942, 0, 0], atol=1e-6)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.floats(1e-3, 1e6), st.floats(-1e3, 1e3))
def test_the_unit_of_the_results_changes_no_belief(seed, factor, offset):
    random = np.random.default_rng(seed)
    positions, values = random.random((9, 2)), random.normal(size=9)

    def believed(values):
        results = list(map(Result, positions, values))
        return Belief(results, geometry(0.5, np.nan)).cautious(positions)

    np.testing.assert_allclose(believed(factor * (values + offset)), believed(values), atol=0.02)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.floats(allow_infinity=True) | st.just(0.0), min_size=1, max_size=8))
def test_any_results_give_finite_beliefs(values):
    positions = np.linspace(0, 1, len(values))[:, None]
    belief = Belief(list(map(Result, positions, values)), geometry(0.5))
    assert np.isfinite(belief.cautious(positions)).all()


def test_one_wild_result_does_not_hide_the_others():
    positions = np.linspace(0, 1, 21)[:, None]
    values = np.r_[-1e12, -np.abs(positions[1:, 0] - 0.8)]
    belief = Belief(list(map(Result, positions, values)), geometry(np.nan))
    assert positions[belief.cautious(positions).argmax(), 0] == pytest.approx(0.8, abs=0.11)


def test_at_a_ceiling_the_quicker_learner_leads():
    positions = np.linspace(0, 1, 9)[:, None]
    results = [Result(at, 500, speed=at[0]) for at in positions]
    assert Belief(results, geometry(np.nan)).cautious(positions).argmax() >= 7


def test_only_ties_with_the_worst_finished_run_count_as_flat():
    def flat_share(*results):
        return Belief([Result([0.5], *each) for each in results], geometry(0.5)).flat_share

    assert flat_share((0,), (0,), (0,), (1,)) == 0.5
    assert flat_share((0,), (500,), (500,), (500,)) == 0
    assert flat_share((0,), (1,), (0, 0, True), (np.nan,), (np.nan,), (0, 0, False, 1)) == 0


def test_a_thousand_configs_are_thinned_around_the_best():
    random = np.random.default_rng(0)
    positions = random.random((1000, 2))
    values = -np.square(positions - [0.8, 0.2]).sum(axis=1) + random.normal(0, 0.05, 1000)
    belief = Belief(list(map(Result, positions, values)), geometry(0.5, 0.5))
    assert len(belief.process.data.values) == 256
    assert positions[belief.cautious(positions).argmax()] == pytest.approx([0.8, 0.2], abs=0.15)


@given(st.integers(0, 99), st.floats(0.2, 0.8))
def test_the_opening_reaches_both_sides_of_each_guess_and_keeps_it_half_the_time(seed, guess):
    guessed, unknown = opening(geometry(guess, np.nan), 12, np.random.default_rng(seed)).T
    assert (guessed == guess).sum() in (5, 6, 7)
    assert 0 <= guessed.min() < guess < guessed.max() <= 1
    assert sorted((unknown * 12).astype(int)) == list(range(12))


def test_the_opening_first_moves_axes_that_act_alike_together():
    # More epochs, a smaller batch, the rate, the discount, and an axis with no direction.
    pulls = np.array([[1, -1, 0, 0, 0], [0, 0, 1, 0, 0], [0, 0, 0, 1, 0]])
    around = geometry(0.5, 0.1, 0.5, np.nan, 0.3, directions=pulls)
    rows = opening(around, 7, np.random.default_rng(0))
    probes = [[0.75, 0, 0.75, 0.5, 0.3], [0.75, 0, 0.25, 0.75, 0.3], [0.75, 0, 0.5, 0.25, 0.3]]
    assert rows.shape == (7, 5)
    np.testing.assert_allclose(rows[:3], probes)


@pytest.mark.parametrize("count", range(5))
@pytest.mark.parametrize(("pulls", "probes"), [((1, 0, 0), [0.75]), ((0, 1, 0), [0.75, 0.25])])
def test_the_opening_repeats_no_probe_and_wastes_none_on_the_guess(count, pulls, probes):
    around = geometry(0.5, directions=np.array(pulls)[:, None])
    rows = opening(around, count, np.random.default_rng(0))[:, 0].tolist()
    assert (len(rows), rows[: len(probes)]) == (count, probes[:count])
    assert not {0.25, 0.75} & set(rows[len(probes) :])


def test_a_gain_along_one_axis_raises_the_hope_for_those_that_act_alike():
    results = data([[0.5, 0.5, 0.5], [0.8, 0.5, 0.5], [0.2, 0.5, 0.5]], [0.0, 2, -2])
    pulls = np.array([[1, -1, 0], [0, 0, 0], [0, 0, 0]])
    process = GaussianProcess.fit(results, geometry(0.5, 0.5, 0.5, directions=pulls))
    down, up, other_down, other_up = process.predict(0.5 + np.kron(np.eye(3)[1:], [[-0.3], [0.3]]))[
        0
    ]
    assert down > up + 0.1
    assert other_down == pytest.approx(other_up)


def test_numbers_are_in_order_and_names_are_all_equally_far_apart():
    axes = {"n": Axis("choice", [10, 1, 5]), "net": Axis("grid", [[64], [32, 32], [8]])}
    coordinates = Coordinates(axes)
    values = [{"n": 1, "net": (64,)}, {"n": 5, "net": (32, 32)}, {"n": 10, "net": [8]}]
    positions = coordinates.positions(values)
    unguessed = geometry(np.nan, np.nan)._replace(ordered=coordinates.ordered)
    gaps = unguessed.gaps(positions[:1], positions[1:])[0]
    np.testing.assert_allclose(gaps, [[1 / 9, 0.16], [4 / 9, 0.16]])
    assert coordinates.values(positions[1]) == {"n": 5, "net": [32, 32]}
