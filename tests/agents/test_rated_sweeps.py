"""All that is read from a self-play sweep follows its tournament. The results are made up."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import packtune
from packtune.analysis.model.beliefs import results_of
from packtune.analysis.report.answer import answer
from packtune.analysis.report.games import crosstable
from packtune.analysis.results.config_specs import ConfigSpecs
from packtune.store.folder import Folder
from packtune.sweeps.preparation.preparing import prepare
from tests.agents.made_up_games import RACE, race, rated_sweep
from tests.analysis.browser import CHROMIUM, DESKTOP, PHONE, chromium, opened
from tests.helpers import render, scripted, scripted_record, tiny

RATES = {"lr": {"grid": [0.1, 0.2, 0.3]}}
SPEC = race(RATES, seeds=3)
LABELS = {"env_config.label": {"grid": ["x", "y"]}}
ONE_GAME = {"final_evaluation": {"env_config": {"label": ""}}}


def strength(run):
    return 2000 * run.params.lr - 200 + 5 * (run.seed % 10)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return rated_sweep(tmp_path_factory.mktemp("rated"), SPEC, strength)


@pytest.fixture
def copy(sweep, tmp_path):
    return shutil.copytree(sweep.location, tmp_path / "copy")


def test_configs_rank_by_rating_whatever_their_scores(sweep):
    configs = sweep.configs
    assert list(configs["lr"]) == [0.3, 0.2, 0.1]
    assert configs["score"].is_monotonic_increasing
    assert list(configs["rating"]) == pytest.approx([410, 210, 10], abs=25)
    assert (configs["rating_low"] < configs["rating"]).all()
    assert (configs["rating"] < configs["rating_high"]).all()
    assert configs["rating"].equals(configs["objective"])
    assert (sweep.best["lr"], configs["tied_with_best"].any()) == (0.3, False)
    assert sweep.internal.runs_best_first()["rating"].iloc[0] == sweep.runs["rating"].max()
    assert packtune.probability_better(sweep, *configs["config_id"][:2]) == 1
    assert packtune.importances(sweep)["lr"] > 0.7


def test_every_format_gives_that_answer(sweep):
    for format in ("text", "markdown", "json"):
        report = render(sweep, format).decode()
        assert "Best: lr 0.3, a clear win. Its rating is 4" in report
        assert "Who beats whom" in report
    assert len(json.loads(render(sweep, "json"))["matches"]) == len(sweep.matches)
    assert render(sweep, "csv", "matches").count(b"\n") == len(sweep.matches) + 1
    assert "rating*" in sweep._repr_html_()


def test_the_matches_are_a_frame(sweep):
    matches = sweep.matches
    assert len(matches) == 9 * 8 / 2 + 9
    assert (matches[["wins", "draws", "losses"]].sum(axis=1) == matches["games"]).all()
    assert (matches["result"] - matches["expected"]).abs().max() < 0.2
    chance = matches[matches["opponent_run_id"] == "random"].set_index("run_id")
    assert chance["rating"].to_dict() == sweep.runs.set_index("run_id")["rating"].to_dict()
    assert set(chance["opponent_rating"]) == {0}


def test_any_other_sweep_has_no_matches_and_no_ratings(sweep, tmp_path):
    other = scripted(tmp_path, tiny(), lambda run: [1, 2])
    assert (len(other.matches), list(other.matches)) == (0, list(sweep.matches))
    assert "rating" not in {*other.runs, *other.configs}


def test_the_crosstable_has_what_was_seen_and_else_what_is_expected(tmp_path):
    spec = race({"lr": {"grid": [0.1 + step / 100 for step in range(20)]}})
    sweep = rated_sweep(tmp_path, spec, strength)
    table, ratings = crosstable(sweep.internal, 20), sweep.configs["rating"].to_numpy()
    among = table.results[:, :-1]
    assert np.array_equal(among, -among.T, equal_nan=True)
    assert np.isnan(among).sum() == 20
    (match,) = sweep.matches.query("opponent_run_id != 'random'")[:1].itertuples()
    ids = list(sweep.configs["config_id"])
    met = ids.index(match.config_id), ids.index(match.opponent_config_id)
    assert (table.results[met], table.games[met]) == (match.result, 200)
    row, column = np.argwhere((table.games[:, :-1] == 0) & ~np.isnan(among))[0]
    points = 1 / (1 + 10 ** ((ratings[column] - ratings[row]) / 400))
    assert table.cell(row, column) == f"({2 * points - 1:+.2f})"


@pytest.mark.parametrize("how", ["deleted", "flipped", "retrained", "foreign"])
def test_a_lost_or_stale_tournament_leaves_no_winner(copy, tmp_path, how):
    path = copy / "tournament.json"
    if how == "deleted":
        path.unlink()
    elif how == "flipped":
        path.write_bytes(path.read_bytes().replace(b'"random",1', b'"random",2', 1))
    elif how == "foreign":
        rated_sweep(tmp_path / "other", SPEC, strength)
        shutil.copy(tmp_path / "other" / "tournament.json", path)
    else:
        Folder(copy).write_record(scripted_record(prepare(SPEC).runs[0], [0, 0.123]))
    sweep = packtune.load(copy)
    assert (sweep.best, sweep.runs["rating"].count(), len(sweep.matches)) == (None, 0, 0)
    verdict = packtune.check(sweep)[0]
    assert (verdict.passed, "tournament.json is" in verdict.detail) == (False, True)


def test_a_sweep_without_its_tournament_yet_says_that_the_score_ranks(tmp_path):
    rated_sweep(tmp_path, SPEC, strength, complete=False)
    record = scripted_record(prepare(SPEC).runs[0], [0, 0.5])
    record.status = "running"
    Folder(tmp_path).write_record(record)
    sweep = packtune.load(tmp_path)
    report = render(sweep, "text").decode()
    assert "Best so far: lr 0.1. Its score is" in report
    assert "Until a tournament has rated the finished runs, configs rank by score" in report
    assert sweep.configs["rating"].isna().all()


def test_another_objective_is_honoured(tmp_path):
    sweep = rated_sweep(tmp_path, SPEC | {"search": {"objective": "score"}}, strength)
    assert (sweep.best["lr"], sweep.configs["rating"].is_monotonic_increasing) == (0.1, True)
    assert "The ranking follows score, and not the tournament" in render(sweep, "text").decode()


def test_finalists_rank_by_the_ratings_of_their_held_out_runs(tmp_path):
    def lucky(run):
        return strength(run) - 300 * (run.params.lr == 0.3 and run.seed > 3)

    spec = SPEC | {"checks": {"confirm_seeds": 3, "finalists": 2, "objective": 150}}
    sweep = rated_sweep(tmp_path, spec, lucky, held_out=(0.2, 0.3))
    assert list(sweep.configs["lr"]) == [0.2, 0.3, 0.1]
    assert list(sweep.configs["search_rank"]) == [2, 1, 3]
    assert list(sweep.configs["confirmed_rating"][:2]) == pytest.approx([210, 110], abs=25)
    assert "on 3 held-out seeds" in answer(sweep.internal)
    assert [each.passed for each in packtune.check(sweep)] == [True, True]


def test_a_broken_run_counts_as_random_play_and_a_pruned_config_has_no_rating(tmp_path):
    spec = SPEC | {"checks": {"allow_broken": 0.5}}
    pruned = [run for run in prepare(spec).runs if run.params.lr == 0.1]

    def curve(run):
        broke = (run.params.lr, run.seed) == (0.3, 1)
        return "diverged" if broke else "pruned" if run.params.lr == 0.1 else None

    rated_sweep(tmp_path, spec, strength, curve)
    for run in pruned:
        record = scripted_record(run, [0.99])
        record.status, record.pruned_at = "pruned", 1000
        Folder(tmp_path).write_record(record)
    sweep = packtune.load(tmp_path)
    assert list(sweep.configs["lr"]) == [0.3, 0.2, 0.1]
    expected = [(0 + 410 + 415) / 3, 210, np.nan]
    assert list(sweep.configs["rating"]) == pytest.approx(expected, abs=25, nan_ok=True)
    # A model takes a pruned run by the place of its score, here above all.
    results, positions = sweep.internal, {name: [0] for name in sweep.configs["config_id"]}
    found = results_of(results.spec, results.searched_runs, positions)
    assert {each.fitness for each in found if each.is_pruned} == {sweep.runs["rating"].max()}


def test_flat_scores_against_too_strong_an_opponent_still_leave_a_winner(tmp_path):
    def flat(run):
        return [-1.0] * 12

    assert rated_sweep(tmp_path / "a", SPEC, strength, flat).best["lr"] == 0.3
    assert rated_sweep(tmp_path / "b", SPEC, lambda run: 0, flat).best is None


def test_each_env_has_its_own_league_and_counts_alike(tmp_path):
    envs = [RACE, "tests.agent_envs:Duel"]

    def by_env(run):
        return strength(run) if run.env.reference == RACE else 100

    sweep = rated_sweep(tmp_path, race(RATES, seeds=3, env=envs), by_env)
    env_of = sweep.runs.set_index("run_id")["env"]
    among = sweep.matches.query("opponent_run_id != 'random'")
    assert among["opponent_run_id"].map(env_of).equals(among["env"])
    on_each = sweep.configs[[f"envs.{env}" for env in envs]]
    assert list(sweep.configs["rating"]) == pytest.approx(list(on_each.mean(axis=1)))
    assert "the mean of their rating over 2 envs" in render(sweep, "text").decode()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (race(LABELS), "only runs of the same game can meet"),
        (race(search={"direction": "min"}), "rating has only the direction max"),
        (race(search={"objective": ["score", "rating"]}), "name rating first"),
        (
            race(env="CartPole-v1", self_play=None, search={"objective": "rating"}),
            "needs self_play",
        ),
    ],
)
def test_a_ranking_that_no_tournament_can_give_is_refused(spec, message):
    with pytest.raises(packtune.BadInput, match=message):
        prepare(spec)


def test_searched_settings_of_the_env_meet_only_in_one_game(tmp_path):
    def rivals(name, **keys):
        sweep = rated_sweep(tmp_path / name, race(LABELS, seeds=2, **keys), lambda run: 100)
        among = sweep.matches.query("opponent_run_id != 'random'")
        return int((among["config_id"] != among["opponent_config_id"]).sum()), sweep

    assert rivals("together", **ONE_GAME)[0] == 4
    count, sweep = rivals("apart", search={"objective": "score"})
    assert (count, crosstable(sweep.internal, 2).cell(0, 1)) == (0, "-")


def test_folders_compare_their_winners_by_the_score_against_one_opponent(sweep, copy, tmp_path):
    frame = packtune.compare_sweeps([sweep, copy])
    assert list(frame["objective"]) == ["score"] * 2
    assert list(frame["value"]) == [sweep.best["score"]] * 2
    with pytest.raises(packtune.BadInput, match="only within its own tournament"):
        packtune.compare_sweeps([sweep, copy], objective="rating")
    other = SPEC | {"self_play": {"opponent": "tests.agents.made_up_games:take_one"}}
    with pytest.raises(packtune.BadInput, match=r"self_play\.opponent is 'random'"):
        packtune.compare_sweeps([sweep, rated_sweep(tmp_path / "other", other, strength)])


def test_searched_groups_and_pools_meet_and_read_back(tmp_path):
    groups = {"grid": ["shared", {"grid": ["a"], "second": ["b"]}]}
    spec = race({"agents": groups, "self_play.pool": {"grid": [0, 4]}})
    sweep = rated_sweep(tmp_path, spec, lambda run: 50 * run.params.self_play.pool)
    assert len(sweep.matches) == 6 + 4
    assert list(sweep.runs.groupby("agents").size()) == [2, 2]
    specs = ConfigSpecs(sweep.internal)
    for config_id in sweep.configs["config_id"]:
        assert [each.config_id for each in prepare(specs.of(config_id)).configs] == [config_id]
    assert len(pd.read_parquet(io.BytesIO(render(sweep, "parquet")))) == 4


@pytest.mark.slow
@pytest.mark.xdist_group("browser")
@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
def test_the_page_shows_who_beats_whom(tmp_path):
    hostile = "<b>x</b>%{z}</script><img src=x onerror=console.error(1)>"
    params = {"env_config.label": {"grid": ["", hostile]}}
    params |= {"lr": {"grid": [0.1 + step / 50 for step in range(11)]}}
    sweep = rated_sweep(tmp_path / "sweep", race(params, **ONE_GAME), strength)
    (path := tmp_path / "report.html").write_bytes(render(sweep, "html"))
    table = crosstable(sweep.internal, 20)
    cells = [table.cell(row, column) for row in range(20) for column in range(21)]
    with chromium() as browser:
        page = opened(browser, path, DESKTOP)
        shown = page.locator("#games .heatmap-label text").all_text_contents()
        assert sorted(filter(None, shown)) == sorted(each for each in cells if each != "-")
        assert {each[0] for each in shown if each} >= set("(+-")
        ticks = page.locator("#games .ytick text").all_text_contents()
        assert (len(ticks), ticks[0][:3]) == (20, "1. ")
        row = sweep.configs["env_config.label"].tolist().index(hostile)
        chart = page.locator("#games .js-plotly-plot")
        chart.evaluate("(each, y) => Plotly.Fx.hover(each, {xval: 20, yval: y})", row)
        hint = page.locator("#games .hovertext").text_content()
        assert ("<b>x</b>" in hint, "against random play" in hint) == (True, True)
        assert hint.endswith("over 200 games")
        page.set_viewport_size(PHONE)
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
        assert (page.locator("img[src=x]").count(), page.errors) == (0, [])
