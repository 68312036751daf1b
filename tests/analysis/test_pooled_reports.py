"""How a sweep of `method: auto` reads: most configs have one seed, and some were pruned."""

import math

import numpy as np
import pytest
from rich.console import Console

import packtune
from packtune.analysis.report.front import front_table
from packtune.analysis.report.remarks import remarks
from packtune.cli.board import Board, RunState, picture
from packtune.sweeps.preparation.preparing import prepare
from tests.analysis.made_up_search import searched
from tests.helpers import render, tiny

SPACE = {
    "lr": {"loguniform": [1e-5, 1e-1]},
    "gamma": {"one_minus_loguniform": [0.8, 0.999]},
    "entropy_coeff": {"choice": [0, 0.01, 0.1]},
}


def sweep_of(out, **search):
    random = np.random.default_rng(0)

    def result(run):
        return 600 - 120 * (math.log10(run.params.lr) + 3) ** 2 + random.normal(0, 20)

    return searched(out, tiny(SPACE, search=search, seeds=5, checks={"confirm_seeds": 3}), result)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return sweep_of(tmp_path_factory.mktemp("pooled"), samples=30, seed=1)


def test_importances_are_those_of_the_whole_range(sweep):
    shares = packtune.importances(sweep)
    assert shares["lr"] > 0.6
    assert not (shares.drop("lr") > 0.1).any()
    assert sweep.parameters["good_low"]["lr"] < 1e-3 < sweep.parameters["good_high"]["lr"]


def test_the_report_explains_the_baselines_rank_and_the_pruned_configs(sweep):
    said, pruned = " ".join(remarks(sweep.internal)), (sweep.configs["status"] == "pruned").sum()
    assert "Rank 4 is the baseline" in said
    assert f"{pruned} config" in said.partition("fell behind")[0][-12:]
    assert b"rung" not in render(sweep, "table")


@pytest.mark.slow
def test_the_study_has_ranks_and_a_pruned_config_has_not_failed(sweep, tmp_path):
    import optuna

    packtune.export(sweep.location, tmp_path, onnx=False)
    trials = optuna.load_study(study_name=None, storage=f"sqlite:///{tmp_path}/study.db").trials
    states = {each.user_attrs["rank"] - 1: each.state.name for each in trials}
    expected = sweep.configs["status"].map({"finished": "COMPLETE", "pruned": "PRUNED"})
    assert states == expected.to_dict()


def test_a_front_of_predictions_says_so(tmp_path):
    results = sweep_of(tmp_path, samples=12, objective=["score", "cost"]).internal
    ((_, (header, _)),) = front_table(results)
    assert ("predicted score" in header, "95% interval" in header) == (True, False)


def board_of(**search):
    return Board(prepare(tiny(SPACE, search=search, seeds=3, stop={"steps": 1000})).spec)


def test_the_board_counts_the_runs_that_a_budget_allows():
    by_steps, by_samples = board_of(steps=40_000), board_of(samples=30)
    by_steps.planned, by_samples.planned = 8, 30
    by_steps.runs = {key: RunState(key, status="pruned", steps=500) for key in "ab"}
    assert (by_steps.total, by_samples.total) == (41, 40)


def test_a_leader_stays_on_the_board_while_it_trains_on_a_further_seed():
    board = board_of(samples=8, objective="score")
    runs = [("lead", "finished", 90), ("lead", "running", 10), ("other", "finished", 60)]
    board.runs = {str(s): RunState(name, status=status, score=s) for name, status, s in runs}
    board.settings = {name: dict.fromkeys(SPACE, 0.000123456) for name in ("lead", "other")}
    assert board.leader().startswith("highest score so far: lead")
    console = Console(width=70, soft_wrap=True)
    with console.capture() as shown:
        console.print(picture(board, console, board.leader()))
    assert ("…" in shown.get(), shown.get().split()[-1]) == (False, "90")
