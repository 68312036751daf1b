"""Plays a team in envs on the training device, whose agents all act in every step.

Nothing is decided on the host, so on a GPU a step of all groups' policies is one CUDA graph. As in
playing.py, each agent of each env is one *column* to its policy.
"""

import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.agents.simulators import VmasSource
from packtune.engines.fused.agents.team import GroupPolicy, Team
from packtune.engines.fused.algorithms.base import Learner, Rollout, Update
from packtune.engines.fused.device.transfers import PhaseClock
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.steps import Outcomes, PolicyInput, Steps
from packtune.engines.fused.members import Member
from packtune.engines.fused.normalisers import add_to_moments, initial_moments
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.sampling.base import StackSampler
from packtune.engines.fused.sampling.greedy import Film
from packtune.engines.fused.state import MOMENTS, Arrays, Tensors
from packtune.envs.agents.layout import AgentLayout
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.metrics import METRICS
from packtune.envs.stepping.run_envs import FINAL
from packtune.envs.vmas.steps import VmasStep, mask_columns

Chosen = tuple[Tensor, Tensor, Tensor]
"""What one group's policy saw in a step, and its `Decision`'s outputs and actions."""
_IS_NEW = "is_new"


class _TeamPlay:
    """What training and evaluation share: `count` envs for each run, and one step of the team."""

    def __init__(self, team: Team, source: VmasSource, count: int) -> None:
        self._team, self._facts, self._layout = team, source.facts, AgentLayout(source.facts)
        self.envs = source.lockstep_envs(count, team.setup.device)

    def start_envs(self, member: Member) -> Arrays:
        self.envs.open(member)
        count = self.envs.count
        return self._team.initial_memories(count) | {_IS_NEW: np.ones(count, bool)}

    def _observed(self, group: int, rows: Tensor) -> Tensor:
        """[..., envs, all agents' features] -> [..., columns, the group's], not yet normalised."""
        agents, places = self._team.groups[group].agents, self._layout.observations
        seen = torch.stack([rows[..., places[agent]] for agent in agents], dim=-2)
        if self._team.params.central_value:
            seen = torch.cat([seen, rows[..., None, :].expand(*seen.shape[:-1], -1)], dim=-1)
        return seen.flatten(-3, -2)

    def _columns(self, group: int, by_env: Tensor) -> Tensor:
        """[..., envs] -> [..., columns]."""
        agents = len(self._team.groups[group].agents)
        return torch.stack([by_env] * agents, dim=-1).flatten(-2)

    def _act(
        self,
        policies: Sequence[GroupPolicy],
        state: Tensors,
        rows: Tensor,
        is_new: Tensor,
        *noises: Tensor,
    ) -> tuple[Tensor, list[Chosen]]:
        """The envs' flat actions. Without `noises` they are greedy, and no moments change."""
        team, by_agent, chosen = self._team, dict[int, Tensor](), []
        for index, policy in enumerate(policies):
            algorithm, agents = team.algorithms[index], team.groups[index].agents
            seen, signals = self._observed(index, rows), {"done": self._columns(index, is_new)}
            if noises and policy.moments is not None:
                add_to_moments(policy.moments, seen.mT, None, team.backend.reductions)
            if algorithm.params.action_mask:
                signals[MASK] = self._mask(index, seen)
            step, memory = PolicyInput(policy.normalised(seen), signals), team.memory(state, index)
            decision = algorithm.act(policy.net, step, memory, noises[index] if noises else None)
            chosen.append((step.observation, decision.outputs, decision.actions))
            flat = decision.env_actions.float().reshape(*is_new.shape, len(agents), -1)
            by_agent.update(zip(agents, flat.unbind(2), strict=True))
        return torch.cat([by_agent[agent] for agent in sorted(by_agent)], dim=2), chosen

    def _mask(self, group: int, seen: Tensor) -> Tensor:
        facts = self._team.groups[group].facts
        if columns := mask_columns(facts):
            return seen[:, :, columns] != 0
        return seen.new_ones(*seen.shape[:2], sum(facts.choices), dtype=torch.bool)

    def _whole(self, steps: VmasStep) -> Steps:
        """Those of each env as a whole, from steps [runs, steps, envs, ...]."""
        rewards, ends = functools.reduce(torch.add, steps.rewards.unbind(3)), steps[2:4]
        info = {METRICS: steps.metrics} if steps.metrics.shape[3] else {}
        return Steps(rewards, rewards, *ends, torch.zeros_like(steps.terminated), info)


def _stacked(steps: Sequence[VmasStep]) -> VmasStep:
    return VmasStep(*(torch.stack(each, dim=1) for each in zip(*steps, strict=True)))


