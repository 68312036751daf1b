"""Steps a run's copies of a PettingZoo env in turn, and saves them."""

import contextlib
import hashlib
import itertools
import pickle
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from packtune.envs.agents.games import Game, ParallelGame, TurnGame
from packtune.envs.agents.rows import AgentRows, Happened, Info
from packtune.envs.building.constructors import WorkerIndex
from packtune.envs.failures import EnvMistake
from packtune.envs.saving.pickles import pickled
from packtune.envs.spaces.facts import Spaces
from packtune.envs.stepping.run_envs import EnvsWanted, SavedEnvs, StepArrays
from packtune.search_spaces.configs import RunEnv
from packtune.store.files.unpickling import unpickled

# Past this many steps of one episode, a resumed run starts new episodes.
MAX_LOGGED_STEPS = 100_000


def spaces_of_agents(env: Any) -> list[Spaces]:
    return [(env.observation_space(each), env.action_space(each)) for each in env.possible_agents]


class _Log:
    """All that an env that does not pickle is restored from: its episode's seed and actions.

    So each of its episodes gets a seed, made from the run's and the episode's number.
    """

    def __init__(self, seed: int, episode: int = 0) -> None:
        self.seed, self.episode = seed, episode
        self.actions: list[bytes] = []
        self.seen: tuple[list[bool], np.ndarray] = [], np.empty(0)
        """Which agents are due, and the row of observations. A replay is checked by these."""

    @property
    def episode_seed(self) -> int:
        if not self.episode:
            return self.seed
        digest = hashlib.sha256(f"{self.seed},{self.episode}".encode()).digest()
        return int.from_bytes(digest[:4]) >> 1


