"""Compares a back end with eager float32 torch, on made-up samples of its workload's shape."""

import functools
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.backends.base import Backend
from packtune.engines.fused.backends.descent import Loss
from packtune.engines.fused.backends.optimiser import AdamGroup, Optimiser
from packtune.engines.fused.backends.triton.shapes import CHUNK
from packtune.engines.fused.nets.distributions import distribution_for
from packtune.engines.fused.numbers import numbers_class
from packtune.engines.fused.state import Tensors
from packtune.engines.precision import DTYPES

_RUNS, _MINIBATCHES = 2, 2
# Fixed, so that the verdict is the same in every stack. Adam's large epsilon keeps it from blowing
# up the rounding of a gradient near 0. Any other number is 0.1.
_NUMBERS = {"lr": 0.01, "adam_epsilon": 1.0, "clip_param": 0.3, "vf_clip_param": 100.0}
_NUMBERS |= {"vf_loss_coeff": 0.5, "weight_decay": 1e-3, "vf_change_limit": 100.0}


def largest_differences(backend: Backend, loss: Loss) -> dict[str, float]:
    """The back end's relative error, by norm, in its outputs, sums, gradient and so on."""
    work, eager = backend.workload, Backend(backend.workload)
    samples = _made_up_samples(eager)
    dtypes = DTYPES[work.params.precision], DTYPES[work.params.inference_precision]
    ours = _results(backend, loss, *dtypes, *samples)
    torchs = _results(eager, loss, torch.float32, torch.float32, *samples)
    return {
        name: ((ours[name].float() - expected).norm() / expected.norm()).item()
        for name, expected in torchs.items()
    }


@torch.no_grad()
def _made_up_samples(eager: Backend) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Weights, observations, PPO's table and an order. No ratio is near the clip's edge."""
    work, generator = eager.workload, np.random.default_rng(0)
    tensor = functools.partial(torch.tensor, dtype=torch.float32, device=work.setup.device)
    size = min(work.params.minibatch_rows, CHUNK + 9)
    rows, axes = _MINIBATCHES * size, work.setup.env.action_size

    def normal(*shape: int) -> Tensor:
        return tensor(generator.standard_normal((_RUNS, *shape)))

    is_discrete = work.setup.env.actions == "discrete"
    space: Any = gym.spaces.Discrete(axes) if is_discrete else gym.spaces.Box(-1, 1, (axes,))
    distribution = distribution_for(space, work.setup.device)
    weights = tensor(np.stack([eager.net.initial(generator) for _ in range(_RUNS)]))
    observations = normal(rows, work.setup.env.observation_size)
    outputs = eager.net.policy(weights)(observations)
    actions = distribution.encode(distribution.sample(outputs, normal(axes, rows)))
    log_prob = distribution.log_prob(distribution.canonical(outputs), actions)
    old = distribution.canonical(outputs + 0.1 * normal(*outputs.shape[1:]))
    shift, weight = (tensor(generator.choice(each, (_RUNS, rows))) for each in ([-1, 0, 1], [1, 0]))
    rest = log_prob + shift, normal(rows), 1 + normal(rows), weight
    columns = torch.stack([torch.zeros_like(weight), *rest], dim=1)
    table = torch.cat([actions, old, columns], dim=1).mT.contiguous()
    order = tensor(np.stack([generator.permutation(rows) for _ in range(_RUNS)])).int()
    return weights, observations, table, order.view(_RUNS, _MINIBATCHES, size)


def _results(
    backend: Backend,
    loss: Loss,
    learns_in: torch.dtype,
    acts_in: torch.dtype,
    weights: Tensor,
    observations: Tensor,
    table: Tensor,
    order: Tensor,
) -> Tensors:
    params, optimiser = backend.workload.params, Optimiser([AdamGroup()])
    kind: type = type(params)
    fields = numbers_class(kind)._fields
    numbers = numbers_class(kind)(
        *(weights.new_full((_RUNS, 1), _NUMBERS.get(n, 0.1)) for n in fields)
    )
    blank = optimiser.initial_state(backend.net.size)
    state = {name: weights.new_tensor(np.stack([each] * _RUNS)) for name, each in blank.items()}
    state["weights"] = weights.clone()
    descent = backend.descent(loss, optimiser, learns_in)
    acting = observations[:, : params.num_envs_per_env_runner]
    return {
        "the policy's outputs": backend.net.policy(weights.to(acts_in))(acting),
        "the values": backend.values(weights.to(learns_in), observations) + 1,
        "a sum": backend.reductions.sum(table.mT, 2),
        "a running sum": backend.reductions.accumulate(table, table.sigmoid(), backwards=True),
        "the losses": descent.steps(state, observations, table, order, numbers),
        "the gradient": state["mean"],
        "the weights' change": state["weights"] - weights,
    }
