"""A stack's VMAS envs on the training device: in one simulator for all runs, or in one for each."""

import functools
import pickle
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.device.transfers import to_host
from packtune.engines.fused.draws import Draws
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.saved_envs import joined_parts, parts_of
from packtune.engines.fused.envs.steps import InfoDefaults, StackEnvs
from packtune.engines.fused.members import Member
from packtune.engines.seeding import derived_seed
from packtune.envs.agents.layout import AgentLayout
from packtune.envs.building.builder import mask_of
from packtune.envs.failures import EnvFailure, call_env
from packtune.envs.kinds.vmas_envs import VmasKind
from packtune.envs.stepping.run_envs import SavedEnvs
from packtune.envs.stepping.stalls import StallWatch
from packtune.envs.vmas.rows import BLOCK, PROBED, Dealer, RowSimulator, Starts, fields_of, settled
from packtune.envs.vmas.sharing import why_not_shared
from packtune.envs.vmas.simulator import Simulator, built
from packtune.envs.vmas.steps import VmasStep
from packtune.hyperparameters.groups.agents import AgentParams
from packtune.search_spaces.configs import Run, digest
from packtune.store.files.unpickling import DATA, unpickled

_OTHER_WAY = "the env is now saved in another way"


class LockstepEnvs(ABC):
    """`count` envs for each run, in which all agents act in every step and end together.

    A rollout calls `begin`, then `step` often, then `finish`. Between rollouts a run's envs are its
    member's `envs`. All tensors are [runs, envs, ...], and lie on `device`.
    """

    def __init__(self, source: "VmasSource", count: int, device: torch.device) -> None:
        self.count, self.device, self._metrics = count, device, source.metrics
        self._facts, self._watch, self._mask = source.facts, source.watch, mask_of(source.run.env)
        self._own_device = device if source.kind.takes_device else torch.device("cpu")
        self._build = functools.partial(source.kind.build, device=str(self._own_device))

    def _call(self, member: Member | None, call: Any, *args: Any) -> Any:
        return call_env(self._watch, member.run.key if member else "", call, *args, mask=self._mask)

    def open(self, member: Member) -> None:
        """Start a run's envs. If they fail to, so does the run."""
        try:
            if member.active:
                seed = derived_seed(member.run.seed, member.env_stream, member.steps)
                member.envs = self._call(member, self._opened, seed)
        except EnvFailure as failure:
            member.failure = str(failure)

    @abstractmethod
    def _opened(self, seed: int) -> Any: ...

    @abstractmethod
    def reopen(self, member: Member, saved: bytes) -> None:
        """As in `StackEnvs`, like `save`."""

    @abstractmethod
    def save(self, member: Member) -> bytes | None: ...

    @abstractmethod
    def begin(self, members: Sequence[Member]) -> Tensor:
        """Returns the observations to act on. Those of a run without envs mean nothing."""

    @abstractmethod
    def step(self, actions: Tensor) -> tuple[VmasStep, Tensor]:
        """Returns the step, and the observations to act on next."""

    @abstractmethod
    def finish(self) -> None: ...


def _working(member: Member) -> Any:
    return None if member.failure else member.envs