class GameCopies:
    """The `RunEnvs` that are copies of a PettingZoo env: all of a run's, or those at `positions`.

    They are restored from `saved`, or else made by `build(worker, position)`.
    """

    def __init__(
        self,
        env: RunEnv,
        build: Callable[[WorkerIndex, int], Any],
        wanted: EnvsWanted,
        positions: range,
        saved: Sequence[SavedEnvs] | None = None,
    ) -> None:
        self._env, self._build, self._positions = env, build, positions
        self._agents, self._replays = len(env.facts.agents), env.facts.saving == "replay"
        self.worker = WorkerIndex()
        self.games: list[Game] = []
        self._logs: dict[int, _Log] = {}
        self._viewer: Callable[[np.ndarray], None] | None = None
        self.infos: list[Info] = []
        """The agents' infos in the last step that was taken."""
        try:
            if saved is None:
                for position in positions:
                    self._add(build(self.worker, position))
            else:
                self._restore(saved, wanted)
        except BaseException:
            self.close()
            raise

    def _add(self, built: Any) -> Game:
        if not self.games:
            spaces = spaces_of_agents(built)
            self.spaces, self.rows = spaces[0], AgentRows(self._env, spaces)
        self.games.append(
            (TurnGame if self._env.facts.takes_turns else ParallelGame)(built, self.rows)
        )
        return self.games[-1]

    def watch(self, viewer: Callable[[np.ndarray], None]) -> None:
        """From now on, render after each reset and step. That includes an episode's last state."""
        self._viewer = viewer

    def reset(self, seed: int | None, out: StepArrays) -> None:
        steps = [self._step() for _ in self.games]
        for index, position in enumerate(self._positions):
            self._begin(index, None if seed is None else seed + position, steps[index], out)
        self.rows.write(steps, out, slice(None))

    def _step(self) -> Happened:
        return Happened(self._agents)

    def _begin(self, index: int, seed: int | None, step: Happened, out: StepArrays) -> None:
        if self._replays:
            if seed is None and (last := self._logs.get(index)):
                self._logs[index] = _Log(last.seed, last.episode + 1)
            else:
                self._logs[index] = _Log(secrets.randbits(31) if seed is None else seed)
            seed = self._logs[index].episode_seed
        game = self.games[index]
        try:
            game.begin(seed, step, out, index)
            if self._viewer:
                self._viewer(game.env.render())
            if not game.due:
                raise EnvMistake("reset left the env with no agent to act; it should set `agents`")
        except EnvMistake as mistake:
            raise mistake.by(game.env, "reset") from None
        if self._replays:
            self._logs[index].seen = step.due, out.observations[index].copy()

    def _digest(self, log: _Log) -> bytes:
        due, row = log.seen
        parts = itertools.compress(self.rows.layout.observations, due)
        return hashlib.sha256(b"".join(row[each].tobytes() for each in parts)).digest()[:8]

    def step(self, actions: np.ndarray, out: StepArrays) -> None:
        self.play(actions, self.rows.decoded(actions), 0, out)

    def play(self, actions: np.ndarray, chosen: Sequence[Any], first: int, out: StepArrays) -> None:
        """Step with decoded actions. `chosen` is a whole stack's; ours begin at `first`."""
        playing = [index for index, flag in enumerate(actions[:, 0].tolist()) if flag]
        steps, flat = [self._step() for _ in playing], np.asarray(actions, np.float32)
        try:
            for index, step in zip(playing, steps, strict=True):
                game = self.games[index]
                game.play(chosen, first + index, step, out, index)
                if self._viewer:
                    self._viewer(game.env.render())
                step.is_over, self.infos = not game.due, list(step.infos.values())
                if step.is_over:
                    self._begin(index, None, step, out)
                elif self._replays and len((log := self._logs[index]).actions) < MAX_LOGGED_STEPS:
                    log.actions.append(flat[index].tobytes())
                    log.seen = step.due, out.observations[index].copy()
            if playing:
                self.rows.write(steps, out, playing if len(playing) < len(flat) else slice(None))
        except EnvMistake as mistake:
            raise mistake.by(self.games[0].env, "step") from None

    def save(self) -> list[SavedEnvs] | None:
        """A log is plain data, so it also loads from a folder that is not trusted."""
        with contextlib.suppress(Exception):
            if self._replays and all(
                len(e.actions) < MAX_LOGGED_STEPS for e in self._logs.values()
            ):
                logs = (self._logs[index] for index in range(len(self.games)))
                content = pickle.dumps(
                    [(e.seed, e.episode, b"".join(e.actions), self._digest(e)) for e in logs]
                )
            elif self._env.facts.saving == "pickle" and not self.worker.is_taken:
                content = self.pickled()
            else:
                return None
            kind, own = self._env.facts.saving, self._positions
            return [SavedEnvs(kind or "pickle", own.start, own.stop, content)]
        return None

    def pickled(self) -> bytes:
        return pickled([(game.env, game.alive, game.due) for game in self.games])

    def _restore(self, saved: Sequence[SavedEnvs], wanted: EnvsWanted) -> None:
        for _, first, last, content in saved:
            own = [at for at in range(first, last) if at in self._positions]
            entries = unpickled(content) if own else []
            for position in own:
                entry = entries[position - first]
                if self._replays:
                    self._replay(self._add(self._build(self.worker, position)), wanted, *entry)
                else:
                    game = self._add(entry[0])
                    game.alive, game.due = entry[1:]

    def _replay(
        self, game: Game, wanted: EnvsWanted, seed: int, episode: int, log: bytes, seen: bytes
    ) -> None:
        own = self._logs[len(self.games) - 1] = _Log(seed, episode)
        out = EnvsWanted(1, wanted.features, wanted.uint8, info=wanted.info).blank()
        actions = np.frombuffer(log, np.float32).reshape(-1, self.rows.layout.entries)
        chosen = self.rows.decoded(actions) if len(actions) else []
        game.begin(own.episode_seed, step := self._step(), out, 0)
        for row in range(len(actions)):
            if game.due:
                game.play(chosen, row, step := self._step(), out, 0)
        own.actions, own.seen = (
            [each.tobytes() for each in actions],
            (step.due, out.observations[0]),
        )
        if self._digest(own) != seen:
            raise EnvMistake("an episode, played again with its seed and actions, went otherwise")

    def close(self) -> None:
        """Closes every env, also if one raises."""
        with contextlib.ExitStack() as closing:
            closing.callback(self.worker.close)
            while self.games:
                closing.callback(self.games.pop().env.close)
