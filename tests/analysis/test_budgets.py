"""Configs are compared on equal budgets, or the report says that they were not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import analysis
import packtune
from packtune.analysis.measures import cut_at
from packtune.analysis.report.remarks import remarks
from packtune.store.decisions import read_batches
from packtune.store.folder import Folder
from packtune.store.runs.records import RunRecord
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import probe, render, scripted_record, tiny, write_manifest

BATCHES = {"train_batch_size": {"grid": [100, 900]}}


def sweep_of(out, spec, score_at):
    write_manifest(out, prepared := prepare(spec))
    for run in prepared.runs:
        record, batch = RunRecord.of(run, status="finished"), run.params.train_batch_size
        for steps in range(batch, prepared.spec.stop.steps + batch, batch):
            row = {"iteration": steps // batch, "steps": steps, "seconds": 1, "episodes": steps}
            row |= {"score": score_at(batch, steps), "fingerprint": ""}
            record.extend({column: [value] for column, value in row.items()})
        Folder(out).write_record(record)
    return analysis.load(out)


def slower_with_large_batches(batch, steps):
    return steps * (1 if batch == 100 else 0.8)


@pytest.mark.parametrize("objective", ["score", "auc", "steps_to_target"])
def test_a_large_batch_does_not_win_by_its_overshoot(tmp_path, objective):
    keys = {"stop": {"steps": 1000}, "search": {"objective": objective}, "checks": {"reward": 1200}}
    sweep = sweep_of(tmp_path, tiny(BATCHES, **keys), slower_with_large_batches)
    assert sorted(sweep.runs["score"]) == [1000, 1440]
    configs = sweep.configs.set_index("train_batch_size")
    assert configs.loc[900, ["score", "steps", "reached"]].tolist() == pytest.approx([800, 1000, 0])
    assert configs.loc[900, "auc"] == pytest.approx(0.9 * 720 + 0.1 * 800)
    assert configs.index[0] == 100 or objective == "auc"
    assert analysis.check(sweep)[1].outcome == "fail"
    assert "scores are read at 1,000 steps" in " ".join(remarks(sweep.internal))


def test_with_one_batch_size_a_run_counts_to_its_end(tmp_path):
    spec = tiny({"train_batch_size": 900, "lr": {"grid": [0.1, 0.2]}}, stop={"steps": 1000})
    sweep = sweep_of(tmp_path, spec, slower_with_large_batches)
    assert list(sweep.configs["score"]) == [1440, 1440]
    assert "scores are read" not in " ".join(remarks(sweep.internal))


@given(st.lists(st.integers(1, 50), min_size=1, max_size=8), st.integers(1, 300))
def test_a_cut_curve_ends_at_the_step_on_the_same_line(batches, step):
    steps = np.cumsum(batches, dtype=float)
    cut = cut_at(np.array([steps, steps / 2, 3 * steps - 7, steps]), step)
    end = min(step, steps[-1])
    assert list(cut[0]) == [*steps[steps < end], end]
    assert cut[1:3, -1] == pytest.approx([end / 2, 3 * max(end, steps[0]) - 7])


@pytest.mark.usefixtures("without_ray")
def test_a_search_prunes_and_scores_at_the_same_step(tmp_path):
    """The env pays its own age, whatever the policy does. So the two tie at the rung."""
    params = {"lr": {"loguniform": [1e-4, 1e-3]}, "train_batch_size": {"grid": [64, 448]}}
    search = {"method": "optuna", "samples": 1, "halving": {"factor": 2}}
    spec = tiny(params, env=probe("Ageing"), search=search, stop={"steps": 1000, "window": 4})
    sweep = packtune.run(spec, tmp_path)
    (batch,) = read_batches(Folder(tmp_path)).values()
    assert (list(batch.tied.values()), batch.pruned) == ([500], {})
    assert list(batch.values.values()) == list(sweep.configs["score"]) == pytest.approx([250, 250])


@pytest.mark.parametrize(("stacks", "has_winner"), [((4, 4), True), ((1, 4), False)])
def test_no_config_wins_by_a_larger_share_of_a_time_budget(tmp_path, stacks, has_winner):
    spec = tiny({"lr": {"grid": [0.1, 0.2]}}, stop={"seconds": 3, "steps": 10**6})
    write_manifest(tmp_path, prepared := prepare(spec))
    for run, stack, length in zip(prepared.runs, stacks, (6, 3), strict=True):
        record = scripted_record(run, range(length))
        record.trial_seconds /= stack
        Folder(tmp_path).write_record(record)
    sweep = analysis.load(tmp_path)
    assert (sweep.best is not None) == has_winner
    assert has_winner or b"stop.seconds ended stacks of different sizes" in render(sweep, "table")


@pytest.mark.parametrize(
    ("params", "steps", "scores"),
    [
        ({"lr": {"grid": [0.1, 0.2]}}, [3000, 3000], [30, 40]),
        ({"PPO.lr": {"grid": [0.1, 0.2]}}, [3000, 3000], [30, 40]),
        ({"num_epochs": {"grid": [1, 2]}}, [6000, 3000], [60, 40]),
    ],
)
def test_more_steps_in_equal_time_count_only_for_a_faster_config(tmp_path, params, steps, scores):
    write_manifest(tmp_path, prepared := prepare(tiny(params, stop={"seconds": 3})))
    curves = ([10, 20, 30, 40, 50, 60], [20, 30, 40])
    for run, curve in zip(prepared.runs, curves, strict=True):
        record = scripted_record(run, curve)
        record.history["seconds"] = [3 * n / len(curve) for n in record.history["seconds"]]
        record.trial_seconds = record.seconds = 3
        Folder(tmp_path).write_record(record)
    sweep = analysis.load(tmp_path)
    configs = sweep.configs.set_index("config_id").loc[[r.config.config_id for r in prepared.runs]]
    assert (configs["steps"].tolist(), configs["score"].tolist()) == (steps, scores)
    assert sweep.best["score"] == max(scores)
    assert ("load gave" in " ".join(remarks(sweep.internal))) == (steps[0] == steps[1])
