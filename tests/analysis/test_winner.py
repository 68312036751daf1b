"""Which config wins, when none does, and how sure the report says that it is."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packtune
from packtune.analysis.report.answer import answer
from packtune.analysis.report.remarks import remarks
from packtune.analysis.results.importance import importance_table
from tests.helpers import render, scripted, tiny


def sweep_of(out, ends, **keys):
    """`ends` has, for each rate, each seed's last score or its status."""

    def curve(run):
        end = ends[run.params.lr][run.seed - 1]
        return end if isinstance(end, str) else [-50, end]

    seeds = len(next(iter(ends.values())))
    return scripted(out, tiny({"lr": {"grid": list(ends)}}, seeds=seeds, **keys), curve)


def outcomes(sweep):
    return {each.check: each.outcome for each in packtune.check(sweep)}


FRAGILE = {0.1: [100, 100, 100, "diverged"], 0.2: [99] * 4}
TARGETS = {"reward": 95, "objective": 95}


def test_a_config_that_broke_does_not_win_by_having_that_run_trimmed(tmp_path):
    sweep = sweep_of(tmp_path, FRAGILE, checks=TARGETS)
    assert (sweep.best["lr"], list(sweep.configs["too_broken"])) == (0.2, [False, True])
    assert "ranks after the sound ones" in " ".join(remarks(sweep.internal))


def test_where_the_spec_allows_it_the_first_line_says_that_the_winner_broke(tmp_path):
    sweep = sweep_of(tmp_path, FRAGILE, checks=TARGETS | {"allow_broken": 0.25})
    assert (sweep.best["lr"], set(outcomes(sweep).values())) == (0.1, {"pass"})
    assert "1 of its 4 runs broke" in answer(sweep.internal)


def test_where_all_broke_none_wins_or_passes(tmp_path):
    sweep = sweep_of(tmp_path, {0.1: FRAGILE[0.1]}, checks=TARGETS)
    assert (sweep.best, set(outcomes(sweep).values())) == (None, {"fail"})
    with pytest.raises(packtune.BadInput, match=r"(?s)has no winner.*--config"):
        packtune.export(tmp_path, tmp_path / "best")


def test_where_nothing_learns_there_is_no_winner(tmp_path):
    sweep = sweep_of(tmp_path, {0.1: [-50] * 3, 0.2: [-50] * 3})
    expected = "No winner: all configs have the same score, and nothing improved in training."
    assert (answer(sweep.internal), sweep.best, outcomes(sweep)) == (
        expected,
        None,
        {"runs": "fail"},
    )


@pytest.mark.parametrize(("gain", "has_winner"), [(0, False), (6, True)])
def test_noise_alone_is_not_learning(tmp_path, gain, has_winner):
    noise = np.random.default_rng(0)

    def curve(run):
        return noise.normal(size=30) + np.linspace(0, gain * (run.params.lr == 0.1), 30)

    sweep = scripted(tmp_path, tiny({"lr": {"grid": [0.1, 0.2, 0.3]}}, seeds=3), curve)
    assert (sweep.best is not None) == has_winner


def test_equal_results_are_a_tie(tmp_path):
    sweep = sweep_of(tmp_path, {0.1: [50] * 3, 0.2: [50] * 3})
    assert answer(sweep.internal).endswith(", in a tie with rank 2. Its score is 50 on every seed.")


def test_the_seeds_that_an_unclear_sweep_asks_for_settle_it(tmp_path):
    def sweep_with(seeds):
        noise = np.resize([-1.0, 1, 0], seeds)
        return sweep_of(tmp_path / str(seeds), {0.1: noise + 1.5, 0.2: noise})

    few = sweep_with(3)
    wanted = few.internal.ranking.compared.seeds_to_settle()
    assert f"about {wanted - 3} more seeds would probably settle it (seeds: {wanted})" in answer(
        few.internal
    )
    assert ("but not clearly" in answer(few.internal), wanted < 20) == (True, True)
    assert "a clear win" in answer(sweep_with(wanted).internal)


