"""The samplers of several agents: all of them learning, or self-play against earlier policies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.agents.greedy import GreedyGames
from packtune.engines.fused.agents.playing import Acted, AgentEnvs, on_host
from packtune.engines.fused.agents.pool import empty_pool, next_opponents
from packtune.engines.fused.agents.team import GroupPolicy, Team
from packtune.engines.fused.agents.trajectories import Trajectories, nothing_open
from packtune.engines.fused.algorithms.base import Rollout, Update
from packtune.engines.fused.device.transfers import PhaseClock, to_device
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.saved_envs import halves_of, joined_halves
from packtune.engines.fused.envs.steps import Outcomes
from packtune.engines.fused.members import Member
from packtune.engines.fused.normalisers import initial_moments
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.sampling.base import StackSampler
from packtune.engines.fused.state import MOMENTS, Arrays, Tensors, prefixed
from packtune.engines.seeding import Stream
from packtune.envs.agents.results import seats_of
from packtune.envs.failures import EnvFailure
from packtune.hyperparameters.parameter import with_prefix

_OPEN = "open/"


class _Gathering(NamedTuple):
    """One group's rollout under way. `noise` is [runs, columns, rows, size]."""

    group: int
    rows: Trajectories
    noise: Tensor

    def next_noise(self) -> Tensor:
        """The noise of each column's next row, as `act` takes it."""
        rows = np.minimum(self.rows.closed, self.noise.shape[2] - 1)[:, :, None, None]
        picked = self.noise.take_along_dim(to_device(rows, self.noise.device), dim=2)
        return picked[:, :, 0].mT.contiguous()


class AgentSampler(StackSampler):
    """Plays all agents with the learning policies, and gives each group a single agent's rollout.

    A turn-based env is held once an agent is due whose rows are full. So the rollouts have a fixed
    shape in any order of turns, and what a run plays does not depend on its neighbours.
    """

    @classmethod
    def suits(cls, algorithm: Any, source: EnvSource) -> bool:
        return isinstance(algorithm, Team)

    def __init__(self, team: Team, source: EnvSource, counts: bool = True) -> None:
        """Without `counts`, the episodes that are reported come from other envs."""
        self._team, self._facts, self.compiler = team, source.facts, team.backend.compiler
        self.counted_envs, prefix = (
            team.params.num_envs_per_env_runner,
            "" if counts else "training/",
        )
        self.envs = AgentEnvs(team, source, self.counted_envs, prefix, learns=True, counts=counts)
        self._rows = team.params.actions_an_iteration(source.facts)
        self._nothing_open: Arrays = {}
        for group, like in enumerate(team.blank_steps()):
            self._nothing_open |= prefixed(f"{_OPEN}{group}/", nothing_open(Acted(*like)))

    def initial_state(self) -> Arrays:
        normalises = self._team.params.normalize_observations
        return {MOMENTS: initial_moments(self._team.features)} if normalises else {}

    def start_envs(self, member: Member) -> Arrays:
        return self.envs.start(member) | self._nothing_open

    def reopen(self, member: Member, saved: bytes) -> None:
        self.envs.host.reopen(member, saved)

    def save(self, member: Member) -> bytes | None:
        return self.envs.host.save(member)

    def is_movable(self, member: Member) -> bool:
        return self.envs.host.is_movable(member)

    def iterate(
        self, members: Sequence[Member], state: Tensors, numbers: Numbers, clock: PhaseClock
    ) -> tuple[Update, Outcomes]:
        rollouts = self.collect(members, state)
        clock.ended("sample")
        clock.add("env", self.envs.host.seconds)
        memories = (self.envs.memory(state, group) for group in range(len(rollouts)))
        batches = list(zip(rollouts, memories, strict=True))
        update = self._team.update(members, state, batches, numbers, clock)
        return update, self.envs.steps().outcomes(self._facts)

    def opponents(self, members: Sequence[Member], state: Tensors) -> list[GroupPolicy]:
        """The policies of the agents that do not learn in this iteration, if there are any."""
        return []

    def learning(self) -> np.ndarray:
        """Whether the learning policy plays each agent in the current episode."""
        return np.ones_like(self.envs.due)

    @torch.no_grad()
    def collect(self, members: Sequence[Member], state: Tensors) -> list[Rollout]:
        """Play for an iteration. Returns each group's rollout."""
        team, envs = self._team, self.envs
        players = team.policies(state), self.opponents(members, state)
        noises = [each.permute(0, 3, 1, 2) for each in team.draw_noise(members)]
        with envs.playing(members, state), on_host(with_prefix(state, _OPEN)) as carried:
            groups = [
                _Gathering(
                    index, Trajectories(self._rows, with_prefix(carried, f"{index}/")), noise
                )
                for index, noise in enumerate(noises)
            ]
            moves, taken = envs.working, 0
            while not taken or moves.any():
                self._step(groups, *players, moves)
                taken += 1
                moves = envs.working & self._has_room(groups, taken)
            self.computed_in = envs.computed_in
            return [
                each.rows.rollout(envs.look(each.group, policy), team.setup.device)
                for each, policy in zip(groups, players[0], strict=True)
            ]

    def _has_room(self, groups: Sequence[_Gathering], taken: int) -> np.ndarray | bool:
        if not self._facts.takes_turns:
            return taken < self._rows
        envs, is_full = self.envs, []
        for each in groups:
            waits = envs.columns(each.group, envs.due) & (each.rows.closed == self._rows)
            is_full.append(waits.reshape(len(waits), envs.count, -1).any(axis=2))
        return ~np.logical_or.reduce(is_full)

    def _step(
        self,
        groups: Sequence[_Gathering],
        policies: Sequence[GroupPolicy],
        opponents: Sequence[GroupPolicy],
        moves: np.ndarray,
    ) -> None:
        envs, learning = self.envs, self.learning()
        due = envs.due & moves[:, :, None]
        for each in groups:
            noise = each.next_noise()
            for who, players in ((due & learning, policies), (due & ~learning, opponents)):
                if (columns := envs.columns(each.group, who)).any():
                    is_own = players is policies
                    acted = envs.act(each.group, players[each.group], who, noise, adapts=is_own)
                    each.rows.open(columns, acted, is_own)
        agents = envs.step(moves)
        for each, policy in zip(groups, policies, strict=True):
            steps = envs.columns(each.group, agents)
            cut = steps["truncated"]
            finals = envs.final_observations(each.group, policy, cut) if cut.any() else None
            each.rows.add(steps, finals)


