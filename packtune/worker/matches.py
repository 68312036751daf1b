"""The work of a trial that plays matches of a tournament, between policies from the folder."""

import functools
import time
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
import torch

from packtune.engines.agent_policies import agent_policies
from packtune.engines.base import Engine, LoadedPolicy
from packtune.engines.devices import set_up_device
from packtune.envs.building.builder import mask_of
from packtune.envs.failures import EnvFailure, call_env
from packtune.envs.kinds.registry import kind_of
from packtune.envs.spaces.facts import Spaces
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.hosts import InProcess
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import BadInput
from packtune.search_spaces.configs import digest
from packtune.store.files.storage import Storage
from packtune.store.runs.policies import read_policy
from packtune.store.tournament import RANDOM, Match, fingerprint_of, run_of
from packtune.worker.games import Arena, Player, RandomPlayer
from packtune.worker.jobs import TrialSpec

_LOADED_PLAYERS = 32


class PolicyPlayer:
    """The `Player` of a run: each agent takes the greedy action of its group's policy."""

    def __init__(self, policies: Sequence[LoadedPolicy]) -> None:
        self._policies = policies
        self._blank = [each.carried_memory() for each in policies]

    def begin(self, envs: int, seed: int) -> None:
        self._memories = [
            {name: each.repeat(envs, axis=0) for name, each in own.items()} for own in self._blank
        ]

    def act(self, agent: int, envs: np.ndarray, seen: np.ndarray, masks: np.ndarray) -> np.ndarray:
        policy, kept = self._policies[agent], self._memories[agent]
        info = {MASK: torch.from_numpy(masks)} if MASK in policy.info_defaults else {}
        memory = {name: torch.from_numpy(each[envs]) for name, each in kept.items()}
        actions = policy.act_on_tensors(torch.from_numpy(seen), info, memory)
        for name, each in kept.items():
            each[envs] = memory[name].numpy()
        return np.asarray(actions.float().numpy().reshape(len(envs), -1))

    def forget(self, lives: np.ndarray) -> None:
        for agent, kept in enumerate(self._memories):
            for name, each in kept.items():
                each[lives[:, agent]] = self._blank[agent][name]


class Matches:
    """Plays a trial's matches. It writes nothing: the driver stores what it reports.

    Each match is played alone and from a seed of its own, so it is the same in any trial.
    """

    def __init__(self, trial_spec: TrialSpec) -> None:
        assert trial_spec.matches
        self._trial_spec, self._wanted = trial_spec, trial_spec.matches
        self._watch = StallWatch(trial_spec.recovery.stall_seconds)
        self._played: list[Match] = []
        self._failure: str | None = None
        self._steps, self.done = self._play(), False

    def advance(self, seconds: float) -> None:
        """Play for about this long. It may pause in the middle of a game."""
        until = time.monotonic() + seconds
        try:
            for _ in self._steps:
                if time.monotonic() >= until:
                    return
        except (EnvFailure, BadInput) as error:
            self._failure = self._trial_spec.mask.text(str(error))
        self.done = True

    def _play(self) -> Generator[None, None, None]:
        wanted, allocation = self._wanted, self._trial_spec.allocation
        set_up_device(allocation.share, allocation.simulated)
        env = wanted.env
        by_name = call_env(self._watch, "", kind_of(env).agent_spaces, mask=mask_of(env))
        spaces = list(by_name.values())
        player = functools.lru_cache(_LOADED_PLAYERS)(functools.partial(self._player, spaces))
        arena = Arena(InProcess(env, self._watch), env.facts, spaces, wanted.rules)
        try:
            yield from arena.prepare()
            for pairing in wanted.pairings:
                game, first, second = pairing
                seed = int(digest([game, run_of(first), run_of(second)]), 16) % 2**30
                results = yield from arena.match(player(first), player(second), seed)
                self._played.append(Match(*pairing, *results))
        finally:
            arena.close()

    def _player(self, spaces: Sequence[Spaces], name: str) -> Player:
        if name == RANDOM:
            return RandomPlayer(spaces)
        run = self._wanted.runs[name]
        stored = read_policy(Storage(self._trial_spec.location), run.key, fingerprint_of(name))
        if stored is None:
            raise BadInput(f"run {run.run_id} has no policy in the folder")
        engine, env = run.config.engine, run.env
        assert isinstance(engine, Engine)
        code = env.folder, env.objects
        return PolicyPlayer(
            agent_policies(engine, run.params, stored.weights, env.facts, spaces, *code)
        )

    def report(self) -> dict[str, Any]:
        """The matches that have ended since the last report, and any cause that stopped it."""
        played, self._played = self._played, []
        return {"matches": played, "failure": self._failure}

    def hand_over(self) -> None:
        """It is never divided: its matches were shared out beforehand."""

    def close(self, save: bool) -> None:
        try:
            self._steps.close()
        finally:
            self._watch.close()
