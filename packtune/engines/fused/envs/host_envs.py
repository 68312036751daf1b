"""A stack's Gymnasium envs. Each run has its own, and so its own random stream and faults."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.device.transfers import to_device
from packtune.engines.fused.draws import Draws
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.saved_envs import joined_parts, parts_of
from packtune.engines.fused.envs.steps import InfoDefaults, Steps
from packtune.engines.fused.members import Member
from packtune.engines.fused.state import Arrays, Tensors
from packtune.engines.seeding import derived_seed
from packtune.envs.building.builder import mask_of
from packtune.envs.failures import EnvFailure, call_env
from packtune.envs.kinds.registry import kind_of
from packtune.envs.processes.host import EnvProcesses
from packtune.envs.spaces.facts import facts_of
from packtune.envs.stepping.hosts import EnvHost, InProcess, Playing
from packtune.envs.stepping.joining import joined
from packtune.envs.stepping.run_envs import FINAL, OUTCOME, EnvsWanted
from packtune.envs.stepping.stalls import StallWatch
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.resources.bundles import env_processes
from packtune.search_spaces.configs import Run
from packtune.store.files.unpickling import unpickled


class HostEnvs:
    """`StackEnvs` for envs that step in numpy. Once a run's env fails, it is not stepped again.

    During a rollout, `latest` holds the last step of all envs, as [runs, envs, ...], and `seconds`
    the time spent in them.
    """

    def __init__(
        self,
        host: EnvHost,
        facts: EnvFacts,
        params: AlgorithmParams,
        count: int,
        info: InfoDefaults,
        device: torch.device,
    ) -> None:
        self._host, self.facts, self._device = host, facts, device
        uint8 = params.keeps_uint8(facts)
        wanted = EnvsWanted(count, facts.observation_size, uint8, params.num_env_threads)
        finals = {FINAL: wanted.blank().observations[0]} if facts.resets_at_once else {}
        self._wanted, self._info_names = replace(wanted, info={**info, **finals}), list(info)

    def open(self, member: Member) -> Arrays:
        first = self._wanted.blank()
        try:
            if member.active:
                member.envs = self._host.open(member.run.key, self._wanted)
                seed = derived_seed(member.run.seed, member.env_stream, member.steps)
                member.envs.reset(seed, first)
        except EnvFailure as failure:
            member.failure = str(failure)
        arrays = {name: first.info[name] for name in self._info_names}
        return arrays | {
            "observation": first.observations,
            "done": first.outcomes["truncated"].copy(),
        }

    def reopen(self, member: Member, saved: bytes) -> None:
        parts = parts_of(saved, self._wanted.count)
        if parts[0].kind != self.facts.saving:
            raise EnvFailure(self.facts.why_unsaved or "the env is now saved in another way")
        member.envs = self._host.open(member.run.key, self._wanted, parts)

    def save(self, member: Member) -> bytes | None:
        parts = member.envs.save() if member.envs else None
        return joined_parts(parts) if parts else None

    def is_movable(self, member: Member) -> bool:
        """Test-loads pickled envs. Other ways of saving were tried before the sweep began.

        The loaded copy is not closed, since it may share resources with the original.
        """
        if self.facts.slow_to_restore or (saved := self.save(member)) is None:
            return False
        with contextlib.suppress(Exception):
            for part in parts_of(saved, self._wanted.count):
                if part.kind == "pickle":
                    unpickled(part.content)
            return True
        return False

    def noise(self, members: Sequence[Member], steps: int) -> Tensor:
        """An empty row for each step, since these envs have generators of their own."""
        return torch.empty(steps, 0)

    def begin(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> None:
        self._members, self.latest = members, self._wanted.blank(len(members))
        self._playing = [
            Playing(row, member.envs, self.latest.at(row))
            for row, member in enumerate(members)
            if member.envs and not member.failure
        ]
        self._joined = joined([each.envs for each in self._playing])
        rows = [each.row for each in self._playing]
        self._rows = slice(None) if len(rows) == len(members) else rows
        self._outcomes = np.zeros((len(noise), *self.latest.outcomes.shape), OUTCOME)
        self._info = {
            name: np.empty((len(noise), *each.shape), each.dtype)
            for name, each in self.latest.info.items()
        }
        # Copied as bytes, since numpy would go through the fields one by one.
        self._outcome_bytes = self._outcomes.view(np.uint8), self.latest.outcomes.view(np.uint8)
        self.seconds = 0.0

    def begin_in_place(self, members: Sequence[Member], state: Tensors, steps: int) -> Tensor:
        """As `begin`, for a sampler that reads `latest` and calls `advance`.

        Returns a view of the observations in `latest`, which each step overwrites.
        """
        self.begin(members, state, self.noise(members, steps))
        for name in self._info_names:
            self.latest.info[name][:] = state[name].numpy()
        return torch.from_numpy(self.latest.observations).copy_(state["observation"])

    def step(self, step: int, actions: Tensor) -> Tensor:
        self.advance(step, actions.cpu().numpy())
        return to_device(self.latest.observations, self._device)

    def advance(self, step: int, actions: np.ndarray) -> None:
        """Step every run's envs, and leave the results in `latest`."""
        began = time.perf_counter()
        if self._joined:
            self._joined.step(actions, self.latest, self._rows)
        elif failures := self._host.step(self._playing, actions):
            for row, failure in failures.items():
                self._members[row].failure = str(failure)
            self._playing = [each for each in self._playing if each.row not in failures]
        self.seconds += time.perf_counter() - began
        self._outcome_bytes[0][step] = self._outcome_bytes[1]
        for name, values in self._info.items():
            values[step] = self.latest.info[name]

    def signals(self, step: int, names: Sequence[str]) -> Tensors:
        known, outcomes = {n: each[step] for n, each in self._info.items()}, self.latest.outcomes
        known["done"] = outcomes["terminated"] | outcomes["truncated"]
        return {name: to_device(known[name], self._device) for name in names}

    def end(self) -> None:
        """End a rollout whose results the sampler has read from `latest`."""
        if self._joined:
            self._joined.part()

    def finish(self, state: Tensors) -> Steps:
        self.end()

        def by_run(array: np.ndarray) -> Tensor:
            return to_device(array.swapaxes(0, 1).copy(), self._device)

        rewards, scores, terminated, truncated = (
            by_run(self._outcomes[name]) for name in ("reward", "score", "terminated", "truncated")
        )
        info = {name: by_run(each) for name, each in self._info.items()}
        return Steps.following(state, rewards, scores, terminated, truncated, info)