class SeparateEnvs(LockstepEnvs):
    """Each run has a simulator of its own, which takes any scenario."""

    def _opened(self, seed: int) -> Simulator:
        simulator = Simulator(built(self._build, self.count), self._metrics)
        simulator.reset(seed)
        return simulator

    def reopen(self, member: Member, saved: bytes) -> None:
        (part,) = parts_of(saved, self.count)
        if part.kind != self._facts.saving:
            raise EnvFailure(self._facts.why_unsaved or _OTHER_WAY)
        given = part.content, self._metrics, self._own_device
        member.envs = self._call(member, Simulator.loaded, *given)

    def save(self, member: Member) -> bytes | None:
        simulator: Any = member.envs
        content = simulator.saved() if simulator and self._facts.saving else None
        return content and joined_parts([SavedEnvs("state", 0, self.count, content)])

    def begin(self, members: Sequence[Member]) -> Tensor:
        zeros = functools.partial(torch.zeros, device=self._own_device)
        facts, count, self._members = self._facts, self.count, members
        self._blank = VmasStep(
            zeros(count, AgentLayout(facts).features),
            zeros(count, len(facts.agents), dtype=torch.float64),
            zeros(count, dtype=torch.bool),
            zeros(count, dtype=torch.bool),
            zeros(count, len(self._metrics), dtype=torch.float64),
        )
        return self._observations()

    def _observations(self) -> Tensor:
        seen = [(_working(member) or self._blank).observations for member in self._members]
        return torch.stack(seen).to(self.device)

    def step(self, actions: Tensor) -> tuple[VmasStep, Tensor]:
        steps = list(map(self._step_one, self._members, actions.to(self._own_device)))
        joined = (torch.stack(each).to(self.device) for each in zip(*steps, strict=True))
        return VmasStep(*joined), self._observations()

    def _step_one(self, member: Member, actions: Tensor) -> VmasStep:
        try:
            if simulator := _working(member):
                return self._call(member, simulator.step, actions)
        except EnvFailure as failure:
            member.failure = str(failure)
        return self._blank

    def finish(self) -> None:
        """Each simulator is up to date."""


@dataclass
class _RunRows:
    """One run's envs in a shared simulator.

    An env's next episode begins from its part of the run's latest deal, unless it `has_used` it.
    """

    seed: int
    deals: int
    rows: Tensor
    observations: Tensor
    has_used: Tensor
    dealt: Starts

    def close(self) -> None:
        """It holds only tensors."""


