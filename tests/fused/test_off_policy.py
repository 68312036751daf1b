"""DQN, SAC and TD3 on the fused engine: stacks, back ends, resuming, and what they learn."""

import numpy as np
import pytest
import torch

from packtune.engines.base import start_trainer
from packtune.engines.fused.backends.updates import Minibatch
from packtune.engines.trainer import Allocation
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import BadInput
from packtune.sweeps.preparation.preparing import prepare
from tests.fused.each_number import numbers_of, replay_runs_that_each_change_a_number
from tests.helpers import fingerprints, learnt, probe, tiny_replay, train, trainer_for

ALGORITHMS = ["DQN", "SAC", "TD3"]
AWKWARD = {"fcnet_hiddens": [7, 5], "train_batch_size": 21, "num_envs_per_env_runner": 3}
AWKWARD |= {"n_step": 3, "grad_clip": 0.3, "gradient_steps": 3, "fcnet_activation": "silu"}
HALF = {"precision": "fp16-mixed", "inference_precision": "fp16"}
BFLOAT = {"precision": "bf16-mixed", "inference_precision": "bf16"}
EAGER = {"compile": "eager"}


def weights_after(runs, iterations=4, saved=None):
    trainer = start_trainer(runs, Allocation(), saved or {}, StallWatch(60))
    for _ in range(iterations):
        results = trainer.iterate()
    return [results[run.key].weights.tobytes() for run in runs]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("params", [{}, AWKWARD, AWKWARD | EAGER, AWKWARD | HALF, BFLOAT])
@pytest.mark.slow
@pytest.mark.long_except(
    "params0-DQN",
    "params0-SAC",
    "params0-TD3",
    "params1-TD3",
    "params2-SAC",
    "params3-DQN",
    "params4-DQN",
)
def test_a_run_has_the_same_bits_alone_and_in_any_stack(algorithm, params):
    runs = prepare(tiny_replay(algorithm, params, seeds=17)).runs
    together = weights_after(runs)
    assert len(set(together)) == 17
    assert together != weights_after(runs, iterations=1)
    for rows in ([16], [7, 3], [15, 7, 1, 9, 2]):
        assert weights_after([runs[row] for row in rows]) == [together[row] for row in rows]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("params", [{}, EAGER])
def test_a_run_that_learns_and_one_that_has_just_begun_share_a_stack(algorithm, params):
    old, new = prepare(tiny_replay(algorithm, params, seeds=2)).runs
    trainer = start_trainer([old], Allocation(), {}, StallWatch(60))
    for _ in range(3):
        trainer.iterate()
    mixed = weights_after([new, old], 2, {old.key: trainer.save(old.key)})
    assert mixed == [*weights_after([new], 2), *weights_after([old], 5)]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("params", [{"n_step": 2}, HALF])
@pytest.mark.slow
@pytest.mark.long_except("params0-DQN", "params0-SAC", "params1-TD3")
def test_a_sweep_extends_bit_for_bit_from_any_iteration(tmp_path, algorithm, params):
    evaluated = {"evaluation_interval": 5, "evaluation_duration": 1, "restore_best": True}
    spec = tiny_replay(algorithm, params | evaluated, seeds=2, stop={"iterations": 6})
    for stop in (1, 2, 4, 6):
        extended = train(spec, tmp_path / "extended", [f"stop.iterations={stop}"])
    whole = train(spec, tmp_path / "whole")
    assert set(extended.runs["resumed"]) == {"exactly"}
    assert learnt(extended).equals(learnt(whole))
    assert whole.history["evaluation_score"].notna().sum() == 2
    assert whole.history["critic_loss"].notna().tolist() == 2 * [False, *[True] * 5]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("params", [{}, EAGER])
@pytest.mark.slow
@pytest.mark.long_except("params0-DQN", "params0-SAC", "params0-TD3")
def test_every_number_changes_its_own_run_and_no_other(algorithm, params):
    runs = replay_runs_that_each_change_a_number(algorithm, params)
    together = dict(zip(runs, weights_after(list(runs.values())), strict=True))
    assert [n for n, run in runs.items() if weights_after([run]) != [together[n]]] == []
    assert [n for n in runs if n and together[n] == together[""]] == []
    assert len(runs) >= 11


