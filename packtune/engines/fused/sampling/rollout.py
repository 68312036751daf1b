"""Collects one batch for every run of a stack."""

import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.algorithms.base import ActingNet, Decision, FusedAlgorithm, Rollout
from packtune.engines.fused.device.capture import CapturedGraph
from packtune.engines.fused.members import Member
from packtune.engines.fused.normalisers import add_to_moments, normalised_observations
from packtune.engines.fused.sampling.acting import EnvsAndMemory
from packtune.engines.fused.sampling.host_envs import HostEnvs
from packtune.engines.fused.sampling.steps import PolicyInput, StackEnvs
from packtune.engines.fused.state import MOMENTS, Arrays, Tensors
from packtune.engines.precision import DTYPES
from packtune.envs.stepping.metrics import wanted_info
from packtune.envs.stepping.run_envs import FINAL
from packtune.hyperparameters.groups.stackable import StackableParams

# One step of the policy: (its input, its noise) -> (the observation that it saw, its decision).
Act = Callable[[PolicyInput, Tensor], tuple[Tensor, Decision]]
Playing = Generator[Tensor, Tensor, Rollout]
"""Yields each step's actions, and steps the envs once they are sent back."""
_LIVES = "lives"


class Sampling(Protocol):
    """What a stack needs of whatever plays its training policy. samplers.py chooses that."""

    compiler: str | None
    """Of the back end that acts."""
    changed_bits: str | None
    """What it does that rounds or scores otherwise than the first release did."""

    @property
    def computed_in(self) -> torch.dtype | None: ...

    @property
    def env_seconds(self) -> float | None:
        """The time that the last batch spent in envs on the host. None for envs on the device."""

    def start_envs(self, member: Member) -> Arrays:
        """A run's entries of the state for new episodes."""

    def reopen(self, member: Member, saved: bytes) -> None:
        """As in `StackEnvs`, like the next two."""

    def save(self, member: Member) -> bytes | None: ...

    def is_movable(self, member: Member) -> bool: ...

    def collect(self, members: Sequence[Member], state: Tensors) -> Rollout: ...

    def close(self) -> None: ...