def test_the_interval_of_the_best_of_many_reaches_further_down(tmp_path):
    ends = {rate: [rate, rate + 10, rate + 20] for rate in (0.1, 0.2, 0.3, 0.4)}
    configs = sweep_of(tmp_path, ends).configs
    below, above = configs["score"] - configs["ci_low"], configs["ci_high"] - configs["score"]
    assert below[0] > 1.3 * below[1]
    assert above[0] == pytest.approx(below[1])


ENVS = ["CartPole-v1", "Acrobot-v1"]
RESULT = st.one_of(st.integers(-1000, 1000), st.just("diverged"))


@settings(max_examples=12)
@given(st.lists(st.lists(RESULT, min_size=4, max_size=4), min_size=3, max_size=4))
def test_a_further_config_leaves_the_order_of_the_others(tmp_path_factory, results):
    def order(count):
        def curve(run):
            end = results[int(run.params.lr) - 1][2 * ENVS.index(run.env.reference) + run.seed - 1]
            return end if isinstance(end, str) else [end - 5, end]

        spec = tiny({"lr": {"grid": list(range(1, count + 1))}}, env=ENVS, seeds=2)
        spec["checks"] = {"allow_broken": 0.25}
        return list(scripted(tmp_path_factory.mktemp("sweep"), spec, curve).configs["lr"])

    assert [rate for rate in order(len(results)) if rate < len(results)] == order(len(results) - 1)


def test_a_config_that_loses_everywhere_does_not_turn_the_others_round(tmp_path):
    table = {1: (100, 10), 2: (90, 20), 3: (0, 15), 4: (0, -1000)}

    def curve(run):
        return [table[run.params.lr][ENVS.index(run.env.reference)]]

    for rates in ([1, 2, 3], [1, 2, 3, 4]):
        sweep = scripted(tmp_path / str(len(rates)), tiny({"lr": {"grid": rates}}, env=ENVS), curve)
        assert list(sweep.configs["lr"][:2]) == [2, 1]


def test_a_small_sweep_says_that_it_cannot_tell_importances(tmp_path):
    params, noise = {"lr": {"grid": [0.1, 0.2]}, "gamma": {"grid": [0.5, 0.9]}}, iter([3, 1, 2, 4])
    sweep = scripted(tmp_path / "small", tiny(params), lambda run: [0, next(noise)])
    assert packtune.importances(sweep).isna().all()
    assert "too few runs to tell how much" in " ".join(remarks(sweep.internal))
    noise = np.random.default_rng(0)
    large = scripted(
        tmp_path / "large", tiny(params, seeds=15), lambda r: [0, 9 * r.params.lr + noise.random()]
    )
    table = importance_table(large.internal)
    assert table["low"]["lr"] > 0.4 > table["high"]["gamma"]
    assert not table.isna().any(axis=None)


def test_configs_that_trained_alike_are_said_to(tmp_path):
    sweep = sweep_of(tmp_path, {0.1: [1, 2], 0.2: [1, 2], 0.3: [0, 1]})
    assert "Ranks 1 and 2 trained bit for bit alike, so lr made no" in " ".join(
        remarks(sweep.internal)
    )


def test_what_differs_though_it_was_not_searched_is_listed(tmp_path):
    params = {
        "num_envs_per_env_runner": {"grid": [1, 2]},
        "gamma": {"value": 0.5, "when": {"lr": 1}},
    }
    spec = {"env": ENVS[0], "preset": "sb3", "params": params | {"lr": {"grid": [1, 2]}}}
    spec["stop"] = {"steps": 50_000}
    (line,) = packtune.plan(spec).side_effects
    assert "train_batch_size (2,048, 4,096)" in line
    assert "gamma (0.5, 0.99)" in line
    assert line in str(packtune.plan(spec))
    reported = render(scripted(tmp_path, spec, lambda run: [1]), "json").decode()
    assert all(
        each in reported for each in ("train_batch_size (2,048, 4,096)", "gamma (0.5, 0.99)")
    )
    for other in [tiny({"lr": {"grid": [1, 2]}}), spec | {"env": ENVS, "params": {}}]:
        assert packtune.plan(other).side_effects == []
    on_both = tiny({"num_env_runners": {"grid": [0, 1]}})
    assert "engine (fused, rllib)" in packtune.plan(on_both, cpus=4).side_effects[0]
