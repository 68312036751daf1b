"""What PPO needs to follow Stable-Baselines3 and CleanRL."""

from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.logger import Logger

from packtune.engines.fused.algorithms.policy_gradient import worse_of_clipped
from tests.fused.each_number import numbers_of
from tests.helpers import fingerprints, tiny, train, trainer_for

CPU = torch.device("cpu")


def test_the_clipped_value_loss_against_values_worked_out_by_hand():
    """The old value is 0, the target 1 and the limit 0.25."""
    values = torch.tensor([0.125, 0.5, -0.5, 2.0], requires_grad=True)
    errors = (worse_of_clipped(values, torch.zeros(4), torch.ones(4), torch.tensor(0.25)) - 1) ** 2
    assert errors.tolist() == [0.875**2, 0.75**2, 1.5**2, 1]
    assert torch.autograd.grad(errors.sum(), values)[0].tolist() == [-1.75, 0, -3, 2]


@pytest.mark.parametrize("shared", [False, True])
def test_orthogonal_weights_have_their_gains_and_no_biases(shared):
    params = {"weight_init": "orthogonal", "fcnet_hiddens": [10, 6], "vf_share_layers": shared}
    trainer = trainer_for(tiny(params))
    layers = trainer.algorithm.net.unpadded(trainer.state["weights"])
    *hidden, head = (weight for weight, _ in layers)
    value = head[0, 2:] if shared else head[1, :1]
    parts = [(tower, 2**0.5) for layer in hidden for tower in layer]
    for part, gain in [*parts, (head[0, :2], 0.01), (value, 1)]:
        assert torch.linalg.svdvals(part).tolist() == pytest.approx([gain] * min(part.shape), 1e-5)
    assert not any(bias.any() for _, bias in layers)


@pytest.mark.parametrize("mode", ["auto", "eager"])
@pytest.mark.parametrize(("scaled", "factor"), [(True, 2), (False, 1)])
def test_an_action_is_scaled_to_its_box_or_only_clipped(mode, scaled, factor):
    """Pendulum's box is [-2, 2], and its reward falls by 0.001 u^2."""
    trainer = trainer_for(tiny({"scale_actions": scaled, "compile": mode}, env="Pendulum-v1"))
    rollout = trainer.sampler.collect(trainer.members, trainer.state)
    cosine, sine, speed = rollout.observations[0, :-1].double().unbind(2)
    cost = -rollout.rewards[0] - torch.atan2(sine, cosine) ** 2 - 0.1 * speed**2
    expected = (factor * rollout.actions[0, 0]).clamp(-2, 2).double() ** 2
    torch.testing.assert_close(1000 * cost, expected, rtol=0, atol=0.01)


@pytest.mark.parametrize("bootstraps", [True, False])
def test_a_truncated_episode_is_bootstrapped_or_not(bootstraps):
    params = {"bootstrap_truncated": bootstraps, "num_envs_per_env_runner": 1}
    trainer = trainer_for(tiny(params, env="tests.replay_envs:Counts"))
    rollout = trainer.sampler.collect(trainer.members, trainer.state)
    rollout = rollout._replace(rewards=rollout.rewards.float())
    numbers = numbers_of(trainer.members, CPU)
    targets = trainer.algorithm.targets(trainer.state, rollout, torch.zeros(1, 0), numbers)
    final = 0.99 * targets.old_value[0, 0, 3].item()
    assert (final != 0, rollout.done[0, 2].item()) == (True, True)
    assert targets.value[0, 0, 2].item() == pytest.approx(1 + final if bootstraps else 1)


@pytest.mark.parametrize("mode", ["auto", "eager"])
@pytest.mark.slow
def test_under_its_preset_an_update_is_stable_baselines3s(mode):
    rows, size, epochs = 96, 32, 2
    params = {"train_batch_size": rows, "minibatch_size": size, "num_epochs": epochs, "lr": 0.003}
    spec = {"env": "Pendulum-v1", "preset": "sb3", "params": params | {"compile": mode}}
    trainer = trainer_for(spec | {"stop": {"steps": 1}})
    ppo, state = trainer.algorithm, trainer.state
    model = sb3.PPO("MlpPolicy", gym.make("Pendulum-v1"), 0.003, rows, size, epochs, device="cpu")
    policy, (first, second, head) = model.policy, ppo.net.unpadded(state["weights"])
    nets = policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net
    pairs = [(policy.log_std, ppo.net.log_std_biases(state["weights"], 1)[:, 0])]
    for tower, (net, last) in enumerate(
        zip(nets, (policy.action_net, policy.value_net), strict=True)
    ):
        for layer, (weight, bias) in [(net[0], first), (net[2], second), (last, head)]:
            pairs += [(layer.weight, weight[tower]), (layer.bias, bias[tower, :, 0])]
    for theirs, ours in pairs:
        theirs.data.copy_(ours)
    before = state["weights"].clone()

    rollout = trainer.sampler.collect(trainer.members, state)
    seen, actions = rollout.observations[0], rollout.actions[0].permute(1, 2, 0)
    with torch.no_grad():
        for step in range(rows):
            value, log_prob, _ = policy.evaluate_actions(seen[step], actions[step])
            given = seen[step], actions[step], rollout.rewards[0, step]
            model.rollout_buffer.add(*(x.numpy() for x in given), np.zeros(1), value, log_prob)
        last = policy.predict_values(seen[-1])
    model.rollout_buffer.compute_returns_and_advantage(last, np.zeros(1))
    order = ppo.shuffled_rows(trainer.members)
    model.set_logger(Logger(None, []))
    with mock.patch("numpy.random.permutation", side_effect=order.view(epochs, rows).numpy()):
        model.train()
    rollout = rollout._replace(rewards=rollout.rewards.float())
    ppo.learn(state, rollout, order, numbers_of(trainer.members, CPU))
    assert (state["weights"] - before).abs().max() > 0.01
    for theirs, ours in pairs:
        torch.testing.assert_close(ours, theirs.data, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "more", [{}, {"compile": "eager"}, {"use_lstm": True, "lstm_cell_size": 8}]
)
@pytest.mark.slow
def test_under_cleanrls_preset_a_run_has_the_same_bits_alone_and_stacked(tmp_path, more):
    params = {"train_batch_size": 99, "minibatch_size": 21, "num_epochs": 2} | more
    spec = {"env": "Pendulum-v1", "preset": "cleanrl", "params": params, "stop": {"steps": 250}}
    alone, stacked = (
        fingerprints(train(spec | {"seeds": seeds}, tmp_path / str(len(seeds))))
        for seeds in ([3], [1, 2, 3, 4, 5])
    )
    assert alone.items() <= stacked.items()
