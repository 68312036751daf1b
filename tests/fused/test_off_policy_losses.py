"""The losses, gradients and updates of DQN, SAC and TD3 are those of Stable-Baselines3."""

from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from packtune.engines.fused.backends.updates import Round
from packtune.engines.fused.replay.buffers import Transitions
from tests.fused.each_number import numbers_of
from tests.helpers import tiny_replay, trainer_for

HIDDENS, SIZE, RATE, UPDATES = [24, 10], 150, 0.01, 4
SHARED = {"fcnet_hiddens": HIDDENS, "fcnet_activation": "relu", "train_batch_size": SIZE}
SHARED |= {"tau": 0.3, "target_network_update_freq": 0}
RATES = {"actor_lr": RATE, "critic_lr": RATE}
PLAIN_DQN = {"lr": RATE, "double_q": False, "dueling": False, "grad_clip": 0.1, "tau": 0}
CASES = {
    "DQN": ("DQN", PLAIN_DQN, {"max_grad_norm": 0.1}),
    "SAC": ("SAC", RATES | {"alpha_lr": RATE, "initial_alpha": 0.5}, {"ent_coef": "auto_0.5"}),
    "fixed SAC": ("SAC", RATES | {"tune_alpha": False, "initial_alpha": 0.2}, {"ent_coef": 0.2}),
    "TD3": ("TD3", RATES | {"target_noise": 0.6}, {"target_policy_noise": 0.6}),
}


def linears(*modules):
    return [each for m in modules for each in m.modules() if isinstance(each, torch.nn.Linear)]


def pairs(algorithm, theirs, ours, critics):
    """Each of their parameters, with the view of `ours` [1, size] that stands for it."""
    if critics:
        layers = algorithm.critics.unpadded(ours)
        for tower, net in enumerate(theirs.q_networks):
            for (weight, bias), layer in zip(layers, linears(net), strict=True):
                yield from [(layer.weight, weight[tower]), (layer.bias, bias[tower, :, 0])]
        return
    *hidden, head = algorithm.net.unpadded(ours)
    first = 0
    for index, layer in enumerate(linears(theirs)):
        weight, bias = hidden[index] if index < len(hidden) else head
        rows = slice(first, first + layer.out_features)
        first += layer.out_features if index >= len(hidden) else 0
        yield from [(layer.weight, weight[0, rows]), (layer.bias, bias[0, rows, 0])]


def nets_of(model):
    """Our prefix for each of their nets, with that net, its target and its optimiser."""
    if isinstance(model, sb3.DQN):
        return [("", model.q_net, model.q_net_target, model.policy.optimizer)]
    return [
        ("", model.actor, getattr(model, "actor_target", None), model.actor.optimizer),
        ("critic_", model.critic, model.critic_target, model.critic.optimizer),
    ]


def their_step(model, batch, noise):
    """Their noise is drawn in other calls, and for SAC in the other order."""
    model.replay_buffer = mock.Mock(sample=lambda *_, **__: batch)
    model.set_logger(logger := Logger(None, []))
    with (
        mock.patch(
            "torch.distributions.normal._standard_normal", side_effect=noise.T.chunk(2, 1)[::-1]
        ),
        mock.patch("torch.Tensor.normal_", lambda _, mean, std: std * noise.T),
    ):
        model.train(1, SIZE)
    return logger.name_to_value


@pytest.mark.parametrize("mode", ["auto", "eager"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_each_loss_gradient_and_update_is_stable_baselines3s(case, mode):
    name, params, settings = CASES[case]
    env = "Acrobot-v1" if name == "DQN" else "Reacher-v5"
    trainer = trainer_for(tiny_replay(name, SHARED | params | {"compile": mode}, env=env))
    algorithm, state, facts = trainer.algorithm, trainer.state, trainer.algorithm.setup.env
    assert algorithm.backend.name == {"auto": "kernel", "eager": "eager"}[mode]
    options = {"learning_rate": RATE, "tau": 0.3, "buffer_size": 1, "device": "cpu"}
    model = getattr(sb3, name)(
        "MlpPolicy", gym.make(env), policy_kwargs={"net_arch": HIDDENS}, **options, **settings
    )
    torch.manual_seed(0)
    for prefix, net, target, _ in nets_of(model):
        if target:
            state[f"{prefix}target"] *= 1.5
        for module, entry in [(net, "weights"), (target, "target")][: 2 if target else 1]:
            for theirs, ours in pairs(algorithm, module, state[prefix + entry], prefix):
                theirs.data.copy_(ours)

    for update in range(UPDATES):
        seen, rewards = torch.randn(SIZE, 2, facts.observation_size), 2 * torch.randn(SIZE, 1)
        actions = torch.rand(SIZE, 2) * 2 - 1 if facts.axes else torch.randint(3, (SIZE, 1))
        ended, noise = (
            (torch.rand(SIZE, 1) < 0.3).float(),
            torch.randn(algorithm.update_noise, SIZE),
        )
        logged = their_step(
            model, ReplayBufferSamples(seen[:, 0], actions, seen[:, 1], ended, rewards), noise
        )
        stored = Transitions(seen[None], torch.cat([actions, rewards, 0.99 * (1 - ended)], 1)[None])
        picks, moves = torch.arange(SIZE)[None, None], [algorithm.moves_actor(update)]
        round_ = Round(
            stored, np.array([[0, SIZE]]), picks, noise[None, None], np.ones(1, bool), moves
        )
        row = algorithm.updates.take(
            state, round_, numbers_of(trainer.members, torch.device("cpu"))
        )[0]
        found = dict(zip(algorithm.statistics, row.tolist(), strict=False))

        names = {"loss": "critic_loss", "ent_coef": "alpha"} | {n: n for n in found}
        compared = {n: logged[f"train/{n}"] for n in names if f"train/{n}" in logged}
        assert compared
        assert {n: found[names[n]] for n in compared} == pytest.approx(compared, rel=1e-4)
        for prefix, net, target, optimiser in nets_of(model):
            # Adam's first moment is a running mean of the gradients.
            for theirs, ours in pairs(algorithm, net, state[f"{prefix}mean"], prefix):
                mean = optimiser.state[theirs].get("exp_avg", torch.zeros_like(ours))
                torch.testing.assert_close(ours, mean, rtol=1e-3, atol=1e-6)
            for module, entry in [(net, "weights"), (target, "target")][: 2 if target else 1]:
                for theirs, ours in pairs(algorithm, module, state[prefix + entry], prefix):
                    torch.testing.assert_close(ours, theirs.data, rtol=0, atol=RATE / 50)
    assert state["mean"].abs().max() > 1e-4
