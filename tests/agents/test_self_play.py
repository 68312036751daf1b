"""A run plays itself and its earlier policies, and is scored against a fixed opponent."""

from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from packtune.engines.fused.agents.pool import places
from packtune.envs.agents.results import leads, results
from packtune.search_spaces.schema.sections import FinalEvaluation
from tests.helpers import tiny, trainer_for

DUEL = {"num_envs_per_env_runner": 4, "train_batch_size": 64, "agents": "each"}


def lowest(observation):
    return 0


def duel(params=None, env="tests.agent_envs:Duel", metrics=(), **self_play):
    keys = {"self_play": self_play or True, "metrics": list(metrics)}
    spec = tiny(DUEL | (params or {}), env=env, **keys)
    return closing(trainer_for(spec))


def always_names(stack, weights, number):
    """Make each group's policy in these flat weights name this number, where it may."""
    for algorithm, own in zip(
        stack.algorithm.algorithms,
        weights.chunk(len(stack.algorithm.algorithms), dim=-1),
        strict=True,
    ):
        own.zero_()
        algorithm.net.split(own.view(1, -1), 0)[0][-1][1][0, :, 0] = (
            -50 * (torch.arange(3) - number).abs()
        )


def test_a_lead_compares_the_mean_returns_of_the_agents_that_took_part():
    returns = np.array([[3.0, 3, 4], [5, 0, 4], [0.1 + 0.2, 0.3, 0.3], [1, -1, 0]])
    took_part = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1], [1, 1, 0]], bool)
    found = leads(returns, np.array([[True, True, False]] * 4), took_part)
    assert np.array_equal(found, [-1, 1, 0, np.nan], equal_nan=True)


@pytest.mark.parametrize(
    ("by_seat", "expected"),
    [
        ([2, -2], [1, -1]),
        ([2, 0], [1, 0]),
        ([-3, np.nan], [-1, 0]),
        ([50, -48], [1, 1]),
        ([48, -50], [-1, -1]),
        ([3, -1.5, -1.5], [0, 0, 0]),
    ],
)
def test_leads_of_different_sizes_are_judged_together(by_seat, expected):
    assert results(np.array(by_seat, float)).tolist() == expected


@given(st.lists(st.integers(-3, 3), min_size=2, max_size=4))
def test_one_players_results_are_the_others_negated_and_agree_with_its_total(by_seat):
    found = results(np.array(by_seat, float))
    assert np.array_equal(results(-np.array(by_seat, float)), -found)
    assert np.sign(found.sum()) == np.sign(sum(by_seat))


@given(st.integers(0, 2**31), st.integers(1, 20))
def test_an_opponent_is_always_a_policy_that_the_pool_holds(seed, size):
    held = {}
    for iteration in range(30):
        joins, meets = places(seed, iteration, size)
        held |= {} if joins is None else {joins: iteration}
        assert meets in held
    assert sorted(held) == list(range(size))


def test_the_pool_is_a_uniform_sample_of_the_past():
    kept = Counter()
    for seed in range(300):
        kept.update({places(seed, each, 4)[0]: each for each in range(12)}.items())
    counts = [sum(kept[place, each] for place in range(4)) for each in range(12)]
    assert counts == pytest.approx([100] * 12, abs=30)


def test_the_pool_holds_earlier_policies_and_lies_in_the_checkpoint():
    with duel(pool=3) as stack:
        began = []
        for _ in range(8):
            began.append(stack.state["weights"][0].numpy().tobytes())
            (key,) = stack.iterate()
        pool = stack.save(key)["arrays"]["pool/weights"]
    ages = {began.index(each.tobytes()) for each in pool}
    assert len(ages) == 3
    assert ages != {0, 1, 2}


def test_every_other_game_is_against_the_pool_whose_moves_are_not_learnt_from():
    with duel(pool=1) as stack:
        always_names(stack, stack.state["weights"], 1)
        always_names(stack, stack.state["pool/weights"], 0)
        stack.members[0].iterations = next(
            each for each in range(1, 99) if places(stack.members[0].run.seed, each, 1)[0] is None
        )
        rollouts = stack.sampler.collect(stack.members, stack.state)
    for rollout in rollouts:
        assert torch.equal(rollout.actions[:, 0] == 1, rollout.real)
        # Of four games: two draws with itself, a win, and one that the pool played on this side.
        assert Counter(rollout.rewards[rollout.real].tolist()) == {0: 16, 1: 8}


def test_the_score_is_the_greedy_result_against_the_fixed_opponent_from_both_seats():
    with duel({"lr": 1e-12}) as stack:
        always_names(stack, stack.state["weights"], 2)
        results = [next(iter(stack.iterate().items())) for _ in range(20)]
        key = results[0][0]
        final = stack.evaluate([key], FinalEvaluation(episodes=400))[key]
    returns = np.concatenate([each.episodes["return"] for _, each in results])
    first, second = (np.concatenate([each.metrics[n] for _, each in results]) for n in "ab")
    assert {each.steps for _, each in results} == {64}
    assert np.array_equal(np.isnan(first), ~np.isnan(second))
    assert np.isnan(first).mean() == 0.5
    assert np.array_equal(np.nan_to_num(first) + np.nan_to_num(second), returns)
    # Naming 2 first always wins. Naming 1 second wins, draws and loses equally often.
    assert np.nanmin(first) == 1
    assert [returns.mean(), final.score] == pytest.approx([0.5, 0.5], abs=0.08)


def test_a_function_is_the_opponent():
    with duel({"lr": 1e-12}, opponent=f"{__file__}:lowest") as stack:
        always_names(stack, stack.state["weights"], 1)
        (result,) = stack.iterate().values()
    assert set(result.episodes["return"]) == {1}


@pytest.mark.parametrize(("number", "result", "won"), [(1, 1, 1), (0, 0, 0)])
def test_a_seat_that_always_earns_more_hides_no_skill_and_metrics_are_the_runs_own(
    number, result, won
):
    keys = {
        "env": "tests.agent_envs:Handicapped",
        "metrics": ["won"],
        "opponent": f"{__file__}:lowest",
    }
    with duel({"lr": 1e-12}, **keys) as stack:
        always_names(stack, stack.state["weights"], number)
        ((key, trained),) = stack.iterate().items()
        final = stack.evaluate([key], FinalEvaluation(episodes=10))[key]
    assert (trained.episodes["return"].mean(), final.score) == (result, result)
    assert set(trained.metrics["won"]) == set(final.metrics["won"]) == {won}


def test_agents_that_never_appear_shrink_no_batch_and_play_no_game():
    with duel(
        {"lr": 1e-12}, env="tests.agent_envs:WithEmptySeats", opponent=f"{__file__}:lowest"
    ) as stack:
        always_names(stack, stack.state["weights"], 1)
        ((key, trained),) = stack.iterate().items()
        final = stack.evaluate([key], FinalEvaluation(episodes=10))[key]
    assert (trained.steps, set(trained.episodes["return"]), final.score) == (64, {1}, 1)


def test_self_play_learns_the_game():
    with duel({"lr": 0.03, "num_epochs": 4}) as stack:
        for _ in range(10):
            stack.iterate()
        first, second = stack.sampler.collect(stack.members, stack.state)
    assert (first.actions[:, 0] == 2)[first.real].float().mean() > 0.9
    assert second.actions.max() == 1
