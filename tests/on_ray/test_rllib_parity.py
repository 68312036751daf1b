"""On one batch with the same weights, the fused loss and gradients are RLlib's."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.core.columns import Columns

from packtune.engines.fused.algorithms.ppo import Targets
from packtune.engines.rllib.settings import algorithm_config
from packtune.sweeps.preparation.preparing import prepare
from tests.fused.each_number import numbers_of
from tests.helpers import tiny, trainer_for

SAMPLES = 50


def linear_layers(*nets):
    return [each for net in nets for each in net.modules() if isinstance(each, torch.nn.Linear)]


def matching_parts(module, model, flat):
    """Pairs of an RLlib parameter and the view of `flat` that stands for it."""
    layers, free = model.unpadded(flat), model.split(flat)[1]
    (policy_head,), (value_head,) = linear_layers(module.pi), linear_layers(module.vf)
    encoder = module.encoder
    towers = [encoder.encoder] if model.shared else [encoder.actor_encoder, encoder.critic_encoder]
    for tower, net in enumerate(towers):
        for layer, (weight, bias) in zip(linear_layers(net), layers[:-1], strict=True):
            yield from [(layer.weight, weight[tower]), (layer.bias, bias[tower, :, 0])]
    weight, bias = layers[-1]
    value = slice(-1, None) if model.shared else slice(0, 1)
    yield policy_head.weight, weight[0, : model.outputs]
    yield policy_head.bias, bias[0, : model.outputs, 0]
    yield from [(value_head.weight, weight[-1, value]), (value_head.bias, bias[-1, value, 0])]
    if model.free_outputs:
        yield module.pi.log_std, free[0, :, 0]


@pytest.mark.parametrize(
    ("env", "params"),
    [
        ("CartPole-v1", {}),
        ("Acrobot-v1", {"vf_share_layers": True, "fcnet_activation": "relu", "use_kl_loss": False}),
        ("Pendulum-v1", {}),
        ("Pendulum-v1", {"free_log_std": True, "fcnet_activation": "silu", "vf_clip_param": None}),
    ],
)
@pytest.mark.parametrize("mode", ["kernel", "eager"])
def test_loss_and_gradients_match_rllibs_learner(env, params, mode):
    shared = {"fcnet_hiddens": [32, 24], "entropy_coeff": 0.03, "vf_loss_coeff": 0.7}
    spec = tiny(shared | {"clip_param": 0.2} | params, env=env)
    trainer, prepared = trainer_for(spec), prepare(spec)
    params = prepared.configs[0].params
    learner = algorithm_config(params).environment(env).build_learner(env=gym.make(env))
    module, weights = learner.module["default_policy"], trainer.state["weights"]
    with torch.no_grad():
        for parameter, view in matching_parts(module, trainer.algorithm.net, weights):
            parameter.copy_(view)

    torch.manual_seed(0)
    observations = torch.randn(SAMPLES, prepared.runs[0].env.facts.observation_size)
    with torch.no_grad():
        old = module.forward_train({Columns.OBS: observations})[Columns.ACTION_DIST_INPUTS]
    old = old + 0.4 * torch.randn_like(old)
    behaviour = module.get_train_action_dist_cls().from_logits(old)
    actions = behaviour.sample()
    batch = {
        Columns.OBS: observations,
        Columns.ACTIONS: actions,
        Columns.ACTION_DIST_INPUTS: old,
        Columns.ACTION_LOGP: behaviour.logp(actions),
        Columns.ADVANTAGES: torch.randn(SAMPLES),
        Columns.VALUE_TARGETS: 3 * torch.randn(SAMPLES),
        Columns.LOSS_MASK: torch.rand(SAMPLES) > 0.2,
    }
    batches = {"default_policy": batch}
    losses = learner.compute_losses(fwd_out=learner.module.forward_train(batches), batch=batches)
    learner.compute_gradients(losses)

    distribution = trainer.algorithm.distribution
    encoded = distribution.encode(actions.reshape(SAMPLES, -1).T[None])
    canonical = distribution.canonical(old.T[None])
    rows = (Columns.ADVANTAGES, Columns.VALUE_TARGETS, Columns.LOSS_MASK)
    targets = Targets(
        encoded,
        canonical,
        torch.zeros(1, 1, SAMPLES),
        distribution.log_prob(canonical, encoded)[:, None],
        *(batch[name].float()[None, None] for name in rows),
    )
    numbers = numbers_of(trainer.members, weights.device)._replace(
        kl_coeff=trainer.state["kl_coeff"]
    )
    ours, seen, table = trainer.algorithm, observations[None], torch.cat(targets, dim=1)
    if mode == "kernel":
        order = torch.arange(SAMPLES, dtype=torch.int32).view(1, 1, -1)
        statistics = ours.descent.steps(trainer.state, seen, table.mT.contiguous(), order, numbers)
        # After its first step, Adam's mean is a tenth of the gradient.
        gradient = 10 * trainer.state["mean"]
    else:
        gradient, statistics = ours.descent.gradient(trainer.state, seen, table, numbers, SAMPLES)

    assert statistics[0, 0].item() == pytest.approx(losses["default_policy"].item(), abs=1e-5)
    for parameter, view in matching_parts(module, trainer.algorithm.net, gradient):
        assert parameter.grad.abs().max() > 1e-4
        np.testing.assert_allclose(view, parameter.grad, atol=1e-5, rtol=0)
        view.zero_()
    assert not gradient.any(), "padding and idle outputs get no gradient"
