"""The front of two objectives, and the cheapest config that is as good as the best."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packtune
from packtune.analysis.objectives.fitness import config_fitness
from packtune.analysis.objectives.registry import second_objective_of
from packtune.analysis.ranking.front import undominated
from packtune.analysis.report.front import alternative
from packtune.analysis.report.page.figures import CHARTS
from packtune.analysis.report.remarks import remarks
from packtune.analysis.results.alternatives import usual_margin
from packtune.store.folder import Folder
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.resume.ledger import Ledger
from tests.helpers import render, scripted_record, tiny, write_manifest

BY_COST = {"objective": ["score", "cost"]}
TOLLS = "tests.metric_envs:Tolls"


def around(value, spread=1):
    return [value - spread, value, value + spread]


def sweep_of(out, ends, search=BY_COST, held_out=None, change=None, **keys):
    """`ends` has each seed's last score or its status, by `num_epochs`, with which cost rises.

    Every curve starts at 0. `change(run, record)` may alter a record before it is stored.
    """
    held_out, seeds = held_out or {}, len(next(iter(ends.values())))
    checks = {"confirm_seeds": 3, "finalists": len(held_out)} if held_out else {}
    keys = {"seeds": seeds, "stop": {"steps": 2000}, "checks": checks, "search": search} | keys
    params = {"num_epochs": {"grid": list(ends)}, "fcnet_hiddens": [256, 256]}
    write_manifest(out, prepared := prepare(tiny(params, **keys)))
    for config in prepared.configs:
        epochs, spec = config.params.num_epochs, prepared.spec
        values = [*ends[epochs], *held_out.get(epochs, ())]
        for seed, end in zip([*spec.seeds, *spec.held_out_seeds], values, strict=False):
            for run in config.runs([seed]):
                record = scripted_record(run, end if isinstance(end, str) else [0, end])
                Folder(out).write_record(change(run, record) if change else record)
    return packtune.load(out)


def front_of(sweep):
    return sorted(sweep.configs["num_epochs"][sweep.configs["on_front"]])


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), max_size=12))
def test_a_point_is_on_the_front_unless_another_beats_it(points):
    expected = [not any(q != p and q[0] >= p[0] and q[1] >= p[1] for q in points) for p in points]
    assert list(undominated(*np.array(points, float).reshape(-1, 2).T)) == expected


def test_every_format_has_the_front_and_the_cheapest_config_that_is_as_good(tmp_path):
    ends = {1: around(50), 2: around(99), 4: around(90), 64: around(100), 128: around(80)}
    sweep = sweep_of(tmp_path, ends)
    assert (front_of(sweep), sweep.best["num_epochs"]) == ([1, 2, 64], 64)
    row = sweep.cheapest_as_good()
    # Each mean has a variance of 1/3, and t is 2.179 at 2 * (2 + 4 borrowed) degrees of freedom.
    gap = row[["gives_up", "gives_up_low", "gives_up_high"]].tolist()
    assert (row["num_epochs"], gap) == (2, pytest.approx([1, -0.779, 2.779], abs=1e-3))
    assert [sweep.cheapest_as_good(each)["num_epochs"] for each in (2, 60)] == [64, 1]
    line = "The cheapest config that is as good as the best, to within 5, is rank 2"
    pages = [render(sweep, each).decode() for each in ("table", "markdown", "json")]
    for text in [*pages, sweep._repr_html_()]:
        assert line in text
        assert "gives up 1 in score (95% interval -0.779 to 2.779)" in text
        assert "cost, in modelled seconds" in text
    assert [row[0] for row in json.loads(pages[2])["tables"]["The front"]] == [
        "rank",
        "1",
        "2",
        "5",
    ]
    assert b",on_front" in render(sweep, "csv")
    (chart,) = CHARTS["front"].figures(sweep.internal)
    assert [list(each["y"]) for each in chart["data"]] == [[90, 80], [50, 99, 100], [100], [99]]
    with pytest.raises(packtune.BadInput, match="within: expected a number"):
        sweep.cheapest_as_good(-1)


@pytest.mark.parametrize(
    ("ends", "words"),
    [
        ({1: [99.9], 64: [100]}, "With 1 seed that cannot be told from noise"),
        ({1: around(99, 30), 64: around(100, 30)}, "More seeds would tell"),
        ({1: around(70, 30), 64: around(100, 30)}, "It gives up 30 in score (95% interval -"),
        ({1: around(70), 2: around(90), 64: around(100)}, "The nearest is rank 2"),
        ({1: around(100), 64: around(99)}, "No sound config that trained as far as the best is"),
    ],
)
def test_a_lack_of_evidence_does_not_make_a_config_as_good(tmp_path, ends, words):
    sweep = sweep_of(tmp_path, ends)
    assert sweep.cheapest_as_good()["config_id"] == sweep.best["config_id"]
    assert (line := alternative(sweep.internal)).startswith("No ")
    assert words in line


def test_at_a_ceiling_the_cheaper_config_is_as_good_and_alone_on_the_front(tmp_path):
    def sooner_if_dear(run, record):
        record.history["score"][0] = run.params.num_epochs
        return record

    ends = {1: [500] * 3, 2: around(300, 150), 64: [500] * 3}
    sweep = sweep_of(tmp_path, ends, change=sooner_if_dear)
    assert (sweep.best["num_epochs"], front_of(sweep)) == (64, [1])
    assert alternative(sweep.internal).endswith("It ties with the best in score on every seed.")


@pytest.mark.parametrize(("start", "margin"), [(0, 5), (-1e6, 10), (99, 0.1)])
def test_the_margin_follows_the_winners_gain_up_to_a_tenth_of_its_value(tmp_path, start, margin):
    def starting(_, record):
        record.history["score"][0] = start
        return record

    sweep = sweep_of(tmp_path, {1: around(96), 64: around(100)}, change=starting)
    assert usual_margin(sweep.internal) == margin


@pytest.mark.parametrize(
    ("ends", "is_named"),
    [
        ({1: around(99), 64: around(100)}, True),
        ({1: around(50), 60: around(99), 64: around(100)}, False),
        ({1: [99], 64: [100]}, False),
    ],
)
def test_with_one_objective_only_a_much_cheaper_config_is_pointed_out(tmp_path, ends, is_named):
    sweep = sweep_of(tmp_path, ends, search={})
    assert (b"as good as the best" in render(sweep, "table")) == is_named
    assert "on_front" not in sweep.configs


def test_a_pruned_paused_or_broken_config_is_not_on_the_front(tmp_path):
    facts = {1: {"status": "pruned", "pruned_at": 2000}, 2: {"status": "paused"}}
    facts[3] = {"status": "running"}
    ends = {epochs: around(200) for epochs in facts}
    ends |= {4: [200, 200, "diverged"], 8: around(10), 64: around(100)}
    sweep = sweep_of(
        tmp_path, ends, change=lambda run, r: replace(r, **facts.get(run.params.num_epochs, {}))
    )
    assert front_of(sweep) == [8, 64]


def test_held_out_seeds_count_only_against_held_out_seeds(tmp_path):
    ends = {1: around(100), 2: around(109), 64: around(110)}
    sweep = sweep_of(tmp_path / "a", ends, held_out={2: around(80), 64: around(100)})
    assert (front_of(sweep), sweep.cheapest_as_good()["num_epochs"]) == ([1, 2, 64], 64)
    assert sweep.cheapest_as_good(15)["gives_up"] == 10
    sweep = sweep_of(tmp_path / "b", ends, held_out={2: around(99), 64: around(100)})
    assert "gives up 1 in score on 3 held-out seeds" in alternative(sweep.internal)


def test_extending_some_configs_leaves_the_front_at_the_specs_budget(tmp_path):
    def extended(run, record):
        if run.params.num_epochs > 1:
            return record
        return replace(scripted_record(run, [0, 50, 900 + run.seed]), extended_to=3000)

    sweep = sweep_of(tmp_path, {1: around(50), 2: around(60), 4: around(55)}, change=extended)
    assert (sweep.best["num_epochs"], front_of(sweep)) == (1, [1, 2])
    assert any(line.endswith("at the spec's budget.") for line in remarks(sweep.internal))


def test_a_metric_gives_the_front_in_its_own_direction(tmp_path):
    def with_metric(run, record):
        if (epochs := run.params.num_epochs) < 4:
            record.history["metrics.cost"] = [9, {1: 5, 2: 3, 3: 4}[epochs]]
        return record

    ends = {1: around(100), 2: around(99), 3: around(50), 4: around(99.5)}
    search = {"objective": ["score", "metrics.cost"], "direction": ["max", "min"]}
    sweep = sweep_of(tmp_path / "a", ends, search, change=with_metric, env=TOLLS)
    assert front_of(sweep) == [1, 2]
    assert "num_epochs 2), with 3 against 5. It gives up 1" in alternative(sweep.internal)
    assert "The front leaves out 1 config without metrics.cost." in remarks(sweep.internal)
    search["direction"] = None
    assert front_of(sweep_of(tmp_path / "b", ends, search, change=with_metric, env=TOLLS)) == [1]


def test_over_several_envs_cost_stays_in_seconds_also_for_a_search(tmp_path):
    ends = {1: around(99), 2: around(50), 64: around(100)}
    sweep = sweep_of(tmp_path, ends, env=["CartPole-v1", "Acrobot-v1"])
    assert (front_of(sweep), sweep.cheapest_as_good()["num_epochs"]) == ([1, 64], 1)
    spec, runs = (prepared := prepare(sweep.spec)).spec, prepared.runs
    columns = Ledger(Folder(tmp_path), spec).columns(runs)
    costs = sweep.configs.set_index("config_id")["cost"]
    assert config_fitness(spec, columns, second_objective_of(spec)) == pytest.approx(dict(-costs))


@pytest.mark.parametrize("ends", [{1: ["failed"], 2: ["failed"]}, {1: [5]}])
def test_a_sweep_with_no_choice_to_make_still_reports(tmp_path, ends):
    sweep = sweep_of(tmp_path, ends)
    assert alternative(sweep.internal) is None
    assert render(sweep, "table")
    assert (sweep.cheapest_as_good() is None) == (sweep.best is None) == (not front_of(sweep))


@pytest.mark.long
@pytest.mark.usefixtures("without_ray")
def test_a_finished_sweep_gains_a_second_objective_without_training(tmp_path):
    spec, out = tiny({"num_epochs": {"grid": [1, 2]}}, env=TOLLS), tmp_path / "out"
    before = packtune.run(spec, out)
    with pytest.raises(packtune.BadInput, match=r"evaluation.cost can be measured now"):
        packtune.run(spec, out, overrides=["search.objective=[score,metrics.cost]"])
    for second in ("cost", "evaluation.cost"):
        sweep = packtune.run(spec, out, overrides=[f"search.objective=[score,{second}]"])
        assert sweep.runs["seconds"].equals(before.runs["seconds"])
        assert front_of(sweep) == ([1] if second == "cost" else [1, 2])
    packtune.export(out, tmp_path / "best", config_id=sweep.configs["config_id"][0], onnx=False)
    assert prepare(tmp_path / "best" / "spec.yaml").spec.second_objective == "evaluation.cost"
