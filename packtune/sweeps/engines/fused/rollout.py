"""Collects one batch for every run of a stack."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.search_spaces.parameters import Params
from packtune.sweeps.devices import DTYPES
from packtune.sweeps.engines.fused import normalisers
from packtune.sweeps.engines.fused.distributions import Distribution
from packtune.sweeps.engines.fused.lanes import Lane
from packtune.sweeps.engines.fused.mlp import StackedMlp
from packtune.sweeps.engines.fused.stack_envs import StackEnvs, Tensors
from packtune.sweeps.seeding import Stream


class Rollout(NamedTuple):
    """T steps of N envs. `real` is false on the step that an env spends on its reset."""

    observations: Tensor  # [runs, T + 1, N, features], float32
    outputs: Tensor  # [runs, outputs, T, N]
    actions: Tensor  # [runs, A, T, N]
    rewards: Tensor  # [runs, T, N], like the rest
    terminated: Tensor
    done: Tensor
    real: Tensor


def rollout_length(params: Params) -> int:
    return math.ceil(params["train_batch_size"] / params["num_envs_per_env_runner"])


class Sampler:
    def __init__(
        self, params: Params, model: StackedMlp, distribution: Distribution, envs: StackEnvs
    ) -> None:
        self._model, self._distribution, self._envs = model, distribution, envs
        self._steps, self._count = rollout_length(params), params["num_envs_per_env_runner"]
        self._dtype = DTYPES[params["inference_precision"]]
        self.computed_in: torch.dtype | None = None

    @torch.no_grad()
    def collect(self, lanes: Sequence[Lane], state: Tensors) -> Rollout:
        distribution, moments = self._distribution, state.get("observation_moments")
        policy = self._model.policy(state["weights"].to(self._dtype))
        current = state["observation"]
        observations = current.new_empty(len(lanes), self._steps + 1, *current.shape[1:])
        outputs, actions = [], []
        self._envs.begin(lanes, state, self._steps)
        for step, noise in enumerate(self._noise(lanes, current.device).unbind(1)):
            if moments is not None:
                normalisers.absorb(moments, current.mT)
                current = normalisers.normalised_observations(moments, current)
            observations[:, step] = current
            outputs.append(policy(current))
            actions.append(distribution.sample(outputs[-1].float(), noise))
            current = self._envs.step(step, distribution.for_env(actions[-1]))
        state["observation"].copy_(current)
        if moments is not None:
            current = normalisers.normalised_observations(moments, current)
        observations[:, -1] = current
        self.computed_in = outputs[-1].dtype
        rewards, terminated, done = self._envs.finish(state)
        real = ~torch.cat([state["done"][:, None], done[:, :-1]], dim=1)
        state["done"].copy_(done[:, -1])
        return Rollout(
            observations,
            torch.stack(outputs, dim=2).float(),
            torch.stack(actions, dim=2),
            torch.where(real, rewards, 0.0),
            terminated,
            done & real,
            real,
        )

    def _noise(self, lanes: Sequence[Lane], device: torch.device) -> Tensor:
        """[runs, T, noise_size, N], drawn on the host so that it is the same on every device."""
        shape = len(lanes), self._steps, self._distribution.noise_size, self._count
        noise = np.empty(shape, np.float32)
        for lane, out in zip(lanes, noise, strict=True):
            self._distribution.draw_noise(lane.streams[Stream.ACTIONS], out)
        return self._distribution.shape_noise(torch.from_numpy(noise).to(device))
