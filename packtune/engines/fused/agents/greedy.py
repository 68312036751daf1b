"""Plays a team without exploring: among itself, or in self-play against the fixed opponent."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from packtune.engines.fused.agents.opponents import fixed_opponent
from packtune.engines.fused.agents.playing import AgentEnvs, on_host
from packtune.engines.fused.agents.team import Team
from packtune.engines.fused.algorithms.base import Learner
from packtune.engines.fused.device.transfers import to_device
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.steps import Steps
from packtune.engines.fused.members import Member
from packtune.engines.fused.sampling.greedy import Film
from packtune.engines.fused.state import Arrays, Tensors
from packtune.engines.seeding import Stream, generator
from packtune.envs.agents.layout import AGENT_METRICS
from packtune.envs.agents.results import leads, mean_where, results, seats_of
from packtune.envs.failures import EnvFailure
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.metrics import METRICS
from packtune.envs.stepping.stalls import Stalled
from packtune.errors import place_of

_RETURNS, _TOOK_PART, _LEADS = "agent_returns", "took_part", "leads"
_MEMORY = "opponent_memory"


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

    A game's only reward is its result, in its last step. It is judged beside the env's latest games
    in the other seats. A metric counts just the agents that the team played.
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
        return self.envs.start(member) | {
            _RETURNS: np.zeros(shape),
            _TOOK_PART: np.zeros(shape, bool),
            _LEADS: np.full((self.envs.count, len(self._seats)), np.nan),
            _MEMORY: memory,
        }

    def play(
        self,
        members: Sequence[Member],
        state: Tensors,
        policies: Tensors,
        steps: int,
        film: Film | None = None,
    ) -> Steps:
        envs, bound, scored, metrics = self.envs, self._team.policies(policies), [], []
        seeds = np.stack([self._seeds(member, steps) for member in members], axis=1)
        own_state = {name: state[name] for name in (_RETURNS, _TOOK_PART, _LEADS, _MEMORY)}
        with envs.playing(members, state), on_host(own_state) as kept:
            for step in range(steps):
                games, due = envs.games.copy(), envs.due & envs.working[:, :, None]
                sides = (np.arange(envs.count) + games) % len(self._seats)
                is_own = self._seats[sides]
                for group, policy in enumerate(bound):
                    envs.act(group, policy, due & is_own)
                self._answer(members, due & ~is_own, kept[_MEMORY], seeds[step])
                rewards = envs.step(envs.working)["reward"]
                kept[_RETURNS] += rewards
                kept[_TOOK_PART] |= due | (rewards != 0)
                metrics.append(self._own_metrics(rewards, is_own))
                scored.append(self._judged(kept, sides, envs.games > games))
        played, device = envs.steps(), self._team.setup.device
        found = to_device(np.stack(scored, axis=1), device)
        scores, is_judged = found.nan_to_num(), ~found.isnan()
        info = {METRICS: to_device(np.stack(metrics, axis=1), device)}
        ends = played.terminated & is_judged, played.truncated & is_judged
        return Steps(scores, scores, *ends, played.is_reset, info)

    def _judged(self, kept: Arrays, sides: np.ndarray, has_ended: np.ndarray) -> np.ndarray:
        """The result of each game that has ended, if both players were in it. NaN elsewhere."""
        if not has_ended.any():
            return np.full(has_ended.shape, np.nan)
        lead = leads(kept[_RETURNS], self._seats[sides], kept[_TOOK_PART])
        counts = has_ended & ~np.isnan(lead)
        kept[_RETURNS][has_ended], kept[_TOOK_PART][has_ended] = 0, False
        latest = kept[_LEADS]
        latest[(*counts.nonzero(), sides[counts])] = lead[counts]
        # For a seat that an env has not had yet, the nearest env that has stands in.
        for _ in range(latest.shape[2] - 1):
            latest = np.where(np.isnan(latest), np.roll(latest, 1, axis=1), latest)
        own = np.take_along_axis(results(latest), sides[:, :, None], axis=2)[:, :, 0]
        return np.where(counts, own, np.nan)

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

    def _own_metrics(self, rewards: np.ndarray, is_own: np.ndarray) -> np.ndarray:
        """The latest step's metrics, of the team's own agents: [runs, envs, metrics]."""
        columns = []
        for column, metric in enumerate(self.envs.metrics):
            if metric.agents:
                own = is_own & np.isin(np.arange(is_own.shape[-1]), metric.agents)
                columns.append(np.where(own.any(axis=-1), rewards.sum(axis=-1, where=own), np.nan))
            else:
                given = self.envs.latest.info[AGENT_METRICS][..., column]
                columns.append(mean_where(given, is_own & ~np.isnan(given)))
        return np.stack(columns, axis=-1)
