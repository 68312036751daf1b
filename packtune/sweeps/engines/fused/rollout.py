"""Collects one batch for every run of a stack."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.search_spaces.batches import rollout_length
from packtune.search_spaces.parameters import Params
from packtune.sweeps.devices import DTYPES
from packtune.sweeps.engines.fused import normalisers
from packtune.sweeps.engines.fused.capture import Replayed
from packtune.sweeps.engines.fused.distributions import Distribution
from packtune.sweeps.engines.fused.lanes import Lane
from packtune.sweeps.engines.fused.model import Model
from packtune.sweeps.engines.fused.module_model import ModuleModel
from packtune.sweeps.engines.fused.optimiser import Tensors
from packtune.sweeps.engines.fused.stack_envs import StackEnvs
from packtune.sweeps.engines.fused.transfers import to_device
from packtune.sweeps.seeding import Stream

Act = Callable[[Tensor, Tensor], tuple[Tensor, ...]]


class Rollout(NamedTuple):
    """T steps of N envs. `terminated` ends the bootstrap, and `done` the episode. `real` is false
    on the step that an env spends on its reset. `values` are there where they came for free."""

    observations: Tensor  # [runs, T + 1, N, features], float32 or uint8
    outputs: Tensor  # [runs, outputs, T, N]
    actions: Tensor  # [runs, A, T, N]
    values: Tensor  # [runs, T x N], or [runs, 0]
    rewards: Tensor  # [runs, T, N], like the rest
    terminated: Tensor
    done: Tensor
    real: Tensor


class Sampler:
    def __init__(
        self, params: Params, model: Model, distribution: Distribution, envs: StackEnvs
    ) -> None:
        self._distribution, self._envs = distribution, envs
        self._steps, self._count = rollout_length(params), params["num_envs_per_env_runner"]
        self._dtype, self._captures = DTYPES[params["inference_precision"]], params["cuda_graphs"]
        self._policy = model.policy
        # A shared CNN's features cost nearly all, so the learner need not compute them again.
        is_alike = params["vf_share_layers"] and self._dtype == DTYPES[params["precision"]]
        if is_alike and isinstance(model, ModuleModel):
            self._policy = model.policy_and_values
        self._replayed: Replayed | None = None
        self._decide: Any = self._act
        self.computed_in: torch.dtype | None = None

    def compile_with(self, compiler: Callable[[Any], Any]) -> None:
        self._decide = compiler(self._act)

    def close(self) -> None:
        self._replayed = None

    @torch.no_grad()
    def collect(self, lanes: Sequence[Lane], state: Tensors) -> Rollout:
        """A graph holds the whole rollout where the envs are on the device, and else one step."""
        noise = self._noise(lanes, state["weights"].device), self._envs.noise(lanes, self._steps)

        def play(*drawn: Tensor) -> Rollout:
            return self._play(lanes, state, self._actor(state), *drawn)

        if not self._captures:
            rollout = play(*noise)
        elif self._envs.on_device:
            self._replayed = self._replayed or Replayed(play)
            rollout = self._replayed(*noise)
        else:
            self._replayed = self._replayed or Replayed(lambda *given: self._actor(state)(*given))
            rollout = self._play(lanes, state, self._replayed, *noise)
        return rollout

    def _actor(self, state: Tensors) -> Act:
        policy = self._policy(state["weights"].to(self._dtype))
        return functools.partial(self._decide, policy, state.get("observation_moments"))

    def _act(
        self,
        policy: Callable[[Tensor], Tensor],
        moments: Tensor | None,
        seen: Tensor,
        noise: Tensor,
    ) -> tuple[Tensor, ...]:
        """-> what the policy saw, its outputs, its actions, and those as the envs take them."""
        if moments is not None:
            normalisers.absorb(moments, seen.mT)
            seen = normalisers.normalised_observations(moments, seen)
        outputs = policy(seen)
        actions = self._distribution.sample(outputs[:, : self._distribution.outputs].float(), noise)
        return seen, outputs, actions, self._distribution.for_env(actions)

    def _play(
        self, lanes: Sequence[Lane], state: Tensors, act: Act, noise: Tensor, env_noise: Tensor
    ) -> Rollout:
        current = state["observation"]
        observations = current.new_empty(len(current), self._steps + 1, *current.shape[1:])
        outputs, actions = [], []
        self._envs.begin(lanes, state, env_noise)
        steps = zip(observations.unbind(1), noise.unbind(1), strict=False)
        for step, (slot, drawn) in enumerate(steps):
            seen, output, action, for_env = act(current, drawn)
            slot.copy_(seen)
            outputs.append(output)
            actions.append(action)
            current = self._envs.step(step, for_env)
        state["observation"].copy_(current)
        if "observation_moments" in state:
            current = normalisers.normalised_observations(state["observation_moments"], current)
        observations[:, -1] = current
        self.computed_in = outputs[-1].dtype
        rewards, terminated, done = self._envs.finish(state)
        real = ~torch.cat([state["done"][:, None], done[:, :-1]], dim=1)
        state["done"].copy_(done[:, -1])
        heads, count = torch.stack(outputs, dim=2).float(), self._distribution.outputs
        return Rollout(
            observations,
            heads[:, :count].contiguous(),
            torch.stack(actions, dim=2),
            heads[:, count:].flatten(1),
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
        return self._distribution.shape_noise(to_device(noise, device))
