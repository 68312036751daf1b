"""Runs of several agents stack, resume, evaluate and learn as any other."""

import pickle
from contextlib import closing

import numpy as np
import pytest
import torch

from packtune.engines.base import start_trainer
from packtune.engines.trainer import Allocation
from packtune.envs.stepping.stalls import StallWatch
from packtune.hyperparameters.groups.agents import weights_of_group
from packtune.search_spaces.schema.sections import FinalEvaluation
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import MODELS, tiny, trainer_for

SMALL = {"num_envs_per_env_runner": 3, "train_batch_size": 21, "minibatch_size": 8}
LSTM = {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 3}
NORMALISED = {"normalize_observations": True, "normalize_rewards": True}
CENTRAL = {"central_value": True}
TIC_TAC_TOE = "pettingzoo.classic.tictactoe_v3:env"
SELF_PLAY = {"self_play": {"pool": 2}}


def own(name):
    return f"tests.agent_envs:{name}"


def spec_of(env, params, **keys):
    return tiny(SMALL | params, env=env, **keys)


def started(runs, saved=None, padded_size=0):
    allocation = Allocation(padded_size=padded_size)
    return closing(start_trainer(runs, allocation, saved or {}, StallWatch(60)))


def trace(stack, key, iterations):
    """All that a run reports in these iterations, and its final evaluation."""
    found = []
    for _ in range(iterations):
        result = stack.iterate()[key]
        metrics = {name: each.tobytes() for name, each in result.metrics.items()}
        losses = [each for name, each in result.statistics.items() if "seconds" not in name]
        assert np.isfinite(losses).all()
        found.append(
            (result.steps, result.episodes.tolist(), metrics, losses, result.weights.tobytes())
        )
    return [*found, stack.evaluate([key], FinalEvaluation(episodes=3))[key].score]


def assert_same_alone_stacked_and_resumed(spec, padded_size=0):
    runs = prepare(spec | {"seeds": 3}).runs
    key = runs[1].key
    with started(runs[1:2], padded_size=padded_size) as stack:
        alone = trace(stack, key, 5)
    with started(runs, padded_size=padded_size) as stack:
        assert trace(stack, key, 2)[:2] == alone[:2]
        saved = pickle.loads(pickle.dumps(stack.save(key)))
        stack.drop([runs[0].key])
        assert trace(stack, key, 3) == alone[2:]
        assert trace(stack, runs[2].key, 1)[0][-1] != alone[-2][-1]
    with started(runs[:0:-1], {key: saved}, padded_size) as stack:
        assert (trace(stack, key, 3), stack.inexact) == (alone[2:], {})
    assert len({each[-1] for each in alone[:-1]}) == 5


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("env", "params", "keys"),
    [
        (own("Unlike"), NORMALISED | CENTRAL, {}),
        (own("Lives"), LSTM | CENTRAL | {"agents": "shared"}, {}),
        (TIC_TAC_TOE, NORMALISED | {"restore_best": True}, SELF_PLAY),
        (TIC_TAC_TOE, LSTM | {"agents": "each"}, SELF_PLAY),
        long(own("Unlike"), NORMALISED | CENTRAL | {"compile": "eager"}, {}),
        long(own("Unlike"), {"num_env_processes": 2, "evaluation_interval": 2}, {}),
        long(TIC_TAC_TOE, {"num_env_processes": 2, "action_mask": False}, SELF_PLAY),
        long(TIC_TAC_TOE, CENTRAL | {"model": "small_cnn"}, {"self_play": {"pool": 0}}),
        long(TIC_TAC_TOE, {"model": "small_cnn", "vf_share_layers": True}, SELF_PLAY),
        long(own("Timed"), CENTRAL | {"precision": "bf16-mixed", "layer_norm": True}, {}),
        long(own("Timed"), CENTRAL | {"model": f"{MODELS}:TwoLayers"}, {}),
        long("mpe2.simple_spread_v4:parallel_env", NORMALISED | CENTRAL, {}),
        long("mpe2.simple_tag_v4:parallel_env", {}, SELF_PLAY | {"env_config": {"max_cycles": 9}}),
        long("vmas/balance", NORMALISED, {"env_config": {"max_steps": 9}}),
    ],
)
def test_a_run_has_the_same_bits_alone_stacked_and_resumed(env, params, keys):
    spec = spec_of(env, params, **keys)
    if "model" in params:
        del spec["params"]["fcnet_hiddens"]
    assert_same_alone_stacked_and_resumed(spec)


