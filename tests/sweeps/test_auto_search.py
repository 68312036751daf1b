"""The decisions of `method: auto`, with made-up learning curves in place of trials."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pytest

import packtune
from packtune.analysis.model.beliefs import coordinates_of, geometry_of
from packtune.analysis.report.answer import answer
from packtune.errors import BadInput
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.store.decisions import Round
from packtune.store.folder import Folder
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.resume.compatibility import refuse_contradictions
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.searches.auto.cutoffs import heights
from tests.helpers import scripted_record
from tests.sweeps.made_up_search import SPACE, begin, near, noise, play, rising, searching


def keys(jobs):
    return [job.run.key for job in jobs]


def rounds(out):
    return [vars(each) for each in Round.read_all(Folder(out))][::-1]


def test_the_order_of_results_and_a_crash_change_nothing(tmp_path):
    spec = searching(samples=20, checks={"confirm_seeds": 3})
    calm, jobs = play(spec, tmp_path / "calm")
    _, before = play(spec, tmp_path / "crashed", order=1, jobs_before_crash=13)
    resumed, after = play(spec, tmp_path / "crashed", order=2)
    assert resumed.configs.equals(calm.configs)
    assert rounds(tmp_path / "crashed") == rounds(tmp_path / "calm")
    assert sorted(keys(before + after)) == sorted(set(keys(jobs)))
    assert not play(spec, tmp_path / "calm")[1], "nothing is trained twice"
    other, _ = play(searching(samples=8, seed=1), tmp_path / "other")
    shared = set(other.configs["config_id"]) & set(calm.configs["config_id"])
    assert len(shared) == 4, "the preset and the probes"


@pytest.mark.parametrize(("budget", "low", "high"), [("samples", 10, 19), ("steps", 80e3, 150e3)])
def test_a_budget_only_decides_where_the_sequence_ends(tmp_path, budget, low, high):
    whole, jobs = play(searching(**{budget: high}), tmp_path / "whole")
    short, first = play(searching(**{budget: low}), tmp_path / "raised", order=3)
    assert sorted(keys(first)) == sorted(keys(jobs[: len(first)]))
    raised, _ = play(searching(**{budget: high}), tmp_path / "raised", order=4)
    assert raised.configs.equals(whole.configs)
    for sweep, most in ((short, low), (whole, high)):
        if budget == "samples":
            assert len(sweep.configs) == most
        else:
            assert most - 8000 < sweep.runs["steps"].sum() <= most


def test_a_budget_of_steps_ends_though_every_run_fails(tmp_path):
    _, jobs = play(searching(steps=32_000), tmp_path, lambda run: "failed", jobs_before_crash=20)
    assert len(jobs) == 4


def test_seeds_may_be_added_in_any_place(tmp_path):
    play(searching(samples=16, seeds=[7]), tmp_path)
    sweep, _ = play(searching(samples=32, seeds=[1, 7, 9]), tmp_path)
    assert sweep.complete
    assert sweep.configs["seeds"].max() > 1


def test_a_null_option_is_ranked_as_itself(tmp_path):
    spec = searching({"grad_clip": {"choice": [None, 0.5, 40]}}, samples=3)
    sweep, _ = play(spec, tmp_path, lambda run: {None: 9, 0.5: 1, 40: 5}[run.params.grad_clip])
    assert list(sweep.configs["score"]) == [9, 5, 1]


@pytest.mark.parametrize(("grid", "baseline"), [([1, 30], 30), ([1, 2], None)])
def test_with_a_grid_only_the_presets_own_value_counts_as_the_preset(tmp_path, grid, baseline):
    spec = searching(SPACE | {"num_epochs": {"grid": grid}}, samples=2)
    sweep, _ = play(spec, tmp_path)
    guess, epochs = (
        sweep.internal.spec.first_guess,
        sweep.configs.set_index("config_id")["num_epochs"],
    )
    assert (epochs[guess.baseline] if guess.is_preset else None) == baseline


def test_a_leaders_unfinished_further_seed_is_kept_and_counts_for_nothing(tmp_path):
    before, jobs = play(searching(samples=24), tmp_path)
    run = next(job.run for job in jobs if job.run.seed == 2)
    folder = Folder(tmp_path)
    folder.write_record(replace(scripted_record(run, [-100]), status="paused"))
    after = packtune.load(tmp_path)
    was, now = (
        each.configs.set_index("config_id").loc[run.config.config_id] for each in (before, after)
    )
    assert (now["status"], now["seeds"]) == ("finished", was["seeds"] - 1)
    assert now["score"] > 8
    assert now["predicted"] > 8


def test_a_penalty_for_missing_a_target_is_not_given_as_a_gain(tmp_path):
    spec = searching(samples=12, checks={"confirm_seeds": 3, "finalists": 1})
    spec["stop"] |= {"reward": 8.8}
    line = answer(play(spec, tmp_path, lambda run: [near(0.03)(run)] * 8)[0].internal)
    assert "For the defaults: no seed reaches 8.8." in line
    assert "gain" not in line


def test_a_lost_round_is_decided_again_from_the_records(tmp_path):
    spec = searching(samples=20)
    before, _ = play(spec, tmp_path)
    stored = rounds(tmp_path)
    for index in (0, 3):
        (tmp_path / "search" / f"round-{index:05}.json").unlink()
    assert len(begin(spec, tmp_path)[0].repairs) == 2
    after, jobs = play(spec, tmp_path)
    assert not jobs
    assert rounds(tmp_path) == stored
    assert after.configs.equals(before.configs)


def test_two_rounds_are_under_way_and_the_next_waits_only_for_the_older(tmp_path):
    stages, _, _ = begin(searching(samples=40), tmp_path / "start")
    first = stages.next_jobs(set())
    second = stages.next_jobs(set(keys(first)))
    assert (len(first), len(second)) == (4, 4)
    assert not stages.next_jobs(set(keys(first + second)))
    play(searching(samples=40), tmp_path / "on", jobs_before_crash=5)
    assert len(rounds(tmp_path / "on")) == 3


def test_it_begins_at_the_preset_and_finds_an_optimum_far_from_it(tmp_path):
    sweep, jobs = play(searching(samples=28), tmp_path, near(0.03))
    assert (jobs[0].run.params.lr, jobs[0].run.params.gamma) == (5e-5, 0.99)
    assert 0.01 < sweep.best["lr"] < 0.1
    late = [abs(math.log10(job.run.params.lr / 0.03)) for job in jobs[16:]]
    assert np.median(late) < 0.5, "a random draw lies 1.5 decades away"


def test_a_batch_pulls_as_its_algorithm_uses_it_and_a_scripts_names_mean_nothing():
    def pulls(spec):
        spec = prepare(spec).spec
        rows = geometry_of(spec, None).directions.T.tolist()
        return dict(zip(coordinates_of(spec).axes, rows, strict=True))

    params = SPACE | {"train_batch_size": {"pow2": [64, 256]}}
    common = {"lr": [0, 1, 0], "gamma": [0, 0, 1]}
    spec = {"env": "CartPole-v1", "preset": "fast", "params": params}
    spec |= {"search": {"samples": 4}, "stop": {"steps": 5000}}
    for algorithm, pull in (("PPO", -1), ("DQN", 1), (["PPO", "DQN"], 0)):
        found = pulls(spec | {"algorithm": {"grid": algorithm} if not pull else algorithm})
        assert found.pop("algorithm", [0, 0, 0]) == [0, 0, 0]
        assert found == common | {"train_batch_size": [pull, 0, 0]}
    script = {"command": ["python", "-c", "pass", "{lr}", "{gamma}", "{seed}"], "score": "value"}
    assert not np.any(
        list(pulls({"script": script, "params": SPACE, "search": {"samples": 4}}).values())
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS.values())
def test_every_direction_names_real_parameters_and_moves_every_algorithm(algorithm):
    named = {name for each in ALGORITHMS.values() for name in each.declared}
    for pulls in algorithm.directions:
        assert pulls.keys() <= named
        assert pulls.keys() & algorithm.declared.keys()


def test_it_finds_the_one_parameter_that_ends_a_flat_failure(tmp_path):
    def needs_patience(run):
        return 10.0 * (run.params.gamma >= 0.999)

    others = {"lambda": {"uniform": [0.5, 1]}, "clip_param": {"uniform": [0.1, 0.5]}}
    for seed in range(3):
        spec = searching(SPACE | others, samples=12, seed=seed)
        assert play(spec, tmp_path / str(seed), needs_patience)[0].best["gamma"] >= 0.999


@pytest.mark.long
def test_while_most_runs_score_nothing_it_looks_all_over_the_space(tmp_path):
    wide = {name: {"uniform": [0.01, 1]} for name in ("lambda", "clip_param", "vf_loss_coeff")}

    def by_luck(run):
        return float(noise(run) > 0.4 and run.params.lr < 1e-2)

    rates = []
    for seed in range(5):
        spec = searching(SPACE | wide, samples=40, seeds=1, seed=seed)
        rates += [job.run.params.lr for job in play(spec, tmp_path / str(seed), by_luck)[1][8:]]
    assert np.mean(np.array(rates) > 1e-2) > 0.15, "a third of random draws lie there"


def test_most_configs_get_one_seed_and_the_leaders_more(tmp_path):
    sweep, _ = play(searching(samples=32, seeds=[7, 8, 9]), tmp_path, near(1e-3, spread=1))
    seeds = sweep.configs.set_index("config_id")["seeds"]
    assert (seeds == 1).mean() > 0.7
    assert 1 < seeds.max() <= 3
    assert (sweep.runs.groupby("config_id")["seed"].min() == 7).all()
    assert not sweep.runs["held_out"].any()
    repeated = sweep.configs["lr"][sweep.configs["seeds"] > 1]
    assert (np.abs(np.log10(repeated / 1e-3)) < 1.5).all()


def test_one_lucky_seed_among_poor_neighbours_does_not_win(tmp_path):
    guesses = [{"lr": lr} for lr in (0.1, 0.11, 0.12, 0.13, 1e-3, 1.1e-3, 1.2e-3, 1.3e-3)]

    def lucky(run):
        return 11 if run.params.lr == 0.12 else 9 + noise(run) if run.params.lr < 0.01 else 2

    sweep, _ = play(searching({"lr": SPACE["lr"]}, samples=8, try_first=guesses), tmp_path, lucky)
    assert sweep.configs["score"].idxmax() > 3
    assert sweep.best["lr"] < 0.01
    assert sweep.configs["predicted"].is_monotonic_decreasing


def with_duds(run):
    """One config in five learns next to nothing, and no model could tell which."""
    return 1 if noise(run) > 0.6 and run.seed == 1 else near(0.03)(run)


def test_a_minimised_objective_is_searched_and_pruned_the_right_way(tmp_path):
    def loss(run):
        return [-with_duds(run)] * 8

    sweep, _ = play(searching(samples=40, objective="score", direction="min"), tmp_path, loss)
    assert 0.005 < sweep.best["lr"] < 0.2
    by_status = sweep.runs.groupby("status")["score"].median()
    assert by_status["pruned"] > by_status["finished"]


def test_only_clear_laggards_are_pruned_and_only_on_their_first_seed(tmp_path):
    sweep, _ = play(searching(samples=32), tmp_path / "on", with_duds)
    pruned = sweep.runs[sweep.runs["status"] == "pruned"]
    assert len(pruned)
    assert (pruned["seed"] == 1).all()
    assert (pruned["score"] < 1).mean() > 0.7
    assert set(pruned["pruned_at"]) <= {2000, 4000, 6000}
    assert sweep.configs["predicted"].isna().equals(sweep.configs["status"] == "pruned")
    patient, _ = play(searching(samples=32, prune=False), tmp_path / "off", with_duds)
    assert (patient.runs["status"] == "finished").all()


def test_slow_starters_are_not_pruned_where_the_good_runs_started_slowly(tmp_path):
    def late(run):
        value = near(1e-3)(run)
        return [-value] * 6 + [value] * 2

    sweep, _ = play(searching(samples=24), tmp_path, late)
    assert (sweep.runs["status"] == "finished").all()
    assert 2e-4 < sweep.best["lr"] < 5e-3


def test_a_bar_lies_below_the_lowest_good_run():
    curves = np.array([[5, 5, np.nan, 1], [1, 5, 9, 2], [3, 5, 9, 3], [-1, 5, 1, 4]], float)
    bars = heights(curves, merits=np.array([3, 2, 1, 0]))
    # The other points show no difference, lack a good run's score, and have the worst ahead.
    np.testing.assert_allclose(bars, [1 - 0.3 * 5**0.5, np.nan, np.nan, np.nan])
    assert np.isnan(heights(curves[:3], np.arange(3))).all(), "too few to judge by"


def test_broken_configs_are_avoided_and_never_repeated(tmp_path):
    def fragile(run):
        return "diverged" if run.params.lr > 0.01 else 10 + math.log10(run.params.lr)

    sweep, jobs = play(searching(samples=28), tmp_path, fragile)
    assert 1e-3 < sweep.best["lr"] <= 0.01
    assert (sweep.configs["seeds"][sweep.configs["broken"] > 0] == 1).all()
    assert np.mean([job.run.params.lr > 0.01 for job in jobs[16:]]) < 0.5


@pytest.mark.long
def test_of_equally_good_shapes_it_tries_the_cheap_ones(tmp_path):
    params = {"lr": SPACE["lr"], "num_epochs": {"choice": [3, 30, 300]}}
    params |= {"fcnet_hiddens": [256, 256]}
    epochs = []
    for seed in range(6):
        spec = searching(params, samples=32, seeds=1, seed=seed)
        _, jobs = play(spec, tmp_path / str(seed), near(1e-3, spread=1))
        epochs += [job.run.params.num_epochs for job in jobs[8:]]
    assert epochs.count(3) > len(epochs) / 2 > 5 * epochs.count(300)


def test_with_cost_as_second_objective_it_explores_the_front(tmp_path):
    def paid_for(run):
        return near(1e-3, 0.05)(run) + math.log(run.params.num_epochs)

    params = {"lr": SPACE["lr"], "num_epochs": {"pow2": [1, 64]}, "fcnet_hiddens": [256, 256]}
    sweep, _ = play(searching(params, samples=32, objective=["score", "cost"]), tmp_path, paid_for)
    front = sweep.configs[sweep.configs["on_front"]]
    assert front["num_epochs"].nunique() >= 4
    assert (np.abs(np.log10(front["lr"] / 1e-3)) < 1).mean() > 0.6
    assert (sweep.runs["status"] == "finished").all()


def test_a_small_space_is_used_up_and_the_search_ends(tmp_path):
    spec = searching({"lr": {"choice": [1e-4, 1e-3, 1e-2]}}, samples=50, seeds=3)
    sweep, jobs = play(spec, tmp_path)
    assert list(sweep.configs["seeds"]) == [3, 3, 3]
    assert sweep.best["lr"] == 1e-3
    assert len(jobs) == 9
    assert not play(spec, tmp_path)[1]


def test_samples_are_crossed_with_the_grid_and_exclusions_are_kept(tmp_path):
    params = {"lr": SPACE["lr"], "fcnet_activation": {"grid": ["tanh", "relu"]}}
    spec = searching(params, samples=12, exclude=[{"lr": {"min": 1e-2}}])
    configs = play(spec, tmp_path, near(0.1))[0].configs
    assert (configs.groupby("lr")["fcnet_activation"].nunique() == 2).all()
    assert configs["lr"].nunique() == 12
    assert 1e-3 < configs["lr"].max() < 1e-2


def test_it_searches_algorithms_conditions_and_several_envs(tmp_path):
    params = {"PPO.clip_param": {"uniform": [0.1, 0.5]}, "lr": SPACE["lr"]}
    params |= {"grad_clip": {"loguniform": [0.1, 10], "when": {"lr": {"min": 1e-3}}}}
    spec = {"env": ["CartPole-v1", "Acrobot-v1"], "algorithm": {"choice": ["PPO", "DQN"]}}
    spec |= {"params": params, "stop": {"steps": 8000}}
    spec |= {"search": {"samples": 20, "objective": "score"}}

    def quality(run):
        return near(1e-3)(run) + 3 * (run.params.algorithm == "DQN")

    sweep, _ = play(spec, tmp_path, quality)
    assert sweep.best["algorithm"] == "DQN"
    assert (sweep.runs.groupby(["config_id", "seed"])["env"].nunique() == 2).all()


def test_the_preset_is_confirmed_too_and_the_answer_gives_the_gain(tmp_path):
    spec = searching(samples=12, checks={"confirm_seeds": 4, "finalists": 2})
    sweep, _ = play(spec, tmp_path, near(0.05))
    confirmed = sweep.configs[sweep.configs["confirmed_seeds"] == 4]
    (preset,) = confirmed["confirmed_score"][confirmed["lr"] == 5e-5][-1:]
    assert len(confirmed) == 3
    assert sweep.gain.value == pytest.approx(sweep.best["confirmed_score"] - preset)
    assert 0 < sweep.gain.low < sweep.gain.value < sweep.gain.high
    assert "The gain over the defaults, which has 7." in answer(sweep.internal)


def test_where_nothing_beats_the_preset_it_wins_with_no_gain(tmp_path):
    def only_the_preset(run):
        return 5 + noise(run) + 5 * ((run.params.lr, run.params.gamma) == (5e-5, 0.99))

    spec = searching(samples=8, checks={"confirm_seeds": 3, "finalists": 1})
    sweep, _ = play(spec, tmp_path, only_the_preset)
    assert sweep.gain == (0, 0, 0)
    assert sweep.configs["confirmed_seeds"].count() == 2, "it has had a rival"
    assert "That is the defaults" in answer(sweep.internal)


def test_learning_from_a_narrower_sweep_begins_at_its_winner_and_goes_beyond(tmp_path):
    narrow = searching({"lr": {"loguniform": [1e-5, 3e-3]}}, method="random", samples=12)
    earlier, _ = play(narrow, tmp_path / "earlier", near(0.03))
    spec = searching(samples=12, learn_from=str(tmp_path / "earlier"))
    _, first = play(spec, tmp_path / "later", near(0.03), jobs_before_crash=3)
    assert (first[0].run.params.lr, first[0].run.params.gamma) == (earlier.best["lr"], 0.99)
    shutil.rmtree(tmp_path / "earlier")
    sweep, rest = play(spec, tmp_path / "later", near(0.03))
    assert sweep.best["lr"] > 3e-3
    assert np.median([job.run.params.lr for job in (first + rest)[2:8]]) > 1e-3
    with pytest.raises(BadInput, match=r"search\.learn_from: .*earlier"):
        prepare(spec)


def test_a_sweep_with_nothing_to_teach_is_refused(tmp_path):
    play(searching(method="random", samples=2), tmp_path)
    spec = {"env": "Pendulum-v1", "algorithm": "SAC", "stop": {"steps": 9000}}
    spec |= {"search": {"space": "builtin", "samples": 4, "learn_from": [str(tmp_path)]}}
    with pytest.raises(BadInput, match="trained with PPO, and this sweep does not"):
        prepare(spec)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (searching(samples=12, seed=1), "search.seed: was 0, now 1"),
        (searching(samples=8), "search.samples: was 12, now 8"),
        (searching(SPACE | {"lr": {"choice": [0.1, 0.2]}}, samples=12), "params.lr: was"),
        (searching(samples=12, try_first={"lr": 0.1}), "search.try_first: was"),
    ],
)
def test_a_stored_search_refuses_another_space_or_setting(tmp_path, changed, message):
    play(searching(samples=12), tmp_path, lambda run: rising(1))
    prepared, folder = prepare(changed), Folder(tmp_path)
    with pytest.raises(BadInput, match=message):
        refuse_contradictions(folder.require_manifest(), Ledger(folder, prepared.spec), prepared)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (searching(seed=1), "search: sampled parameters need a budget"),
        (searching({}, method="auto", samples=4), "auto needs a sampled parameter"),
        (searching(method="grid"), "params.lr: loguniform is sampled, and a grid search samples"),
        (searching(method="random", samples=4, prune=True), "prune: needs 'method: auto'"),
        (searching(steps=9000), "search.steps: it is for all runs together.*16,000"),
        (searching(steps=1e6) | {"stop": {"iterations": 3}}, "needs stop.steps"),
        (searching(samples=4, halving=True), "halving: needs 'method: optuna'"),
        (searching(method="random", samples=4, learn_from="x"), "needs 'method: auto'"),
    ],
)
def test_a_spec_that_it_cannot_search_is_refused(spec, message):
    with pytest.raises(BadInput, match=message):
        prepare(spec)


def test_plan_counts_one_seed_a_config_and_the_budget_in_steps():
    assert packtune.plan(searching(samples=12), cpus=2).runs == 12
    assert "raise search.batch" in str(
        packtune.plan(searching(samples=99), cpus=32, memory="256GiB")
    )
    assert not packtune.plan(searching(samples=99, batch=32), cpus=32, memory="256GiB").warnings
    small, large = (packtune.plan(searching(steps=n), cpus=2) for n in (10**6, 10**7))
    assert "until 1,000,000 steps are spent" in str(small)
    assert 5 < large.estimated_seconds / small.estimated_seconds < 10