class SharedEnvs(LockstepEnvs):
    """One simulator steps the rows of all runs, and each run is dealt starts from its own seeds.

    An error in a step is that of the whole stack.
    """

    def __init__(self, source: "VmasSource", count: int, device: torch.device) -> None:
        super().__init__(source, count, device)
        self._simulator: RowSimulator | None = None
        self._call(None, self._prepare)

    def _prepare(self) -> None:
        self._state_parts = fields_of(settled(self._build, PROBED))
        self._dealer = Dealer(RowSimulator(settled(self._build, self.count), self._state_parts))
        self._absent = self._opened(0)

    def _deal(self, seed: int, number: int) -> Starts:
        return self._dealer.deal(int(np.random.SeedSequence([seed, number]).generate_state(1)[0]))

    def _opened(self, seed: int) -> _RunRows:
        dealt = self._deal(seed, 0)
        has_used = torch.ones(self.count, dtype=torch.bool, device=self._own_device)
        return _RunRows(seed, 0, *dealt, has_used, dealt)

    def save(self, member: Member) -> bytes | None:
        """Plain data. The latest deal is left out, since its seed gives it again."""
        if not isinstance(own := member.envs, _RunRows):
            return None
        arrays = [each.copy() for each in to_host(own.rows, own.observations, own.has_used)]
        content = pickle.dumps((repr(self._state_parts), own.seed, own.deals, arrays))
        return joined_parts([SavedEnvs("pickle", 0, self.count, content)])

    def reopen(self, member: Member, saved: bytes) -> None:
        (part,) = parts_of(saved, self.count)
        if part.kind != "pickle":
            raise EnvFailure(_OTHER_WAY)
        fields, seed, deals, arrays = unpickled(part.content, DATA)
        if fields != repr(self._state_parts):
            raise EnvFailure("the scenario's state now has other parts")
        rows, seen, has_used = (torch.tensor(each, device=self._own_device) for each in arrays)
        dealt = self._call(member, self._deal, seed, deals)
        own: Any = _RunRows(seed, deals, rows, seen, has_used, dealt)
        member.envs = own

    def begin(self, members: Sequence[Member]) -> Tensor:
        self._members = members
        runs: list[_RunRows] = [_working(member) or self._absent for member in members]
        self._rows = torch.stack([each.rows for each in runs])
        self._observations = torch.stack([each.observations for each in runs])
        self._has_used = torch.stack([each.has_used for each in runs])
        self._dealt = Starts(*map(torch.stack, zip(*(each.dealt for each in runs), strict=True)))
        size = len(members) * self.count
        self._padding = -size % BLOCK
        if not self._simulator or self._simulator.env.num_envs != size + self._padding:
            env = self._call(None, settled, self._build, size + self._padding)
            self._simulator = RowSimulator(env, self._state_parts, self._metrics)
        return self._observations.to(self.device)

    def _padded(self, by_run: Tensor) -> Tensor:
        flat = by_run.flatten(0, 1)
        return torch.cat([flat, flat[:1].expand(self._padding, -1)]) if self._padding else flat

    def _by_run(self, flat: Tensor) -> Tensor:
        return flat[: len(flat) - self._padding].unflatten(0, (len(self._members), self.count))

    def step(self, actions: Tensor) -> tuple[VmasStep, Tensor]:
        assert self._simulator
        given = self._padded(self._rows), self._padded(actions.to(self._own_device))
        rows, flat = self._call(None, self._simulator.step, *given)
        step = VmasStep(*map(self._by_run, flat))
        self._deal_again(done := step.done)
        self._has_used |= done
        ends, dealt = done[:, :, None], self._dealt
        self._rows = torch.where(ends & self._dealer.is_dealt, dealt.rows, self._by_run(rows))
        self._observations = torch.where(ends, dealt.observations, step.observations)
        return VmasStep(*(each.to(self.device) for each in step)), self._observations.to(
            self.device
        )

    def _deal_again(self, done: Tensor) -> None:
        """Deal to each run in which an env has ended that has used its start."""
        for row in np.flatnonzero((done & self._has_used).any(dim=1).tolist()).tolist():
            if own := _working(member := self._members[row]):
                try:
                    own.dealt = self._call(member, self._deal, own.seed, own.deals + 1)
                except EnvFailure as failure:
                    member.failure = str(failure)
                own.deals, self._has_used[row] = own.deals + 1, False
                for stacked, new in zip(self._dealt, own.dealt, strict=True):
                    stacked[row] = new

    def finish(self) -> None:
        latest = self._members, self._rows, self._observations, self._has_used
        for member, *tensors in zip(*latest, strict=True):
            if own := _working(member):
                own.rows, own.observations, own.has_used = tensors


class VmasSource(EnvSource):
    """The source of a VMAS env. Under self-play that steps on the host, where opponents act."""

    on_device = True

    @staticmethod
    def suits(run: Run) -> bool:
        return isinstance(run.params, AgentParams) and run.params.plays_in_lockstep(run.env.facts)

    def __init__(self, run: Run, runs: int, watch: StallWatch) -> None:
        super().__init__(run, runs, watch)
        self.kind, self.facts, mask = VmasKind(run.env), run.env.facts, mask_of(run.env)
        # An evaluation's settings, or one drawn from a range, may add noise, for one.
        if digest(dict(run.env.settings)) != self.facts.tried_settings:
            reason = call_env(watch, "", why_not_shared, self.kind.build, mask=mask)
            self.facts = replace(self.facts, why_apart=reason)
        spaces = call_env(watch, "", self.kind.agent_spaces, mask=mask)
        self.agent_spaces = list(spaces.values())
        self.action_space = self.agent_spaces[0][1]

    def envs(self, count: int, info: InfoDefaults, draws: Draws) -> StackEnvs:
        raise NotImplementedError("several agents play in lockstep_envs")

    def lockstep_envs(self, count: int, device: torch.device) -> LockstepEnvs:
        return (SeparateEnvs if self.facts.why_apart else SharedEnvs)(self, count, device)
