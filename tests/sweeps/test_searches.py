"""The search's decisions, with made-up learning curves in place of trials."""

import math
import random

import pytest

import analysis
from packtune.errors import BadInput
from packtune.store.decisions import read_batches
from packtune.store.folder import Folder
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.resume.compatibility import refuse_contradictions
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.searches.studies import ConfigResult, as_trials
from packtune.sweeps.stages import Stages
from tests.helpers import scripted_record, tiny, write_manifest

SPACE = {"lr": {"loguniform": [1e-6, 1]}, "gamma": {"one_minus_loguniform": [0.5, 0.999]}}
THIRDS = {"factor": 3, "rungs": 2}


def searching(params=SPACE, seeds=2, checks=None, **search):
    search = {"method": "optuna", "samples": 12, "batch": 6} | search
    return tiny(params, seeds=seeds, stop={"steps": 9000}, search=search, checks=checks)


def quality(run):
    return -abs(math.log10(run.params.lr) + 3) + run.seed % 7 / 100


def play(spec, out, order=0, jobs_before_crash=math.inf, quality=quality):
    """Answer the agenda's jobs one at a time, in a shuffled order. -> the sweep and the jobs."""
    prepared, folder = prepare(spec), Folder(out)
    write_manifest(out, prepared)
    ledger, shuffle, waiting, done = Ledger(folder, prepared.spec), random.Random(order), [], []
    stages = Stages(prepared, ledger)
    while len(done) < jobs_before_crash:
        waiting += stages.next_jobs({job.run.key for job in waiting})
        if not waiting:
            break
        done.append(job := waiting.pop(shuffle.randrange(len(waiting))))
        value = "skipped" if job.run.config.refusals else quality(job.run)
        iterations = math.ceil((job.pause_at or job.stop.steps) / 1000)
        record = scripted_record(job.run, value if isinstance(value, str) else [value] * iterations)
        record.status = "running" if job.pause_at and not record.error else record.status
        folder.write_record(record)
        ledger.refresh(job.run)
    return analysis.load(out), done


@pytest.mark.parametrize("overlap", [False, True])
def test_the_order_of_results_and_a_crash_change_nothing(tmp_path, overlap):
    spec = searching(samples=18, halving=THIRDS, overlap=overlap, checks={"confirm_seeds": 2})
    calm, jobs = play(spec, tmp_path / "calm")
    _, before = play(spec, tmp_path / "crashed", order=1, jobs_before_crash=27)
    resumed, after = play(spec, tmp_path / "crashed", order=2)
    assert resumed.configs.equals(calm.configs)
    assert len(before + after) == len(jobs) == len({(job.run.key, job.pause_at) for job in jobs})
    assert not play(spec, tmp_path / "calm")[1], "nothing is trained twice"
    other, _ = play(searching(seed=1), tmp_path / "other")
    assert not set(other.configs["config_id"]) & set(calm.configs["config_id"])


def test_halving_prunes_whole_configs_and_keeps_the_best(tmp_path):
    sweep, _ = play(searching(samples=9, batch=9, halving=THIRDS), tmp_path)
    assert list(sweep.configs["steps"]) == [9000] + [3000] * 2 + [1000] * 6
    assert list(sweep.configs["status"]) == ["finished"] + ["pruned"] * 8
    assert sweep.configs["score"].is_monotonic_decreasing
    assert (sweep.runs.groupby("config_id")["status"].nunique() == 1).all()


def test_a_config_that_has_finished_no_episode_yet_is_not_pruned(tmp_path):
    def late(run):
        return None if run.params.lr == 0.5 else run.params.lr

    spec = searching({"lr": {"choice": [0.1, 0.2, 0.3, 0.5]}}, halving=True)
    configs = play(spec, tmp_path, quality=late)[0].configs
    assert set(configs["lr"][configs["status"] == "finished"]) == {0.3, 0.5}


@pytest.mark.slow
def test_tpe_closes_in_on_the_optimum(tmp_path):
    def late_distance(sampler):
        play(searching(seeds=1, samples=48, sampler=sampler), tmp_path / sampler)
        late = [
            b.values.values() for b in list(read_batches(Folder(tmp_path / sampler)).values())[4:]
        ]
        return -sum(map(sum, late)) / 24

    assert late_distance("tpe") < 0.7 * late_distance("random")


@pytest.mark.slow
def test_the_gp_sampler_is_seeded_too(tmp_path):
    spec = searching(seeds=1, samples=4, batch=3, sampler="gp")
    first, second = (play(spec, tmp_path / name)[0].configs for name in "ab")
    assert len(first) == 4
    assert first.equals(second)


