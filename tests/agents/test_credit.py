"""Each agent is credited with what it earned, in envs whose values are known."""

from contextlib import closing

import numpy as np
import pytest
import torch

from packtune.envs.stepping.run_envs import FINAL
from tests.helpers import tiny, trainer_for

EXACT = {"agents": "each", "num_envs_per_env_runner": 1, "minibatch_size": None}


def stack_on(env, steps, params=None, **keys):
    params = EXACT | {"train_batch_size": steps} | (params or {})
    return closing(trainer_for(tiny(params, env=f"tests.agent_envs:{env}", **keys)))


def steps_of_each_agent(stack, rollouts):
    """(time, reward, how it ended, the time of the next observation), by the agent's name."""
    found = {group.name: [] for group in stack.algorithm.groups}
    for _ in range(rollouts):
        played = stack.sampler.collect(stack.members, stack.state)
        for own, rollout in zip(found.values(), played, strict=True):
            times, finals = (
                x[0, :, 0].argmax(1) for x in (rollout.observations, rollout.info[FINAL])
            )
            for row in rollout.real[0, :, 0].nonzero()[:, 0]:
                end, after = None, int(times[row + 1])
                if rollout.terminated[0, row, 0]:
                    end, after = "terminated", None
                elif rollout.done[0, row, 0]:
                    end, after = "truncated", int(finals[row + 1])
                own.append((int(times[row]), float(rollout.rewards[0, row, 0]), end, after))
    return found


@pytest.mark.parametrize("batch", [2, 5, 16])
@pytest.mark.parametrize(
    ("env", "settings", "end"),
    [
        ("Turns", {}, ("terminated", None)),
        ("AbruptTurns", {}, ("terminated", None)),
        ("Turns", {"truncates": True}, ("truncated", 4)),
    ],
)
def test_a_move_earns_all_up_to_the_next_turn_wherever_a_rollout_ends(env, settings, end, batch):
    with stack_on(env, batch, env_config=settings) as stack:
        found = steps_of_each_agent(stack, 32 // batch)
    assert found["a"][:8] == [(0, 111, None, 3), (3, 1000, *end)] * 4
    assert found["b"][:8] == [(1, -20, None, 2), (2, -2200, *end)] * 4


@pytest.mark.parametrize("batch", [1, 3, 8])
@pytest.mark.parametrize("vanishes", [False, True])
def test_a_death_ends_the_bootstrap_and_a_time_limit_does_not(vanishes, batch):
    with stack_on("Lives", batch, env_config={"vanishes": vanishes}) as stack:
        found = steps_of_each_agent(stack, 24 // batch)
    assert found["steady"] == [*((t, 1, None, t + 1) for t in range(3)), (3, 1, "truncated", 4)] * 6
    assert found["mortal"] == [(0, 10, None, 1), (1, 10, "terminated", None)] * 6
    assert found["late"] == [(1, 100, None, 2), (2, 100, None, 3), (3, 100, "truncated", 4)] * 6


def test_a_return_is_the_sum_of_the_groups_and_a_step_is_the_envs():
    with stack_on("Lives", 8) as stack:
        (result,) = stack.iterate().values()
    assert (result.steps, result.episodes.tolist()) == (8, [(324, 4)] * 2)
    found = {name: each.tolist() for name, each in result.metrics.items()}
    assert found == {"steady": [4, 4], "mortal": [20, 20], "late": [300, 300]}


def learnt_values(stack, iterations):
    """Each group's values of the steps of one more rollout, by the time that they show."""
    for _ in range(iterations):
        stack.iterate()
    team, first, found = stack.algorithm, 0, {}
    rollouts = stack.sampler.collect(stack.members, stack.state)
    for group, algorithm, rollout in zip(team.groups, team.algorithms, rollouts, strict=True):
        weights = stack.state["weights"][:, first : (first := first + algorithm.net.size)]
        seen = rollout.observations[:, :-1][rollout.real]
        with torch.no_grad():
            values = algorithm.net.values(weights.contiguous(), seen[None])[0]
        found[group.name] = dict(zip(seen[:, :8].argmax(1).tolist(), values.tolist(), strict=True))
    return found


LEARNING = {"lr": 0.01, "gamma": 0.5, "lambda_": 0.9, "num_epochs": 20, "vf_clip_param": None}


@pytest.mark.parametrize(
    ("env", "params", "expected"),
    [
        (
            "Turns",
            {"reward_scale": 1e-3, "train_batch_size": 10},
            {"a": {0: 0.611, 3: 1}, "b": {1: -1.12, 2: -2.2}},
        ),
        ("Timed", {}, {"one": {0: 2}, "two": {1: 4}}),
        ("Timed", {"central_value": True}, {"one": {0: 2}, "two": {1: 4}}),
        ("Timed", {"bootstrap_truncated": False, "lambda_": 1.0}, {"one": {0: 4.25 / 3}}),
        ("Lives", {"reward_scale": 0.1, "train_batch_size": 9}, {"mortal": {0: 1.5, 1: 1}}),
    ],
)
def test_the_value_nets_learn_the_known_values(env, params, expected):
    with stack_on(env, 12, LEARNING | params) as stack:
        found = learnt_values(stack, 50)
    for name, values in expected.items():
        assert found[name] == pytest.approx(values, rel=0.04)


def test_rows_that_an_agent_did_not_fill_change_no_advantage():
    with stack_on("Lives", 5, {"normalize_advantages": False, "gamma": 1.0}) as stack:
        rollout = stack.sampler.collect(stack.members, stack.state)[1]
        algorithm = stack.algorithm.algorithms[1]
        weights = torch.tensor(algorithm.net.initial(np.random.default_rng(0)))[None]
        numbers = type("Numbers", (), {"gamma": torch.ones(1, 1), "lambda_": torch.ones(1, 1)})
        batch = rollout._replace(rewards=rollout.rewards.float())
        targets = algorithm.targets({"weights": weights}, batch, torch.empty(1, 0), numbers)
        waiting = algorithm.net.values(weights, rollout.observations[:, 3])
    assert targets.weight.flatten().tolist() == [1, 1, 1, 0, 0]
    assert targets.value.flatten()[:3].tolist() == pytest.approx([20, 10, 10 + waiting.item()])