def test_double_and_dueling_q_against_values_worked_out_by_hand():
    """The net has only biases: A = (1, 3) and V = 10, so Q = (9, 11). The target's Q is (5, 1)."""

    def error(**params):
        plain = {"td_error_loss_fn": "mse", "compile": "eager"}
        trainer = trainer_for(tiny_replay("DQN", plain | params))
        dqn, state = trainer.algorithm, trainer.state
        for name, biases in {"weights": [1.0, 3, 10], "target": [4.0, 0, 3]}.items():
            dqn.net.unpadded(state[name].zero_())[-1][1][0, :, 0] = torch.tensor(biases)
        action_reward_discount, seen = torch.tensor([[[0], [2], [0.5]]]), torch.zeros(1, 1, 4)
        batch = Minibatch(seen, seen, action_reward_discount, torch.zeros(1, 0, 1))
        return (
            dqn.step(state, True, batch, numbers_of(trainer.members, torch.device("cpu")))[0, 0]
            .sqrt()
            .item()
        )

    assert error() == 9 - (2 + 0.5 * 1)
    assert error(double_q=False) == 9 - (2 + 0.5 * 5)
    assert error(dueling=False) == (2 + 0.5 * 0) - 1


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_update_never_reads_a_value_back(algorithm):
    """So it can be a CUDA graph. A tensor on the meta device has no values to read."""
    trainer = trainer_for(tiny_replay(algorithm, HALF, seeds=2))
    learner, state = trainer.algorithm, {n: each.to("meta") for n, each in trainer.state.items()}
    seen = torch.empty(2, 32, learner.setup.env.observation_size, device="meta")
    table, noise = seen.new_empty(2, 3, 32), seen.new_empty(2, learner.update_noise, 32)
    numbers = numbers_of(trainer.members, torch.device("meta"))
    found = learner.step(state, True, Minibatch(seen, seen, table, noise), numbers)
    assert (found.device.type, found.shape) == ("meta", (2, len(learner.statistics)))


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [("DQN", "packtune/CartPole-v1"), ("SAC", "Pendulum-v1"), ("TD3", "packtune/Pendulum-v1")],
)
@pytest.mark.slow
def test_a_gpus_code_extends_exactly_and_draws_anew_each_round(tmp_path, gpu_path, algorithm, env):
    spec = tiny_replay(algorithm, {"n_step": 2}, env=env, seeds=2)
    train(spec, tmp_path / "extended", ["stop.iterations=3"])
    extended = train(spec, tmp_path / "extended")
    assert fingerprints(extended) == fingerprints(train(spec, tmp_path / "whole"))
    trainer = trainer_for(tiny_replay(algorithm, env=env))
    trainer.iterate()
    rounds = trainer.algorithm.replay.stored.table[0, :18, 0].view(3, 6)
    assert len(rounds.unique(dim=0)) == 3


@pytest.mark.long
def test_dqn_plays_atari_in_halves_on_a_gpus_code_and_extends_exactly(tmp_path, gpu_path):
    small = {"n_step": 2, "cnn_channels": [4, 4, 4], "cnn_hidden": 8, "terminal_on_life_loss": True}
    spec = tiny_replay("DQN", small | {"clip_rewards": True}, env="ALE/Breakout-v5")
    train(spec, tmp_path / "extended", ["stop.iterations=3"])
    extended = train(spec, tmp_path / "extended")
    assert extended.history["critic_loss"].notna().any()
    assert fingerprints(extended) == fingerprints(train(spec, tmp_path / "whole"))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_run_that_diverges_leaves_and_the_others_go_on(tmp_path, algorithm):
    rate = "lr" if algorithm == "DQN" else "critic_lr"

    def sweep(rates):
        spec = tiny_replay(algorithm, {rate: {"grid": rates}, "fcnet_activation": "relu"})
        return train(spec, tmp_path / str(len(rates)), ["stop.iterations=5"])

    together = sweep([1e30, 1e-3])
    assert together.runs.set_index(rate)["status"].to_dict() == {1e30: "diverged", 1e-3: "finished"}
    assert fingerprints(sweep([1e-3])).items() <= fingerprints(together).items()


