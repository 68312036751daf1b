"""A trial prunes a run that misses a cutoff, and leaves the others as they were."""

import math

import pytest

from packtune.worker.jobs import Cutoffs
from tests.helpers import fingerprints, tiny, train

SPEC = tiny(seeds=4, stop={"steps": 1000}, final_evaluation={"episodes": 2})


@pytest.mark.parametrize(
    ("before", "steps", "value", "missed"),
    [
        (0, 99, 0, 0),
        (0, 100, 0, 100),
        (0, 100, 5, 0),
        (100, 150, 0, 0),
        (150, 260, 6, 200),
        (50, 260, 0, 200),
        (0, 100, math.nan, 0),
    ],
)
def test_a_bar_counts_only_in_the_iteration_that_passes_it(before, steps, value, missed):
    assert Cutoffs("score", 1, ((100, 5), (200, 7))).missed_at(before, steps, value) == missed
    assert Cutoffs("loss", -1, ((100, 5), (200, 7))).missed_at(before, steps, -value) == missed


def test_the_laggards_of_a_stack_end_at_the_bar_and_the_rest_keep_their_bits(tmp_path):
    whole = train(SPEC, tmp_path / "whole")
    there = whole.history[whole.history["steps"] >= 400].groupby("run_id").first()
    bar = there["score"].median()
    cut = train(SPEC, tmp_path / "cut", cutoffs=Cutoffs("score", 1, ((400, bar),)))
    runs, behind = cut.runs.set_index("run_id"), there.index[there["score"] < bar]
    assert 0 < len(behind) < 4
    assert set(runs.index[runs["status"] == "pruned"]) == set(behind)
    assert (runs["pruned_at"][behind] == 400).all()
    assert (runs["steps"][behind] == there["steps"][behind]).all()
    assert runs["evaluation.score"].isna().equals(runs["status"] == "pruned")
    assert len(fingerprints(cut).items() & fingerprints(whole).items()) == 4 - len(behind)
    assert len(list((tmp_path / "cut" / "checkpoints").iterdir())) == 4 - len(behind)


def test_a_run_that_has_finished_is_not_pruned(tmp_path):
    sweep = train(SPEC, tmp_path, cutoffs=Cutoffs("score", 1, ((1000, 1e9),)))
    assert (sweep.runs["status"] == "finished").all()
