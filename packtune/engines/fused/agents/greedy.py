"""Plays a team without exploring: among itself, or in self-play against the fixed opponent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from packtune.engines.fused.agents.opponents import fixed_opponent
from packtune.engines.fused.agents.playing import AgentEnvs, on_host
from packtune.engines.fused.agents.team import Team
from packtune.engines.fused.algorithms.base import Learner
from packtune.engines.fused.device.transfers import to_device
from packtune.engines.fused.members import Member
from packtune.engines.fused.sampling.greedy import Film
from packtune.engines.fused.sampling.stack_envs import EnvSource
from packtune.engines.fused.sampling.steps import Steps
from packtune.engines.fused.state import Arrays, Tensors
from packtune.engines.seeding import Stream, generator
from packtune.envs.failures import EnvFailure
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.metrics import METRICS
from packtune.envs.stepping.stalls import Stalled
from packtune.errors import place_of

_RETURNS, _MEMORY = "agent_returns", "opponent_memory"


def seats_of(sides: Sequence[Sequence[int]], agents: int) -> np.ndarray:
    """Whether each agent belongs to each side, [sides, agents]."""
    return np.array([np.isin(np.arange(agents), side) for side in sides])


def game_results(returns: np.ndarray, is_own: np.ndarray) -> np.ndarray:
    """1, 0 or -1: whether a side's agents earned more on average than the rest, [..., agents]."""
    own, others = (returns.mean(axis=-1, where=each) for each in (is_own, ~is_own))
    return np.where(np.isclose(own, others, rtol=1e-9, atol=1e-12), 0.0, np.sign(own - others))


class GreedyAgents:
    """The `GreedyPlay` of several agents, whose return is the sum of theirs."""

    @staticmethod
    def suits(algorithm: Learner[Any]) -> bool:
        return isinstance(algorithm, Team)

    def __init__(self, team: Team, source: EnvSource, count: int) -> None:
        self._team = team
        self.envs = AgentEnvs(team, source, count, "", learns=False, counts=True)

    def start_envs(self, member: Member) -> Arrays:
        return self.envs.start(member)

    def play(
        self,
        members: Sequence[Member],
        state: Tensors,
        policies: Tensors,
        steps: int,
        film: Film | None = None,
    ) -> Steps:
        envs, bound = self.envs, self._team.policies(policies)
        with envs.playing(members, state):
            for _ in range(steps):
                for group, policy in enumerate(bound):
                    envs.act(group, policy, envs.due)
                envs.step(envs.working)
        return envs.steps()


class GreedyGames(GreedyAgents):
    """The `GreedyPlay` of self-play. Each env gives the team one side after another.

    A game's only reward is its result, in its last step. A group's metric counts just the agents
    that the team played.
    """

    @staticmethod
    def suits(algorithm: Learner[Any]) -> bool:
        return isinstance(algorithm, Team) and algorithm.params.self_play is not None

    def __init__(self, team: Team, source: EnvSource, count: int) -> None:
        super().__init__(team, source, count)
        self._opponent, self._watch = fixed_opponent(source.run, source.agent_spaces), source.watch
        self._seats = seats_of(team.sides, len(source.agent_spaces))

    def start_envs(self, member: Member) -> Arrays:
        shape = self.envs.count, self._seats.shape[1]
        memory = np.zeros((*shape, self._opponent.memory_size), np.float32)
        return self.envs.start(member) | {_RETURNS: np.zeros(shape), _MEMORY: memory}

    def play(
        self,
        members: Sequence[Member],
        state: Tensors,
        policies: Tensors,
        steps: int,
        film: Film | None = None,
    ) -> Steps:
        envs, bound, results, earned = self.envs, self._team.policies(policies), [], []
        seeds = np.stack([self._seeds(member, steps) for member in members], axis=1)
        own_state = {name: state[name] for name in (_RETURNS, _MEMORY)}
        with envs.playing(members, state), on_host(own_state) as kept:
            for step in range(steps):
                games, due = envs.games.copy(), envs.due & envs.working[:, :, None]
                is_own = self._seats[(np.arange(envs.count) + games) % len(self._seats)]
                for group, policy in enumerate(bound):
                    envs.act(group, policy, due & is_own)
                self._answer(members, due & ~is_own, kept[_MEMORY], seeds[step])
                rewards = envs.step(envs.working)["reward"]
                kept[_RETURNS] += rewards
                has_ended = envs.games > games
                results.append(np.where(has_ended, game_results(kept[_RETURNS], is_own), 0.0))
                kept[_RETURNS][has_ended] = 0
                earned.append((rewards, is_own))
        played = envs.steps()
        scores = to_device(np.stack(results, axis=1), played.rewards.device)
        self._credit_groups(played, *(np.stack(each, axis=1) for each in zip(*earned, strict=True)))
        return played._replace(rewards=scores, scores=scores)

    def _seeds(self, member: Member, steps: int) -> np.ndarray:
        drawn = generator(
            member.run.seed, Stream.FIXED_OPPONENT, member.env_stream, member.iterations
        )
        return drawn.integers(2**32, size=(steps, self.envs.count, self._seats.shape[1]))

    def _answer(
        self, members: Sequence[Member], who: np.ndarray, memory: np.ndarray, seeds: np.ndarray
    ) -> None:
        """Have the opponent choose the actions of the agents `who`."""
        envs, layout = self.envs, self.envs.layout
        masks = envs.latest.info.get(MASK, np.ones((*who.shape[:2], layout.masks[-1].stop), bool))
        memory[who & envs.is_new] = 0
        for run, env, agent in np.argwhere(who).tolist():
            seen = envs.latest.observations[run, env, layout.observations[agent]]
            given = seen, masks[run, env, layout.masks[agent]], memory[run, env, agent]
            if members[run].failure:
                continue
            try:
                self._watch.begin(members[run].run.key)
                action = self._opponent.act(agent, *given, int(seeds[run, env, agent]))
                envs.actions[run, env, layout.actions[agent]] = action
            except Stalled as error:
                members[run].failure = f"{error}: the opponent hung{place_of(error)}"
            except EnvFailure as failure:
                members[run].failure = str(failure)
            finally:
                self._watch.end()

    def _credit_groups(self, played: Steps, rewards: np.ndarray, is_own: np.ndarray) -> None:
        for column, metric in enumerate(self.envs.metrics):
            if metric.agents:
                own = is_own & np.isin(np.arange(is_own.shape[-1]), metric.agents)
                earned = np.where(own.any(axis=-1), rewards.sum(axis=-1, where=own), np.nan)
                played.info[METRICS][..., column] = torch.from_numpy(earned)