def test_masked_dqn_takes_only_legal_actions():
    params = {"action_mask": True, "steps_per_iteration": 200, "replay_capacity": 999}
    trainer = trainer_for(
        tiny_replay("DQN", params | {"num_envs_per_env_runner": 1}, env="Taxi-v3")
    )
    trainer.iterate()
    table = trainer.algorithm.replay.stored.table[0, :190]
    actions, masks = table[1:, 0].long(), table[:-1, 3:]
    assert masks.gather(1, actions[:, None]).all()
    assert (masks.mean() < 0.7, len(actions.unique()) > 2) == (True, True)


@pytest.mark.slow
def test_dqn_takes_a_cnn_for_frames_unless_it_runs_on_rllib(tmp_path):
    spec = tiny_replay("DQN", env=probe("Beacon"), env_config={"side": 36}, stop={"iterations": 2})
    del spec["params"]["fcnet_hiddens"]
    run = train(spec, tmp_path).runs.iloc[0]
    assert (run["model"], run["status"]) == ("nature_cnn", "finished")
    assert trainer_for(spec).algorithm.replay.stored.observations.dtype == torch.uint8
    assert prepare(spec | {"params": {}, "engine": "rllib"}).configs[0].params.model == "mlp"


@pytest.mark.parametrize(
    ("algorithm", "env", "params", "engine"),
    [
        ("DQN", "CartPole-v1", {}, "fused"),
        ("DQN", "CartPole-v1", {"num_env_runners": 1}, "rllib"),
        ("SAC", "Pendulum-v1", {}, "fused"),
        ("SAC", "Pendulum-v1", {"rollout_fragment_length": 4}, "rllib"),
        ("SAC", "CartPole-v1", {}, "rllib"),
        ("TD3", "Pendulum-v1", {}, "fused"),
    ],
)
def test_auto_takes_rllib_only_for_what_only_it_has(algorithm, env, params, engine):
    spec = {"env": env, "algorithm": algorithm, "params": params, "stop": {"steps": 1}}
    assert prepare(spec).configs[0].engine.name == engine


@pytest.mark.parametrize(
    ("algorithm", "env", "params", "message"),
    [
        ("TD3", "CartPole-v1", {}, "TD3 needs an env whose actions are a bounded Box"),
        ("TD3", "Pendulum-v1", {"lr": 1}, "set actor_lr and critic_lr"),
        ("TD3", "Pendulum-v1", {"num_env_runners": 1}, "no engine that trains TD3 supports"),
        ("SAC", "Pendulum-v1", {"train_freq": 4}, "packtune calls it train_frequency"),
        ("SAC", "CartPole-v1", {"gradient_steps": 4}, "gradient_steps=4 needs the fused engine"),
        ("DQN", "CartPole-v1", {"compile": "torch"}, "no form for compile: torch"),
        ("DQN", "CartPole-v1", {"clip_rewards": True, "num_learners": 1}, "needs the fused"),
    ],
)
def test_what_cannot_be_honoured_is_refused(algorithm, env, params, message):
    with pytest.raises(BadInput, match=message):
        prepare({"env": env, "algorithm": algorithm, "params": params, "stop": {"steps": 1}})


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.very_long
def test_it_learns(tmp_path, algorithm):
    params = {"fcnet_hiddens": [64, 64], "fcnet_activation": "relu", "train_batch_size": 64}
    if algorithm == "DQN":
        env, steps, enough = "CartPole-v1", 40_000, 120
        params |= {"lr": 1e-3, "n_step": 3}
    else:
        env, steps, enough = "Pendulum-v1", 15_000, -300
        params |= {"actor_lr": 1e-3, "critic_lr": 1e-3}
    spec = {"env": env, "algorithm": algorithm, "params": params, "seeds": 7}
    scores = train(spec | {"stop": {"steps": steps, "window": 10}}, tmp_path).runs["score"]
    assert np.median(scores) > enough