@pytest.mark.long
@pytest.mark.usefixtures("gpu_path")
@pytest.mark.parametrize(
    ("env", "params", "keys"),
    [(own("Unlike"), NORMALISED | CENTRAL, {}), (TIC_TAC_TOE, {"agents": "each"}, SELF_PLAY)],
)
def test_so_it_has_on_the_path_of_a_gpu(env, params, keys):
    assert_same_alone_stacked_and_resumed(spec_of(env, params, **keys), padded_size=4)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"compile": "eager", "weight_init": "orthogonal"},
        LSTM,
        {"critic": f"{MODELS}:TwoLayers"},
    ],
)
def test_the_state_reaches_the_value_and_not_the_policy(params):
    spec = spec_of(own("Timed"), CENTRAL | NORMALISED | {"agents": "shared"} | params)
    with closing(trainer_for(spec)) as stack:
        (key,), (algorithm,) = stack.iterate(), stack.algorithm.algorithms
        memory = [torch.tensor(each[:1]) for each in algorithm.initial_memory(1).values()]
        heads = []
        for state in (0.0, 5.0):
            row = torch.cat([torch.ones(1, 8), torch.full((1, 3), state), *memory], dim=1)[None]
            outputs = algorithm.net.policy(stack.state["weights"])(row)[:, :2]
            heads.append((outputs, algorithm.net.values(stack.state["weights"], row)))
        policy = weights_of_group(stack.policy(key), "shared")
    assert torch.equal(heads[0][0], heads[1][0])
    assert heads[0][1] != heads[1][1]
    assert (policy["0.weight"].shape, policy["observation_moments"].shape) == ((16, 8), (3, 8))


def test_the_kernel_trains_a_central_value_as_torch_does():
    weights = {}
    for mode in ("auto", "eager"):
        with closing(trainer_for(spec_of(own("Unlike"), CENTRAL | {"compile": mode}))) as stack:
            before = stack.state["weights"].clone()
            stack.iterate()
            weights[stack.computed_in()["compiled"]] = stack.state["weights"] - before
    assert (weights["kernel"] - weights["eager"]).norm() < 0.01 * weights["eager"].norm()


def test_a_policy_file_starts_another_run_with_every_group():
    runs = prepare(spec_of(own("Unlike"), NORMALISED | CENTRAL, seeds=2)).runs
    with started(runs) as stack:
        stack.iterate()
        first, before = (stack.policy(run.key) for run in runs)
        stack.start_from_policy(runs[1].key, first)
        after = stack.policy(runs[1].key)
    assert {name.partition("/")[0] for name in first} == {"chooser", "pusher", "dialler"}
    assert all(np.array_equal(first[name], after[name]) for name in first)
    assert not any(np.array_equal(before[n], after[n]) for n in first if n.endswith("weight"))


def test_agents_with_different_spaces_each_learn_their_task():
    params = {"num_envs_per_env_runner": 8, "train_batch_size": 160, "lr": 0.02, "gamma": 0.0}
    with closing(trainer_for(tiny(params | {"num_epochs": 5}, env=own("Unlike")))) as stack:
        (key,) = stack.iterate()
        for _ in range(12):
            stack.iterate()
        result = stack.evaluate([key], FinalEvaluation(episodes=10))[key]
    assert all(each.mean() > 4.5 for each in result.metrics.values())
    assert result.score == pytest.approx(sum(each.mean() for each in result.metrics.values()))


def test_an_agents_memory_is_its_own_and_begins_anew_with_its_life():
    """Learning must see the memories that acted, or a first step's ratio would not be 1."""
    params = LSTM | {"agents": "shared", "lr": 1e-12, "minibatch_size": None, "num_epochs": 1}
    for env in ("Turns", "Lives"):
        with closing(trainer_for(spec_of(own(env), params))) as stack:
            stack.state["weights"] *= 8
            assert all(
                abs(next(iter(stack.iterate().values())).statistics["kl"]) < 1e-6 for _ in range(4)
            )
            (rollout,) = stack.sampler.collect(stack.members, stack.state)
        agents = torch.arange(rollout.real.shape[2]) % len(stack.algorithm.groups[0].agents)
        times, logits = rollout.observations[0, :-1].argmax(2), rollout.outputs[0, 0]
        seen = {}
        for row, column in rollout.real[0].nonzero().tolist():
            found = seen.setdefault(int(times[row, column]), {})
            found.setdefault(int(agents[column]), set()).add(round(float(logits[row, column]), 4))
        assert all(len(each) == 1 for found in seen.values() for each in found.values())
    assert seen[1][0] == seen[1][1] != seen[1][2], "one that joins at 1 remembers nothing of 0"