class Sampler(EnvsAndMemory):
    """Plays the training policy. It normalises observations, and keeps their running moments.

    `env_entries` names the entries of the state that have a column for each env.
    """

    def __init__(
        self, params: StackableParams, algorithm: FusedAlgorithm[Any], envs: StackEnvs
    ) -> None:
        lives = {_LIVES: np.array(0, np.int64)} if params.terminal_on_life_loss else {}
        more = lives | wanted_info(envs.metrics)
        super().__init__(algorithm, envs, more)
        self._params, self._info_names = params, [*algorithm.info_defaults, *more]
        self.env_entries = ["observation", "done", *self._info_names, *self._memory_names]
        self._compiled_act = algorithm.backend.compiled_for_acting(self._act)
        self._graph: CapturedGraph | None = None
        self.compiler = algorithm.backend.compiler
        self.computed_in: torch.dtype | None = None
        in_one_call = isinstance(envs, HostEnvs) and algorithm.acts_in_one_call
        changes = {
            "one call": in_one_call and (envs.facts.axes or params.normalize_observations),
            "raw scores": envs.facts.wraps_rewards,
        }
        self.changed_bits = ", ".join(name for name, holds in changes.items() if holds) or None

    @property
    def env_seconds(self) -> float | None:
        return None if self._envs.on_device else self._envs.seconds

    def reopen(self, member: Member, saved: bytes) -> None:
        self._envs.reopen(member, saved)

    def save(self, member: Member) -> bytes | None:
        return self._envs.save(member)

    def is_movable(self, member: Member) -> bool:
        return self._envs.is_movable(member)

    def action_noise(self, members: Sequence[Member], steps: int) -> Tensor:
        return self._algorithm.draw_noise(members, steps)

    @torch.no_grad()
    def collect(self, members: Sequence[Member], state: Tensors) -> Rollout:
        """A CUDA graph holds the whole rollout if the envs are on the device, and else a step."""
        steps = self._params.round_length
        noise = self.action_noise(members, steps)
        if isinstance(self._envs, HostEnvs) and self._algorithm.acts_in_one_call:
            return self._play_in_place(self._envs, members, state, noise)
        if not self._envs.on_device:
            return _played(self.playing(members, state, noise))

        def play(*drawn: Tensor) -> Rollout:
            return _played(self._play(members, state, self._policy(state), *drawn))

        play = self._captured(play, state, "sampling") if self._algorithm.captures else play
        return play(noise, self._envs.noise(members, steps))

    def playing(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> Playing:
        """Collect a batch from envs on the host, a step at a time."""
        act: Act
        if self._algorithm.captures:
            act = self._captured(lambda *given: self._policy(state)(*given), state, "acting")
        else:
            act = self._policy(state)
        return self._play(members, state, act, noise, self._envs.noise(members, noise.shape[1]))

    def _captured(self, function: Callable[..., Any], state: Tensors, what: str) -> Any:
        notes = self._algorithm.setup.notes
        self._graph = self._graph or CapturedGraph(function, state, what, notes)
        return self._graph

    def close(self) -> None:
        self._graph = None

    def _policy(self, state: Tensors) -> Act:
        weights = state["weights"].to(DTYPES[self._params.inference_precision])
        net = self._algorithm.acting_net(weights)
        return functools.partial(self._compiled_act, net, state.get(MOMENTS), self.memory(state))

    def _act(
        self,
        net: ActingNet,
        moments: Tensor | None,
        memory: Tensors,
        seen: PolicyInput,
        noise: Tensor,
    ) -> tuple[Tensor, Decision]:
        if moments is not None:
            add_to_moments(moments, seen.observation.mT, None, self._algorithm.backend.reductions)
            seen = PolicyInput(normalised_observations(moments, seen.observation), seen.signals)
        return seen.observation, self._algorithm.act(net, seen, memory, noise)

    def _play(
        self, members: Sequence[Member], state: Tensors, act: Act, noise: Tensor, env_noise: Tensor
    ) -> Playing:
        runs, *shape = state["observation"].shape
        observations = state["observation"].new_empty(runs, noise.shape[1] + 1, *shape)
        seen, decisions = self.begin(members, state, env_noise), []
        for step, (slot, drawn) in enumerate(
            zip(observations.unbind(1), noise.unbind(1), strict=False)
        ):
            observation, decision = act(seen, drawn)
            slot.copy_(observation)
            decisions.append(decision)
            seen = self.step(step, (yield decision.env_actions))
        self.computed_in = decisions[-1].outputs.dtype
        outputs = torch.stack([each.outputs for each in decisions], dim=2).float()
        actions = torch.stack([each.actions for each in decisions], dim=2)
        return self._finish(state, seen.observation, observations, outputs, actions)

    def _play_in_place(
        self, envs: HostEnvs, members: Sequence[Member], state: Tensors, noise: Tensor
    ) -> Rollout:
        """The policy reads the arrays that the envs write, and writes straight into the batch."""
        latest = envs.begin_in_place(members, state, noise.shape[1])
        batch = self._algorithm.acting_batch(state, latest, noise)
        act, advance, env_actions = batch.act, envs.advance, batch.env_actions.numpy()
        for step in range(noise.shape[1]):
            act(step)
            advance(step, env_actions)
        self.computed_in = batch.outputs.dtype
        return self._finish(
            state, latest.observation, batch.observations, batch.outputs, batch.actions
        )

    def _finish(
        self, state: Tensors, last: Tensor, observations: Tensor, outputs: Tensor, actions: Tensor
    ) -> Rollout:
        def normalised(seen: Tensor) -> Tensor:
            if MOMENTS not in state:
                return seen
            return normalised_observations(state[MOMENTS], seen.flatten(1, -2)).view(seen.shape)

        observations[:, -1] = normalised(state["observation"].copy_(last))
        first_info = {name: state[name][:, None].clone() for name in self._info_names}
        steps = self._envs.finish(state)
        info = {n: torch.cat([first, steps.info[n]], dim=1) for n, first in first_info.items()}
        if FINAL in steps.info:
            info[FINAL] = torch.cat([observations[:, :1], normalised(steps.info[FINAL])], dim=1)
        terminated = steps.terminated
        if self._params.terminal_on_life_loss:
            terminated = terminated | (info[_LIVES][:, 1:] < info[_LIVES][:, :-1])
        rewards, done, real, scores, _ = steps.outcomes(self._envs.facts.wraps_rewards)
        return Rollout(
            observations, outputs, actions, rewards, terminated, done, real, info, scores
        )


def _played(playing: Playing) -> Rollout:
    try:
        actions = next(playing)
        while True:
            actions = playing.send(actions)
    except StopIteration as end:
        return end.value
