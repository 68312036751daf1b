import math

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import analysis
from packtune.analysis.objectives.base import Objective
from packtune.analysis.objectives.registry import OBJECTIVES
from packtune.analysis.report.answer import answer
from packtune.analysis.report.remarks import remarks
from packtune.analysis.statistics import iqm, probability_of_improvement, variance_explained
from packtune.errors import BadInput
from packtune.search_spaces.configs import Run
from packtune.store.folder import Folder
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import scripted, scripted_record, tiny

SAMPLES = st.lists(st.integers(-50, 50).map(float), min_size=1, max_size=20)
RATES = {"lr": {"grid": [0.1, 0.2]}}


def by_rate(curves):
    """`curves` gives, for each rate, each seed's scores."""
    return lambda run: curves[run.params.lr][run.seed - 1]


def flat(*scores):
    return [score if isinstance(score, str) else [0, score] for score in scores]


@given(SAMPLES)
def test_the_iqm_is_scipys_trimmed_mean(values):
    assert iqm(values) == pytest.approx(scipy.stats.trim_mean(values, 0.25))


@given(SAMPLES, SAMPLES)
def test_the_probability_of_beating_counts_all_pairs_and_half_of_the_ties(first, second):
    wins = [(x > y) + (x == y) / 2 for x in first for y in second]
    chance = probability_of_improvement([np.array(first)], [np.array(second)])
    assert chance == pytest.approx(sum(wins) / len(wins))


class Slowness(Objective):
    """An objective as a later one would be added: lower is better."""

    label, direction = "seconds", "min"

    def values(self, spec, runs):
        return np.asarray(runs["seconds"], float)


def test_a_new_objective_ranks_in_its_direction_and_a_broken_config_last(tmp_path, monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "slowness", Slowness())
    curves = {0.1: [[9] * 4, [9] * 6], 0.2: [[1], "diverged"], 0.3: [[1] * 3] * 2}
    spec = tiny({"lr": {"grid": list(curves)}}, seeds=2, search={"objective": "slowness"})
    configs = scripted(tmp_path, spec, by_rate(curves)).configs
    assert configs[["lr", "objective"]].to_numpy().tolist() == [[0.3, -3], [0.1, -5], [0.2, -1]]


def test_variance_explained_by_hand():
    """Between 16, within 4, total 20: (16 - 1 x 4 / 2) / 20."""
    assert variance_explained([0, 2, 4, 6], list("aabb")).value == pytest.approx(0.7)
    assert variance_explained([0, 6, 2, 4], list("aabb")).value == 0
    assert math.isnan(variance_explained([0, 1], list("ab")).value)


def test_a_config_with_one_lucky_seed_does_not_win(tmp_path):
    curves = {0.1: flat(10, 11, 12, 13, 900), 0.2: flat(20, 21, 22, 23, 24)}
    sweep = scripted(tmp_path, tiny(RATES, seeds=5), by_rate(curves))
    assert sweep.configs[["lr", "score"]].to_numpy().tolist() == [[0.2, 22], [0.1, 12]]
    assert analysis.probability_better(sweep, *sweep.configs["config_id"]) == 0.8
    assert "Rank 2 may be as good" in answer(sweep.internal)


def test_clearly_different_configs_are_told_apart(tmp_path):
    sweep = scripted(
        tmp_path, tiny(RATES, seeds=3), by_rate({0.1: flat(1, 2, 3), 0.2: flat(7, 8, 9)})
    )
    assert not sweep.configs["tied_with_best"].any()
    assert answer(sweep.internal).startswith(
        "Best: lr 0.2, a clear win. Its score is 8 (95% interval "
    )


def test_a_broken_seed_counts_as_the_lowest_score_seen(tmp_path):
    curves = {0.1: flat(9, 9, "diverged"), 0.2: flat(7, 7, 7)}
    configs = scripted(tmp_path, tiny(RATES, seeds=3), by_rate(curves)).configs
    assert configs[["lr", "score", "broken"]].to_numpy().tolist() == [[0.2, 7, 0], [0.1, 6, 1]]


def test_runs_that_stop_at_a_reward_rank_by_steps_and_not_by_overshoot(tmp_path):
    curves = {
        0.1: [[0, 1, 2, 99]] * 2,
        0.2: [[0, 10], [0, 5, 10]],
        0.3: [[0, 50], [0, 1, 1, 1]],
        0.4: [[0, 1, 2, 9]] * 2,
    }
    spec = tiny({"lr": {"grid": list(curves)}}, seeds=2, stop={"steps": 4000, "reward": 10})
    configs = scripted(tmp_path, spec, by_rate(curves)).configs
    assert list(configs["lr"]) == [0.2, 0.1, 0.3, 0.4]
    assert list(configs["reached"]) == [1, 1, 0.5, 0]
    assert configs.loc[0, ["steps_to_target", "seconds_to_target"]].tolist() == [2500, 2.5]


