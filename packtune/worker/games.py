"""Plays a match of a tournament: pairs of games between two players, with their seats swapped.

Two greedy policies would repeat one game. So both games of a pair begin with the same few random
moves, and from the same seed. Whatever luck that gives to one seat, each player has it once.
"""

import math
import random
from collections.abc import Generator, Sequence
from typing import Protocol

import numpy as np

from packtune.envs.agents.layout import AGENTS, AgentLayout
from packtune.envs.agents.playing import RandomActions
from packtune.envs.agents.results import leads, results, seats_of
from packtune.envs.spaces.facts import Spaces
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.hosts import EnvHost
from packtune.envs.stepping.run_envs import EnvsWanted, RunEnvs
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.worker.jobs import GameRules

_FEWEST_PAIRS, _MOST_PAIRS, _MATCH_STEPS = 4, 16, 4000
_LONGEST_OPENING = 8
# Greedy policies may go round in a circle where random ones would end the game.
_LONGER_THAN_RANDOM, _LEAST_LIMIT = 10, 200


def pairs_of_games(game_steps: float) -> int:
    """How many pairs of games a match has. Long games get fewer."""
    return min(max(int(_MATCH_STEPS / (2 * game_steps)), _FEWEST_PAIRS), _MOST_PAIRS)


class Player(Protocol):
    """Plays any agent, in several envs at once."""

    def begin(self, envs: int, seed: int) -> None:
        """Called as a game begins in each of so many envs. Any chance must come from `seed`."""

    def act(self, agent: int, envs: np.ndarray, seen: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """The flat actions of the agent at this place in these envs, from its observations."""

    def forget(self, lives: np.ndarray) -> None:
        """Called with the agents whose lives have ended, [envs, agents]."""


class RandomPlayer:
    """Takes each legal action equally often. `spaces` are those of the env's agents."""

    def __init__(self, spaces: Sequence[Spaces]) -> None:
        self._actions = RandomActions(spaces)

    def begin(self, envs: int, seed: int) -> None:
        self._generator = np.random.default_rng(seed)

    def act(self, agent: int, envs: np.ndarray, seen: np.ndarray, masks: np.ndarray) -> np.ndarray:
        return self._actions.draw(agent, masks, self._generator)

    def forget(self, lives: np.ndarray) -> None:
        """It has no memory."""


class Arena:
    """The envs of one game, in which matches are played one after another.

    The methods that play are generators. They yield at each step, so that the caller can pause.
    """

    def __init__(
        self, host: EnvHost, env: EnvFacts, spaces: Sequence[Spaces], rules: GameRules
    ) -> None:
        self._host, self._env, self._layout = host, env, AgentLayout(env)
        self._opener, self._filler = RandomPlayer(spaces), RandomPlayer(spaces)
        self._sides, self._limit = rules
        self._envs: RunEnvs | None = None

    def prepare(self) -> Generator[None, None, None]:
        """Play a few random games, to see how long the game is and which sides take part.

        That decides how many games a match has, how long their openings are, and when a game is
        cut off and judged by the returns so far.
        """
        self._open(_FEWEST_PAIRS)
        _, took_part, lengths = yield from self._play([], np.full(_FEWEST_PAIRS, self._limit), 0)
        length, sides = lengths.mean(), seats_of(self._sides, len(self._env.agents))
        self._limit = min(self._limit, max(int(_LONGER_THAN_RANDOM * length), _LEAST_LIMIT))
        sides = sides[(sides & took_part.any(axis=0)).any(axis=1)]
        pairs = len(sides) * math.ceil(pairs_of_games(length) / len(sides))
        self._seats = np.tile(sides, (pairs // len(sides), 1))
        # One pair has no opening. The others' are up to a third of a random game.
        longest = min(length // 3, _LONGEST_OPENING)
        self._openings = np.ceil(np.linspace(0, longest, pairs))
        self._open(pairs)

    def _open(self, count: int) -> None:
        self.close()
        wanted = EnvsWanted(count, self._layout.features, info=self._layout.info(True, False))
        self._envs, self._step = self._host.open("tournament", wanted), wanted.blank()

    def match(
        self, first: Player, second: Player, seed: int
    ) -> Generator[None, None, tuple[int, int, int]]:
        """The first player's wins, draws and losses. It holds one side, and then all the others."""
        by_seat = []
        for own in (self._seats, ~self._seats):
            seated = [(first, own), (second, ~own)]
            returns, took_part, _ = yield from self._play(seated, self._openings, seed)
            by_seat.append(leads(returns, own, took_part))
        found = results(np.column_stack(by_seat))
        return int((found > 0).sum()), int((found == 0).sum()), int((found < 0).sum())

    def _play(
        self, seated: Sequence[tuple[Player, np.ndarray]], openings: np.ndarray, seed: int
    ) -> Generator[None, None, tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Play a game in each env. Returns the agents' returns, which took part, and the lengths.

        Each player comes with the agents that it plays, [envs, agents].
        """
        step, count = self._step, len(openings)
        agents, actions = step.info[AGENTS], np.zeros((count, self._layout.entries), np.float32)
        returns, lengths, is_on = np.zeros(agents.shape), np.zeros(count), np.ones(count, bool)
        took_part = np.zeros(agents.shape, bool)
        assert self._envs
        # For an env that draws from the global generators.
        random.seed(seed)
        np.random.seed(seed)
        self._envs.reset(seed, step)
        for place, player in enumerate(
            [self._opener, self._filler, *(player for player, _ in seated)]
        ):
            player.begin(count, seed + place)
        while is_on.any() and (steps := lengths.max()) < self._limit:
            due = agents["due"] & is_on[:, None]
            took_part |= due
            # A policy also sees the opening, since it may have a memory.
            for player, own in seated:
                self._act(player, due & own, actions)
            self._act(self._opener, due & (steps < openings)[:, None], actions)
            actions[:, 0] = is_on if self._env.takes_turns else 1
            if not self._env.takes_turns:  # Such an env cannot be held once its game is over.
                self._act(self._filler, agents["due"] & ~due, actions)
            self._envs.step(actions, step)
            returns[is_on] += agents["reward"][is_on]
            lengths += is_on
            for player, _ in seated:
                player.forget(agents["terminated"] | agents["truncated"])
            is_on &= ~(step.outcomes["terminated"] | step.outcomes["truncated"])
            yield
        return returns, took_part | (returns != 0), lengths

    def _act(self, player: Player, due: np.ndarray, actions: np.ndarray) -> None:
        layout, step = self._layout, self._step
        for agent in np.flatnonzero(due.any(axis=0)).tolist():
            envs = np.flatnonzero(due[:, agent])
            seen = step.observations[envs, layout.observations[agent]]
            masks = step.info[MASK][envs, layout.masks[agent]]
            actions[envs, layout.actions[agent]] = player.act(agent, envs, seen, masks)

    def close(self) -> None:
        envs, self._envs = self._envs, None
        if envs:
            envs.close()
