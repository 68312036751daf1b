"""Recurrent PPO."""

import numpy as np
import pytest
import torch

import packtune
from packtune.engines.fused.nets.base import HeadLayout
from packtune.engines.fused.nets.lstm import StackedLstm
from packtune.errors import BadInput
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import fingerprints, learnt, probe, tiny, train, trainer_for, written
from tests.written_envs import LENGTH, Cue

LSTM = {"use_lstm": True, "lstm_cell_size": 10, "max_seq_len": 6}
LEARNS = {"lr": 0.01, "num_envs_per_env_runner": 16, "train_batch_size": 384, "num_epochs": 4}
LEARNS |= {"minibatch_size": 192, "use_kl_loss": False}


@pytest.mark.parametrize("shared", [False, True])
def test_outputs_and_gradients_are_those_of_torchs_lstm(shared):
    features, cells, steps, sequences = 3, 10, 7, 5
    layout = HeadLayout(2, 0, shared)._replace(cells=cells, sequence_length=steps)
    net = StackedLstm(features, [6], "tanh", layout)
    weights = torch.from_numpy(net.initial(np.random.default_rng(0)))[None].requires_grad_()
    named = {
        n: each.clone().requires_grad_() for n, each in net.named_policy(weights.detach()).items()
    }
    generator = torch.Generator().manual_seed(0)
    seen = torch.randn(sequences, steps, features, generator=generator)
    keeps = (torch.rand(sequences, steps, 1, generator=generator) > 0.2).float()
    rows = torch.cat([seen, keeps, torch.zeros(sequences, steps, net.memory_size)], dim=2)
    ours = net.forward(weights, rows.flatten(0, 1)[None]).outputs[0].T.unflatten(0, (sequences, -1))

    state, theirs = [torch.zeros(sequences, cells)] * 2, []
    for step in range(steps):
        inputs = (seen[:, step] @ named["0.weight"].T + named["0.bias"]).tanh()
        cell = [named[f"lstm.{name}"] for name in ("weight_ih", "weight_hh", "bias")]
        state = torch.lstm_cell(
            inputs, [each * keeps[:, step] for each in state], *cell, 0 * cell[2]
        )
        theirs.append(state[0] @ named["head.weight"].T + named["head.bias"])
    torch.testing.assert_close(ours, torch.stack(theirs, dim=1))
    ours.sin().sum().backward(), torch.stack(theirs).sin().sum().backward()
    for name, gradient in net.named_policy(weights.grad).items():
        torch.testing.assert_close(gradient, named[name].grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (written("Cue"), {}),
        (probe("Drift"), {}),
        (written("batch_of"), {"mode": "SAME_STEP"}),
    ],
    ids=["plain", "torch", "resets at once"],
)
def test_learning_sees_the_very_policy_that_acted(env, settings):
    """Sequences start within episodes and cross their ends. A wrong memory would show as KL."""
    trainer = trainer_for(tiny(LSTM | {"lr": 1e-12}, env=env, env_config=settings))
    trainer.state["weights"].mul_(4)
    for _ in range(2):
        (result,) = trainer.iterate().values()
        assert abs(result.statistics["kl"]) < 1e-6


@pytest.mark.parametrize(
    ("env", "params"),
    [
        ("CartPole-v1", {"num_envs_per_env_runner": 3, "train_batch_size": 99}),
        pytest.param("Pendulum-v1", {"normalize_observations": True}, marks=pytest.mark.long),
        pytest.param(probe("Drift"), {"vf_share_layers": True}, marks=pytest.mark.long),
        pytest.param("CartPole-v1", {"precision": "bf16-mixed"}, marks=pytest.mark.long),
        pytest.param("CartPole-v1", {"lstm_cell_size": 256}, marks=pytest.mark.long),
    ],
)
@pytest.mark.slow
def test_it_has_the_same_bits_in_any_stack_and_after_a_resume(tmp_path, env, params):
    spec = tiny(LSTM | params, env=env, seeds=5)
    whole = train(spec, tmp_path / "whole")
    assert len(set(fingerprints(whole).values())) == 5
    train(spec | {"seeds": [4], "stop": {"iterations": 1}}, tmp_path / "parts")
    train(spec | {"seeds": [4, 2], "stop": {"iterations": 2}}, tmp_path / "parts")
    assert learnt(train(spec, tmp_path / "parts")).equals(learnt(whole))


@pytest.mark.slow
def test_it_remembers_a_cue_also_when_exported_and_an_mlp_stays_at_chance(tmp_path):
    spec = tiny(LEARNS | LSTM, env=written("Cue"), stop={"steps": 20_000, "reward": 0.97})
    assert train(spec, tmp_path / "lstm").runs["score"].item() >= 0.97
    without = spec | {"params": tiny(LEARNS)["params"], "stop": {"steps": 20_000, "window": 1000}}
    assert train(without, tmp_path / "mlp").runs["score"].item() == pytest.approx(0.5, abs=0.06)

    packtune.export(tmp_path / "lstm", tmp_path / "best", onnx=False)
    policy = packtune.load_policy(tmp_path / "best", env := Cue())
    for seed in range(10):
        policy.reset()
        seen, _ = env.reset(seed=seed)
        for _ in range(LENGTH):
            seen, reward, *_ = env.step(policy(seen))
        assert reward == 1


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (tiny(LSTM | {"model": "impala_cnn"}, env=probe("Beacon")), "use_lstm needs model mlp"),
        (tiny(LSTM, engine="rllib"), "use_lstm.* needs the fused engine"),
    ],
)
def test_what_it_cannot_be_combined_with_is_refused(spec, message):
    with pytest.raises(BadInput, match=message):
        prepare(spec)