class SelfPlaySampler(AgentSampler):
    """Trains on games of the policy against itself, and every other one against one from its pool.

    The episodes that it reports are games against the fixed opponent, in envs of their own, which
    the member's one part holds. Nothing is learnt from those, and they count as no steps.
    """

    @classmethod
    def suits(cls, algorithm: Any, source: EnvSource) -> bool:
        return GreedyGames.suits(algorithm)

    def __init__(self, team: Team, source: EnvSource) -> None:
        super().__init__(team, source, counts=False)
        assert team.params.self_play
        self._pool, self.counted_envs = team.params.self_play.pool, team.params.scoring_envs
        self._scoring = GreedyGames(team, source, self.counted_envs)
        sides = seats_of(team.sides, len(source.agent_spaces))
        everyone = np.ones_like(sides)
        self._line_ups = np.stack([everyone, sides], axis=1).reshape(-1, sides.shape[1])

    def initial_state(self) -> Arrays:
        state = super().initial_state()
        return state | empty_pool(self._pool, state | {"weights": np.zeros(self._team.size, "f4")})

    def opponents(self, members: Sequence[Member], state: Tensors) -> list[GroupPolicy]:
        return self._team.policies(next_opponents(members, state)) if self._pool else []

    def learning(self) -> np.ndarray:
        if not self._pool:
            return super().learning()
        return self._line_ups[(np.arange(self.envs.count) + self.envs.games) % len(self._line_ups)]

    def _new_part(self, member: Member) -> Member:
        for part in member.parts:
            part.close()
        member.parts = [Member(member.run, member.active, Stream.OTHER_ENVS, member.steps)]
        return member.parts[0]

    def start_envs(self, member: Member) -> Arrays:
        return super().start_envs(member) | self._scoring.start_envs(self._new_part(member))

    def reopen(self, member: Member, saved: bytes) -> None:
        training, scoring = halves_of(saved) or []
        try:
            self._scoring.envs.host.reopen(self._new_part(member), scoring)
            super().reopen(member, training)
        except EnvFailure:
            self._new_part(member)
            raise

    def save(self, member: Member) -> bytes | None:
        saved = [super().save(member), self._scoring.envs.host.save(member.parts[0])]
        return None if None in saved else joined_halves(saved)

    def iterate(
        self, members: Sequence[Member], state: Tensors, numbers: Numbers, clock: PhaseClock
    ) -> tuple[Update, Outcomes]:
        """As for a single agent, an iteration's episodes are those of the policy that samples."""
        parts = [member.parts[0] for member in members]
        for member, part in zip(members, parts, strict=True):
            part.iterations = member.iterations
        with torch.no_grad():
            games = self._scoring.play(parts, state, state, self._team.params.rollout_length)
        clock.ended("scoring")
        for member, part in zip(members, parts, strict=True):
            member.failure = member.failure or part.failure
        update, trained = super().iterate(members, state, numbers, clock)
        return update, games.outcomes(self._facts)._replace(steps=trained.real.sum(dim=(1, 2)))
