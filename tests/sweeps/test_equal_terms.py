"""Configs are compared by their ends, at equal budgets and without their exploration."""

import pytest

import packtune
from packtune.analysis.report.answer import answer
from packtune.analysis.report.remarks import remarks
from packtune.search_spaces.reading.validation import load_spec
from packtune.store.files.layout import MANIFEST, MANIFEST_COPY
from tests.helpers import prepare_as_stored, tiny, tiny_replay
from tests.own_trainers.scripts import function, sweep
from tests.release.samples import SAMPLES, copy_of

pytestmark = pytest.mark.usefixtures("without_ray")
RATES = {"lr": {"grid": [0.1, 0.2]}}
SIZES = {"train_batch_size": {"grid": [128, 1024]}}
NOISES = {"exploration_noise": {"grid": [0.1, 0.5]}}


@pytest.mark.parametrize(("window", "score"), [(None, -150), (100, -362.5)])
def test_a_short_run_is_scored_by_its_end_unless_a_window_is_given(tmp_path, window, score):
    body = """
    for episode in range(1, 101):
        run.report(200 * episode, -1000 if episode <= 25 else -150)
    """
    done = sweep(function(tmp_path, body, stop={"steps": 20_000, "window": window}))
    assert done.best["score"] == score
    assert ("spans the last 100% of" in " ".join(remarks(done.internal))) == bool(window)


@pytest.mark.parametrize("window", [None, 100])
def test_a_target_does_not_wait_for_more_episodes_than_a_good_policy_can_finish(tmp_path, window):
    body = """
    steps = 0
    while steps < run.steps:
        length = 500 if params["is_quick"] else 20 if steps < 10_000 else 200
        run.report(steps := steps + length, length)
    """
    stop = {"steps": 40_000, "reward": 195, "window": window}
    done = sweep(function(tmp_path, body, params={"is_quick": {"grid": [0, 1]}}, stop=stop))
    assert done.best[["is_quick", "steps_to_target"]].tolist() == [1, 5000]
    assert list(done.configs["reached"]) == [1, 1]


@pytest.mark.parametrize(
    ("spec", "mend"),
    [
        (
            tiny(RATES, stop={"steps": 999, "reward": 9}, search={"objective": "score"}),
            "would rank their overshoot",
        ),
        (tiny(SIZES), r"384 to 3,072 steps.*stop: \{steps: 3072\}"),
        (
            tiny(RATES | {"train_batch_size": {"value": 1024, "when": {"lr": 0.1}}}),
            "their iterations differ in size",
        ),
        (tiny(SIZES, stop={"steps": 200}, search={"objective": "evaluation.score"}), "raise it to"),
        (tiny_replay("TD3", NOISES, stop={"steps": 99, "reward": 9}), r"checks: \{reward: 9\}"),
        (tiny(env=["CartPole-v1", "Acrobot-v1"], checks={"objective": 1}), "give score_ranges"),
    ],
)
def test_unequal_terms_are_refused_with_what_mends_them_but_not_in_a_stored_sweep(spec, mend):
    with pytest.raises(packtune.BadInput, match=mend):
        packtune.plan(spec)
    assert prepare_as_stored(spec).configs


def test_runs_whose_only_budget_is_time_do_not_share_it():
    spec = tiny({"lr": {"grid": [0.1, 0.2, 0.3]}}, packing={"max_stack": 2})
    for stop, trials in [({"seconds": 2}, 3), ({"steps": 999}, 2)]:
        assert packtune.plan(spec | {"stop": stop}, cpus=1).trials == trials


@pytest.mark.parametrize(
    ("spec", "objective"),
    [
        (tiny(RATES), "score"),
        (tiny_replay("TD3", NOISES), "evaluation.score"),
        (tiny({"entropy_coeff": {"grid": [0, 1]}}), "evaluation.score"),
        (tiny_replay("TD3", NOISES, search={"objective": "score"}), "score"),
    ],
)
def test_where_exploration_differs_the_greedy_policies_are_ranked(spec, objective):
    assert load_spec(spec).objective == objective
    assert load_spec(spec).under_defaults(1).objective == "score"


@pytest.mark.slow
def test_two_algorithms_with_equal_greedy_policies_tie(tmp_path):
    params = {"fcnet_hiddens": [8], "lr": 0.02, "final_epsilon": 0.3, "epsilon_steps": 1}
    params |= {"train_batch_size": 128, "steps_per_iteration": 128, "DQN.gamma": 0.1}
    params |= {"num_steps_sampled_before_learning_starts": 100}
    spec = {
        "env": "tests.metric_envs:Door",
        "algorithm": {"grid": ["PPO", "DQN"]},
        "params": params,
    }
    spec |= {"env_config": {"bonus": -1}, "stop": {"steps": 1280}, "seeds": 3}
    done = packtune.run(spec, tmp_path)
    assert done.configs["score"].nunique() == 2
    assert "in a tie with rank 2. Its evaluation.score is 1 on every seed" in answer(done.internal)


@pytest.mark.parametrize("is_manifest_lost", [False, True])
def test_a_released_folder_keeps_its_window_for_new_runs(tmp_path, is_manifest_lost):
    out = copy_of("format-4", tmp_path)
    for name in (MANIFEST, MANIFEST_COPY) if is_manifest_lost else ():
        (out / name).unlink()
    before = len(list(out.glob("runs/*-0.json")))
    overrides = [*SAMPLES["format-4"]["overrides"], "seeds=3"]
    after = packtune.run(out / "spec.json", out, overrides=overrides, simulate_gpus=1)
    assert (after.internal.manifest.defaults, len(after.runs.query("rerun == 0")) > before) == (
        1,
        True,
    )
    assert "scored_episodes" not in after.history


@pytest.mark.parametrize(("noise", "is_clear"), [(0, False), (0.01, True)])
def test_seeds_that_a_trainer_ignores_make_no_win_clear(tmp_path, noise, is_clear):
    body = f"run.report(1, params['lr'] + {noise} * run.seed)"
    said = answer(sweep(function(tmp_path, body, params=RATES, seeds=3)).internal)
    assert ("a clear win" in said, "ignores its seed" in said) == (is_clear, not is_clear)