def test_the_area_objective_prefers_the_quick_learner(tmp_path):
    spec = tiny(RATES, search={"objective": "auc"})
    configs = scripted(tmp_path, spec, by_rate({0.1: [[0, 0, 9]], 0.2: [[4, 6, 8]]})).configs
    assert configs[["lr", "auc"]].to_numpy().tolist() == [[0.2, 6], [0.1, 3]]


@pytest.mark.parametrize(("target", "outcome"), [(6, "pass"), (6.5, "fail")])
def test_held_out_seeds_choose_the_winner_and_face_the_reward_check(tmp_path, target, outcome):
    spec = tiny(RATES, checks={"reward": target, "confirm_seeds": 2})
    unconfirmed = scripted(tmp_path, spec, by_rate({0.1: flat(99), 0.2: flat(7)}))
    assert "not confirmed yet" in analysis.check(unconfirmed)[1].detail
    prepared = prepare(spec)
    for config, score in zip(prepared.configs, (3, 6), strict=True):
        for seed in prepared.spec.held_out_seeds:
            Folder(tmp_path).write_record(
                scripted_record(Run(config, config.env, seed), [0, score])
            )
    sweep = analysis.load(tmp_path)
    shown = sweep.configs[["lr", "score", "confirmed_score", "search_rank"]]
    assert shown.to_numpy().tolist() == [[0.2, 7, 6, 2], [0.1, 99, 3, 1]]
    assert analysis.check(sweep)[1].outcome == outcome
    assert analysis.probability_better(sweep, *sweep.configs["config_id"]) == 1


def test_importances_find_the_parameter_that_matters(tmp_path):
    space = {"lr": {"loguniform": [1e-5, 1]}, "gamma": {"uniform": [0, 1]}}
    spec = tiny(space, seeds=5, search={"method": "random", "samples": 40})
    sweep = scripted(tmp_path, spec, lambda run: [0, -abs(math.log(run.params.lr) + 6)])
    shares = analysis.importances(sweep)
    assert shares["lr"] > 0.7 > 0.2 > shares["gamma"]


def test_precision_modes_are_compared_on_matched_runs(tmp_path):
    def curve(run):
        params = run.params
        if (params.precision, params.lr, run.seed) == ("fp32", 0.2, 3):
            return "skipped"
        return [0, 1000 * params.lr + 10 * run.seed - 2 * (params.precision != "fp32")]

    sweep = scripted(
        tmp_path, tiny(RATES | {"precision": {"grid": ["fp32", "bf16-mixed"]}}, seeds=3), curve
    )
    rows = analysis.compare(sweep, "precision")
    shown = rows[["precision", "runs", "score_change", "change_low", "steps_per_second"]]
    assert shown.to_numpy().tolist() == [["fp32", 5, 0, 0, 1000], ["bf16-mixed", 5, -2, -2, 1000]]
    with pytest.raises(BadInput, match="not searched"):
        analysis.compare(sweep, "gamma")


def test_a_users_parameter_may_be_called_match(tmp_path):
    params = {"match": {"grid": [1, 5]}, "lr": {"grid": [2, 1]}}
    script = {"command": ["python", "{match}", "{lr}"], "score": "return"}
    spec = {"script": script, "params": params, "seeds": 2}
    sweep = scripted(tmp_path, spec, lambda run: [sum(run.params.own.values()) + run.seed])
    rows = analysis.compare(sweep, "match")[["match", "runs", "score_change"]]
    assert rows.to_numpy().tolist() == [[1, 4, 0], [5, 4, 4]]


def test_several_sweeps_load_into_one_frame(tmp_path):
    for name, params in (("a", RATES), ("b", {"gamma": 0.5})):
        scripted(tmp_path / name, tiny(params, name=name), lambda run: [1])
    runs = analysis.load_many([tmp_path / "a", tmp_path / "b"])
    assert runs[["sweep", "gamma"]].to_numpy().tolist() == [["a", 0.99], ["a", 0.99], ["b", 0.5]]


def test_too_few_held_out_seeds_are_said_and_hide_no_tie(tmp_path):
    spec = tiny(RATES, seeds=3, checks={"confirm_seeds": 1})
    scripted(tmp_path, spec, by_rate({0.1: flat(1, 2, 3), 0.2: flat(2, 3, 4)}))
    for config in prepare(spec).configs:
        Folder(tmp_path).write_record(scripted_record(Run(config, config.env, 1_000_001), [0, 2]))
    sweep = analysis.load(tmp_path)
    assert "Too few held-out seeds" in " ".join(remarks(sweep.internal))
    assert sweep.configs["tied_with_best"][1]


def test_a_pruned_config_ranks_below_all_that_went_further_whatever_its_score(tmp_path):
    spec = tiny({"lr": {"grid": [0.1, 0.2, 0.3]}})
    scripted(tmp_path, spec, lambda run: [-run.params.lr])
    for run, rung in zip(prepare(spec).runs, [1000, 2000], strict=False):
        record = scripted_record(run, [-run.params.lr])
        record.status, record.pruned_at = "pruned", rung
        Folder(tmp_path).write_record(record)
    assert list(analysis.load(tmp_path).configs["lr"]) == [0.3, 0.2, 0.1]