class LockstepSampler(_TeamPlay, StackSampler):
    """Plays all agents with the learning policies. Each group gets a single agent's rollout."""

    @classmethod
    def suits(cls, algorithm: Any, source: EnvSource) -> bool:
        return isinstance(source, VmasSource)

    def __init__(self, team: Team, source: VmasSource) -> None:
        self.compiler, self.counted_envs = (
            team.backend.compiler,
            team.params.num_envs_per_env_runner,
        )
        super().__init__(team, source, self.counted_envs)
        if team.setup.on_gpu_path and not source.kind.takes_device:
            team.setup.notes.append("the env stepped on the CPU, as its function takes no device")
        if source.facts.why_apart and source.runs > 1:
            apart = "each run had a simulator of its own, which is slower"
            team.setup.notes.append(f"{apart}: {source.facts.why_apart}")

    def initial_state(self) -> Arrays:
        normalises = self._team.params.normalize_observations
        return {MOMENTS: initial_moments(self._team.features)} if normalises else {}

    def reopen(self, member: Member, saved: bytes) -> None:
        self.envs.reopen(member, saved)

    def save(self, member: Member) -> bytes | None:
        return self.envs.save(member)

    def is_movable(self, member: Member) -> bool:
        return self.save(member) is not None

    def iterate(
        self, members: Sequence[Member], state: Tensors, numbers: Numbers, clock: PhaseClock
    ) -> tuple[Update, Outcomes]:
        rollouts, steps = self.collect(members, state)
        clock.ended("sample")
        clock.add("env", self._env_seconds)
        batches = [(each, self._team.memory(state, i)) for i, each in enumerate(rollouts)]
        update = self._team.update(members, state, batches, numbers, clock)
        return update, steps.outcomes(self._facts)

    @torch.no_grad()
    def collect(self, members: Sequence[Member], state: Tensors) -> tuple[list[Rollout], Steps]:
        """Play for an iteration. Returns each group's rollout, and the envs' steps."""
        team, policies = self._team, self._team.policies(state)
        act: Any = functools.partial(self._act, policies, state)
        if team.graphs.enabled:
            # The weights are bound inside the graph, so that a replay reads the latest.
            act = team.graphs.of(
                lambda *given: self._act(team.policies(state), state, *given), state, "acting"
            )
        noises = zip(*(each.unbind(1) for each in team.draw_noise(members)), strict=True)
        rows, is_new, self._env_seconds = self.envs.begin(members), state[_IS_NEW], 0.0
        played, decided = [], []
        for noise in noises:
            actions, chosen = act(rows, is_new, *noise)
            began = time.perf_counter()
            step, rows = self.envs.step(actions)
            self._env_seconds += time.perf_counter() - began
            is_new = step.done
            played.append(step)
            decided.append(chosen)
        self.envs.finish()
        state[_IS_NEW].copy_(is_new)
        steps, self.computed_in = _stacked(played), decided[0][0][1].dtype
        rollouts = [
            self._rollout(index, policies[index], chosen, steps, rows)
            for index, chosen in enumerate(zip(*decided, strict=True))
        ]
        return rollouts, self._whole(steps)

    def _rollout(
        self,
        group: int,
        policy: GroupPolicy,
        chosen: Sequence[Chosen],
        steps: VmasStep,
        last: Tensor,
    ) -> Rollout:
        seen, outputs, actions = zip(*chosen, strict=True)
        observations = torch.stack([*seen, policy.normalised(self._observed(group, last))], dim=1)
        finals = self._observed(group, steps.observations)
        finals = policy.normalised(finals.flatten(1, 2)).view(finals.shape)
        earned = [steps.rewards[..., agent] for agent in self._team.groups[group].agents]
        rewards = torch.stack(earned, dim=3).flatten(2)
        terminated, done = (self._columns(group, each) for each in (steps.terminated, steps.done))
        return Rollout(
            observations,
            torch.stack(outputs, dim=2).float(),
            torch.stack(actions, dim=2).float(),
            rewards,
            terminated,
            done,
            torch.ones_like(done),
            {FINAL: torch.cat([observations[:, :1], finals], dim=1)},
            rewards,
        )


class GreedyLockstep(_TeamPlay):
    """The `GreedyPlay` of such a team, whose return is the sum of its agents'."""

    @staticmethod
    def suits(algorithm: Learner[Any]) -> bool:
        return isinstance(algorithm, Team) and algorithm.params.plays_in_lockstep(
            algorithm.setup.env
        )

    def play(
        self,
        members: Sequence[Member],
        state: Tensors,
        policies: Tensors,
        steps: int,
        film: Film | None = None,
    ) -> Steps:
        bound, rows, played = self._team.policies(policies), self.envs.begin(members), []
        for _ in range(steps):
            step, rows = self.envs.step(self._act(bound, state, rows, state[_IS_NEW])[0])
            state[_IS_NEW] = step.done
            played.append(step)
        self.envs.finish()
        return self._whole(_stacked(played))