class HostSource(EnvSource):
    """The source of envs that step in numpy, in this process or in env processes."""

    @staticmethod
    def suits(run: Run) -> bool:
        return True

    def __init__(self, run: Run, runs: int, watch: StallWatch) -> None:
        super().__init__(run, runs, watch)
        kind, mask = kind_of(run.env), mask_of(run.env)
        self._host: EnvHost = InProcess(run.env, watch)
        self.agent_spaces = list(call_env(watch, "", kind.agent_spaces, mask=mask).values())
        # Read again, since the driver only guesses the spaces of an env that it cannot build.
        observations, actions = call_env(watch, "", kind.spaces, mask=mask)
        self.action_space, self.facts = actions, facts_of(observations, actions, run.env.facts)
        if processes := env_processes(run, runs):
            self._host = EnvProcesses(replace(run.env, facts=self.facts), processes, watch.seconds)

    def envs(self, count: int, info: InfoDefaults, draws: Draws) -> HostEnvs:
        return HostEnvs(self._host, self.facts, self.run.params, count, info, draws.device)

    def rows(self, count: int, features: int, info: InfoDefaults) -> HostEnvs:
        """`count` envs whose observations are `features` floats, whatever the net."""
        facts = self.facts.seeing((features,))
        return HostEnvs(self._host, facts, self.run.params, count, info, torch.device("cpu"))

    def close(self) -> None:
        self._host.close()
