"""Common habits in users' modules either train as they are written, or are refused."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

from packtune.engines.fused.nets.base import HeadLayout
from packtune.engines.fused.nets.module import ModuleNet
from packtune.errors import BadInput
from packtune.hyperparameters.algorithms.ppo import PPOParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import probe, tiny, tiny_replay, trainer_for

VECTOR = EnvFacts(5, "continuous", 2, shape=(5,))
HALF = {"precision": "bf16-mixed"}


class Habit(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.layer = nn.Linear(shape[0], 6)

    def forward(self, x):
        return self.layer(x / 10).tanh()


class Widening(Habit):
    def forward(self, x):
        return self.layer((x / 10).float()).tanh().float()


class WideningByHand(Habit):
    def forward(self, x):
        return functional.linear(x.float(), self.layer.weight)


class Dividing(Habit):
    def forward(self, x):
        x /= 10
        return self.layer(x).tanh()


class DividingIfLarge(Habit):
    def forward(self, x):
        if x.max() > 1:
            x /= 10
        return self.layer(x)


class Dropping(Habit):
    def forward(self, x):
        return functional.dropout(self.layer(x), 0.5, self.training)


class WithFrozenDropping(nn.Sequential):
    def __init__(self, shape):
        super().__init__(Dropping(shape).eval(), nn.Linear(6, 6))


class QuietAtFirst(Habit):
    def forward(self, x):
        return self.layer(x + 0 * np.random.randn() if self.training else x)


class Jittering(Habit):
    def forward(self, x):
        return self.layer(x + 1e-4 * np.random.randn())


class Scaling(Habit):
    def forward(self, x):
        return self.layer(x) * (0.9 if self.training else 1)


class Tracking(Habit):
    def __init__(self, shape):
        super().__init__(shape)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.count += self.training
        return self.layer(x)


class Overwriting(Habit):
    def forward(self, x):
        return self.layer(x).tanh().mul_(2)


def hooked_spectral(shape):
    return nn.utils.spectral_norm(nn.Linear(*shape, 6))


def parametrized_spectral(shape):
    return parametrizations.spectral_norm(nn.Linear(*shape, 6))


class Fourier(Habit):
    def __init__(self, shape):
        super().__init__(shape)
        self.waves = torch.tensor(self.drawn(shape[0], shape[0])).float()
        self.layer.bias.data[:2] = torch.tensor([np.random.random(), random.random()])

    def drawn(self, *shape):
        return np.random.randn(*shape)

    def forward(self, x):
        return self.layer((x @ self.waves).sin())


class Unseeded(Fourier):
    def drawn(self, *shape):
        return np.random.default_rng().normal(size=shape)


class Reshaping(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.filters, self.dense = nn.Conv2d(shape[0], 4, 3), nn.LazyLinear(5)

    def forward(self, x):
        return self.dense(self.filters(x).relu().reshape(x.size(0), -1))


class Viewing(Reshaping):
    def forward(self, x):
        return self.dense(self.filters(x).relu().view(x.size(0), -1))


class Centring(Reshaping):
    def forward(self, x):
        weight = self.filters.weight
        weight = weight - weight.view(4, -1).mean(dim=1).view(4, 1, 1, 1)
        return self.dense(functional.conv2d(x, weight).flatten(1))


def spec_of(model, params=None, algorithm="PPO", **keys):
    params = {"model": model} | (params or {})
    spec = tiny(params, **keys) if algorithm == "PPO" else tiny_replay(algorithm, params, **keys)
    del spec["params"]["fcnet_hiddens"]
    return spec


def net_of(model, env=VECTOR, device="cpu"):
    params, notes = PPOParams({"model": f"{__name__}:{model.__name__}"}), []
    net = ModuleNet(params, env, HeadLayout(3), Path(), torch.device(device), notes)
    return net, torch.from_numpy(net.initial(np.random.default_rng(0)))[None], notes


def trained(*given, **keys):
    trainer = trainer_for(spec_of(*given, **keys))
    for _ in range(2):
        trainer.iterate()
    return trainer.algorithm.backend.name, trainer.state["weights"]


@pytest.mark.parametrize(
    ("model", "params", "message"),
    [
        (hooked_spectral, {}, "its spectral_norm"),
        (parametrized_spectral, {}, "its spectral_norm"),
        (Tracking, {}, "changes its buffer 'count'"),
        (Dropping, {}, "acts differently in train"),
        (QuietAtFirst, {}, "acts differently in train"),
        (Scaling, {}, "acts differently in train"),
        (Overwriting, {}, "modified by an inplace operation"),
        (Unseeded, {}, "other results when it was built again"),
        (Fourier, HALF, "in bf16-mixed it raised .* register_buffer for 'waves'"),
        (WideningByHand, HALF, r"in bf16-mixed it raised .* in place of \.float"),
        (Fourier, {"inference_precision": "bf16"}, "register_buffer for 'waves'"),
    ],
)
def test_what_would_not_train_as_written_is_refused(model, params, message):
    with pytest.raises(BadInput, match=message):
        prepare(spec_of(model, params))


@pytest.mark.parametrize(
    "spec",
    [spec_of(WithFrozenDropping), spec_of(Fourier), spec_of(Fourier, HALF, engine="rllib")],
)
def test_what_only_looks_like_that_is_taken(spec):
    assert prepare(spec).configs[0].refusals == ()


def test_a_constructors_draws_from_numpy_and_python_follow_the_seed():
    def drawn(outer_seed):
        np.random.seed(outer_seed)
        random.seed(outer_seed)
        net, weights, _ = net_of(Fourier)
        assert np.random.random() == np.random.RandomState(outer_seed).random()
        assert random.random() == random.Random(outer_seed).random()
        other = torch.from_numpy(net.initial(np.random.default_rng(1)))[None]
        first, second = (net.named_policy(x)["encoder.net.layer.bias"] for x in (weights, other))
        assert (first != second).all()
        return net.policy(weights)(torch.ones(1, 2, 5))

    assert torch.equal(drawn(1), drawn(2))


def test_faint_noise_from_numpy_is_not_traced_as_a_constant():
    net, weights, notes = net_of(Jittering)
    policy, seen = net.policy(weights), torch.zeros(1, 2, 5)
    assert len({policy(seen).sum().item() for _ in range(4)}) > 1
    assert "draws random numbers" in notes[0]


def test_a_plain_attribute_moves_to_the_device():
    net, *_ = net_of(Fourier, device="meta")
    assert net._net.encoder.net.waves.is_meta


@pytest.mark.parametrize("shape", [(6, 6, 3), (3, 6, 6), (6, 6, 1)])
@pytest.mark.parametrize("model", [Viewing, Centring])
def test_views_of_activations_and_weights_give_the_modules_own_results(model, shape):
    env = VECTOR.seeing(shape)
    net, weights, notes = net_of(model, env)
    images = torch.randn(4, *shape)
    plain = model(env.image)
    named = net.named_policy(weights)
    plain.load_state_dict({name: named[f"encoder.net.{name}"] for name in plain.state_dict()})
    features = plain(
        (images.movedim(3, 1) if env.channels_last else images).flatten().view(4, *env.image)
    )
    wanted = functional.linear(features, named["policy_head.weight"], named["policy_head.bias"])
    wanted.sum().backward()
    seen, weights = images.flatten(1), weights.requires_grad_()
    for outputs in (net.forward(weights, seen[None])[0][0], net.of_one_run(weights[0], seen)[0]):
        torch.testing.assert_close(outputs.T, wanted)
        slopes = net.named_policy(*torch.autograd.grad(outputs.sum(), weights))
        torch.testing.assert_close(slopes["encoder.net.filters.weight"], plain.filters.weight.grad)
    assert notes == []


@pytest.mark.parametrize("mode", ["auto", "eager"])
@pytest.mark.parametrize(
    ("habit", "plain", "keys"),
    [
        (Viewing, Reshaping, {"env": probe("Beacon")}),
        (Dividing, Habit, {}),
        (Dividing, Habit, {"algorithm": "SAC"}),
    ],
)
def test_it_trains_as_the_plain_form_does(habit, plain, keys, mode):
    found, wanted = (trained(each, {"compile": mode}, **keys) for each in (habit, plain))
    assert found[0] == wanted[0]
    torch.testing.assert_close(found[1], wanted[1], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "params", [HALF, HALF | {"compile": "eager"}, {"inference_precision": "bf16"}]
)
def test_a_module_that_calls_float_trains_in_half_precision_as_the_plain_form_does(params):
    found, wanted = (trained(each, params) for each in (Widening, Habit))
    assert found[0] == wanted[0]
    assert torch.equal(found[1], wanted[1])


def test_an_observation_survives_a_change_that_depends_on_its_values():
    net, weights, _ = net_of(DividingIfLarge)
    net.of_one_run(weights[0], seen := torch.full((2, 5), 7.0))
    assert (seen == 7).all()
