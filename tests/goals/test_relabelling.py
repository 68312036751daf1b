"""The goals, rewards and ends that hindsight replay stores, and the samples drawn from them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from packtune.engines.fused.backends.updates import Round, Updates
from packtune.engines.fused.replay.hindsight import goal_steps
from packtune.engines.fused.sampling.in_kernel import ReplayKernelSampler
from tests.helpers import MODELS, tiny_replay, trainer_for

NO_LEARNING = {"num_steps_sampled_before_learning_starts": 10**6, "replay_capacity": 999}


def line(name="Line", params=None, algorithm="DQN", wrappers=(), **env_config):
    return tiny_replay(
        algorithm,
        {"her": True, "gamma": 0.5} | (params or {}),
        env=f"tests.goals.envs:{name}",
        env_config=env_config | {"box": algorithm != "DQN"},
        wrappers=[f"tests.goals.envs:{each}" for each in wrappers],
    )


def relabelled(name="Line", params=None, iterations=2, **options):
    """Each stored (step in its episode, other goal from the episode's start, reward, discount)."""
    trainer = trainer_for(
        line(name, NO_LEARNING | {"n_sampled_goal": 8} | (params or {}), **options)
    )
    for _ in range(iterations):
        trainer.iterate()
    replay, (member,) = trainer.algorithm.replay, trainer.members
    numbers = range(max(member.stored - replay.capacity, 0), replay.settled(member))
    found = set()
    for row in (number % replay.capacity for number in numbers):
        achieved, _, step = replay.stored.observations[0, row, 1].tolist()
        found |= {
            (step, g - achieved + step, *rest) for g, *rest in replay.other_goals[0, row].tolist()
        }
    trainer.close()
    return found


def future(reward, discount, length=3):
    pairs = [(t, g) for t in range(1, length + 1) for g in range(t, length + 1)]
    return {(t, g, reward(t, g), discount(t, g)) for t, g in pairs}


def sparse(t, g):
    return 2 if t == g else -2


def ends_at_goal(t, g):
    return 0 if t == g else 0.5


@given(
    lengths=st.lists(st.integers(1, 5), min_size=1, max_size=4),
    strategy=st.sampled_from(["future", "final", "episode"]),
)
def test_each_strategy_draws_evenly_from_its_part_of_the_episode(lengths, strategy):
    is_last = np.concatenate([np.arange(n) == n - 1 for n in lengths])
    drawn = np.tile((np.arange(60) + 0.5) / 60, (len(is_last), 1))
    chosen, ends = goal_steps(is_last, strategy, drawn), np.cumsum(lengths)
    for end, length in zip(ends, lengths, strict=True):
        for step in range(end - length, end):
            first = {"future": step, "final": end - 1, "episode": end - length}[strategy]
            assert (
                chosen[step].tolist() == np.arange(first, end).repeat(60 // (end - first)).tolist()
            )


@pytest.mark.parametrize("compile_", ["auto", "eager"])
def test_a_reached_goal_ends_the_bootstrap_and_a_time_limit_does_not(compile_):
    assert relabelled(params={"compile": compile_}) == future(sparse, ends_at_goal)
    anywhere = relabelled(params={"compile": compile_, "goal_selection_strategy": "episode"})
    assert {each for each in anywhere if each[0] == 3} == {
        (3, 1, -2, 0.5),
        (3, 2, -2, 0.5),
        (3, 3, 2, 0),
    }


def test_a_real_success_ends_no_step_under_another_goal():
    found = relabelled(params={"goal_selection_strategy": "episode"}, distance=2, ends="goal")
    assert found == {(1, 1, 2, 0), (1, 2, -2, 0.5), (2, 1, -2, 0.5), (2, 2, 2, 0)}


def test_an_env_that_goes_on_at_its_real_goal_does_so_at_any():
    assert relabelled(distance=2) == future(sparse, lambda t, g: 0.5)


def test_a_crash_ends_its_step_under_any_goal():
    found = relabelled(params={"goal_selection_strategy": "episode"}, ends="crash", length=2)
    assert found == {(1, 1, 2, 0), (1, 2, -2, 0.5), (2, 1, -2, 0), (2, 2, 2, 0)}


def test_methods_that_take_no_batch_are_asked_for_each_goal():
    assert relabelled("OneAtATime") == future(lambda t, g: t - g, lambda t, g: 0.5 * (g - t > 1))


def test_a_dense_reward_says_nothing_of_ends():
    assert relabelled("Dense") == future(lambda t, g: t - g, lambda t, g: 0.5)


@pytest.mark.parametrize("params", [{}, {"compile": "eager"}, {"num_env_processes": 1}])
def test_a_reward_gets_its_own_steps_info(params):
    expected = future(lambda t, g: sparse(t, g) - t - 50 * (t == 3), ends_at_goal)
    assert relabelled("ReadsInfo", params, ends="crash") == expected


def test_rewards_are_clipped_and_scaled_as_real_ones():
    found = relabelled(params={"clip_rewards": True, "reward_scale": 0.25}, algorithm="SAC")
    assert found == future(lambda t, g: sparse(t, g) / 8, ends_at_goal)


def test_a_wrappers_own_compute_reward_counts():
    found = relabelled(wrappers=["DeclaresBonus"])
    assert found == future(lambda t, g: sparse(t, g) + 5, ends_at_goal)


def test_discrete_goals_reach_the_env_as_numbers():
    trainer = trainer_for(line("Cells", NO_LEARNING | {"goal_selection_strategy": "final"}))
    trainer.iterate()
    first = trainer.algorithm.replay.other_goals[0, 0, 0]
    assert first.tolist() == [0, 0, 0, 1, 0, 0, 0, 0, 13, 0.5]


@pytest.mark.parametrize("train_frequency", [1, 3, 40])
def test_goals_stay_within_their_episode_as_the_ring_is_overwritten(train_frequency):
    params = {"replay_capacity": 29, "train_frequency": train_frequency, "n_sampled_goal": 32}
    assert relabelled(params=params, iterations=5) == future(sparse, ends_at_goal)


def test_an_episode_that_outlasts_the_buffer_is_relabelled_in_stretches():
    params = {"replay_capacity": 16, "goal_selection_strategy": "final"}
    found = relabelled(params=params, length=10**6, distance=-1)
    assert len(found) >= 4
    assert all(goal == -(-step // 4) * 4 for step, goal, *_ in found)


def test_an_error_in_compute_reward_fails_the_run():
    trainer = trainer_for(line("FailsLater"))
    failures = [trainer.iterate().failures.get(0) for _ in range(2)]
    assert failures[0] is None
    assert "ValueError" in str(failures[1])
    assert "too far" in str(failures[1])


def test_a_sample_takes_each_goal_evenly_and_one_that_waits_takes_its_real_one():
    """The buffer has wrapped, and the last two steps of each env are of an unfinished episode."""
    params = NO_LEARNING | {"replay_capacity": 15, "train_frequency": 1, "steps_per_iteration": 20}
    trainer = trainer_for(
        line(params=params | {"goal_selection_strategy": "final"}, algorithm="SAC")
    )
    trainer.iterate()
    replay, members, batches = trainer.algorithm.replay, trainer.members, []
    drawn = torch.from_numpy(np.random.default_rng(0).integers(2**63, size=(1, 1, 4000)))
    noise, goals = torch.zeros(1, 1, 0, 4000), replay.goals_to_sample(members)
    round_ = Round(
        replay.stored, replay.spans(members), drawn, noise, np.ones(1, bool), [True], goals
    )
    updates = Updates(lambda _, __, batch, ___: batches.append(batch), trainer.algorithm.graphs)
    updates.take({}, round_, None)
    (seen,), (next_seen,), (table,), _ = batches[0]
    achieved, goal, _ = next_seen.T
    is_real, is_waiting = goal % 10 == 7, achieved > 20
    assert torch.equal(seen[:, 1], goal)
    assert torch.equal(goal // 10, achieved // 10)
    assert (int(is_waiting.sum()) > 500, bool(is_real[is_waiting].all())) == (True, True)
    assert is_real[~is_waiting].float().mean() == pytest.approx(0.2, abs=0.03)
    assert torch.equal(table[2], torch.where(goal == achieved, 2.0, -2.0))
    assert torch.equal(table[3], torch.where(goal == achieved, 0, 0.5))


@pytest.mark.parametrize(
    ("algorithm", "name", "model"),
    [
        ("DQN", "Pictures", "small_cnn"),
        ("SAC", "Dense", "mlp"),
        ("TD3", "Line", f"{MODELS}:Normed"),
    ],
    ids=["DQN", "SAC", "TD3"],
)
def test_the_kernel_learns_from_the_samples_that_torch_does(algorithm, name, model):
    params = {"train_batch_size": 300, "replay_capacity": 47, "model": model}
    spec = line(name, params, algorithm, length=5) | {"seeds": 2}
    del spec["params"]["fcnet_hiddens"]
    spec["params"] |= {"fcnet_hiddens": [16]} if model == "mlp" else {}
    kernel, eager = (trainer_for(spec, [f"compile={mode}"]) for mode in ("auto", "eager"))
    assert type(kernel.sampler) is ReplayKernelSampler
    for _ in range(4):
        ours, theirs = (each.iterate().occasional for each in (kernel, eager))
    for row in range(2):
        assert ours[row]["critic_loss"] == pytest.approx(theirs[row]["critic_loss"], rel=1e-3)
    torch.testing.assert_close(
        kernel.state["weights"], eager.state["weights"], rtol=1e-3, atol=1e-4
    )