def test_optuna_is_told_one_value_a_config_and_none_for_one_that_broke(tmp_path):
    def flaky(run):
        return "diverged" if run.params.lr > 0.5 and run.seed == 2 else run.params.lr

    play(searching({"lr": {"choice": [0.25, 0.5, 0.75]}}), tmp_path, quality=flaky)
    (batch,) = read_batches(Folder(tmp_path)).values()
    assert set(batch.values.values()) == {0.25, 0.5, None}


def test_conditions_grids_exclusions_and_the_end_of_a_small_space(tmp_path):
    params = {
        "use_kl_loss": {"choice": [True, False]},
        "kl_coeff": {"choice": [0.5, 1.0]},
        "minibatch_size": {"pow2": [64, 256]},
        "num_epochs": {"grid": [1, 2]},
    }
    spec = searching(params, seeds=1, samples=100) | {"exclude": [{"kl_coeff": 1, "num_epochs": 2}]}
    sweep, jobs = play(spec, tmp_path)
    assert len(jobs) == len(sweep.configs) == 3 * (3 * 2 - 1)
    assert (sweep.configs["status"] == "skipped").sum() == 5

    config = next(job.run.config for job in jobs if not job.run.params.use_kl_loss)
    (trial,) = as_trials(
        prepare(spec).spec,
        [ConfigResult(config.config_id, config.params.as_dict(), {"kl_coeff": 0.5}, 1.0)],
    )
    assert set(trial.params) == {"use_kl_loss", "log2 minibatch_size", "num_epochs"}


def test_only_the_finalists_are_confirmed_on_seeds_that_the_search_never_saw(tmp_path):
    sweep, _ = play(searching(checks={"confirm_seeds": 3, "finalists": 2}), tmp_path)
    held_out = sweep.runs[sweep.runs["held_out"]]
    assert (len(held_out), set(held_out["seed"]) & {1, 2}) == (6, set())
    assert set(held_out["config_id"]) == set(sweep.configs["config_id"][:2])
    assert list(sweep.configs["confirmed_score"].notna()) == [True] * 2 + [False] * 10


def test_a_search_can_gain_samples_seeds_and_steps_but_not_another_space(tmp_path):
    first, _ = play(searching(halving=THIRDS), tmp_path)

    def check(spec):
        prepared, folder = prepare(spec), Folder(tmp_path)
        refuse_contradictions(folder.require_manifest(), Ledger(folder, prepared.spec), prepared)

    for changed in (
        searching(),
        searching(SPACE | {"lr": {"loguniform": [1e-7, 1]}}, halving=THIRDS),
    ):
        with pytest.raises(BadInput, match="contradicts"):
            check(changed)
    check(more := searching(seeds=3, samples=18, halving=THIRDS) | {"stop": {"steps": 18_000}})
    configs = play(more, tmp_path)[0].configs.set_index("config_id")
    assert (len(configs), set(configs["seeds"])) == (18, {3})
    assert list(configs["status"][first.configs["config_id"]]) == list(first.configs["status"])
    assert set(configs["steps"][configs["status"] == "finished"]) == {18_000}


def test_a_stop_may_tighten_until_a_run_is_past_it_and_held_out_runs_must_stay(tmp_path):
    spec = tiny(stop={"steps": 3000}, checks={"confirm_seeds": 2})
    play(spec, tmp_path)
    play(spec | {"stop": {"steps": 10**8}}, tmp_path, jobs_before_crash=0)

    def check(*overrides):
        prepared, folder = prepare(spec, overrides), Folder(tmp_path)
        refuse_contradictions(folder.require_manifest(), Ledger(folder, prepared.spec), prepared)

    check()
    with pytest.raises(BadInput, match="is past that, at 3,000 steps"):
        check("stop.steps=2000")
    with pytest.raises(BadInput, match="confirm_seeds: was 2, now 1"):
        check("checks.confirm_seeds=1")


def test_configs_that_tie_at_a_rung_all_go_on_and_the_next_rung_decides(tmp_path):
    """As on a sparse reward: all but one score 0 at first."""

    def sparse(run):
        record = Folder(tmp_path).record(run.key)
        return run.params.lr if record or run.params.lr == 0.1 else 0

    rates = {"lr": {"choice": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]}}
    sweep, jobs = play(searching(rates, halving=THIRDS), tmp_path, quality=sparse)
    assert list(sweep.configs["steps"]) == [9000] * 2 + [3000] * 4
    assert list(sweep.configs["lr"][:2]) == [0.6, 0.5]
    notes = {note for job in jobs for note in job.notes}
    assert notes == {"not pruned at 1,000 steps, since it tied with a config that went on"}
