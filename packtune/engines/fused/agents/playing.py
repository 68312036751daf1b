"""A stack's envs of several agents, and how a group's policy acts in them.

To its policy, each agent of each env is one *column*. A group of n agents in E envs has E x n of
them, env by env. The arrays here lie on the host, and only the nets on the training device.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.agents.team import GroupPolicy, Team
from packtune.engines.fused.device.transfers import to_device, to_host
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.host_envs import HostSource
from packtune.engines.fused.envs.steps import PolicyInput, Steps
from packtune.engines.fused.members import Member
from packtune.engines.fused.normalisers import add_to_moments
from packtune.engines.fused.state import Arrays, Tensors, prefixed
from packtune.envs.agents.layout import AGENT_METRICS, AGENTS, FINAL_STATE, STATE, AgentLayout
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.metrics import METRICS, wanted_info
from packtune.envs.stepping.run_envs import FINAL


@contextlib.contextmanager
def on_host(entries: Tensors) -> Iterator[Arrays]:
    """These entries of the state as arrays. What is written to them goes into the state."""
    arrays = dict(zip(entries, to_host(*entries.values()), strict=True))
    yield arrays
    for name, array in arrays.items():
        entries[name].copy_(torch.from_numpy(array))


class Acted(NamedTuple):
    """What a group's policy saw, computed and chose, each as [runs, columns, ...]."""

    observations: np.ndarray
    outputs: np.ndarray
    actions: np.ndarray


class AgentEnvs:
    """`count` envs for each run. Between rollouts they are in the state, named with `prefix`.

    Within `playing`, call `act` for the agents that are `due`, and then `step`. With `learns`, the
    envs also give what only a value net needs. With `counts`, they give the sweep's metrics.
    """

    def __init__(
        self, team: Team, source: EnvSource, count: int, prefix: str, *, learns: bool, counts: bool
    ) -> None:
        self._team, self.count, self._prefix = team, count, prefix
        self.layout, self._device = AgentLayout(source.facts), team.setup.device
        self.metrics = source.metrics if counts else ()
        params, self._agents = team.params, len(source.facts.agents)
        # A fixed opponent keeps to the mask even where the policy does not.
        masks = params.action_mask or bool(params.self_play and source.facts.mask_source)
        info = self.layout.info(masks, params.central_value and learns) | wanted_info(self.metrics)
        if params.self_play and not all(each.agents for each in self.metrics):
            info[AGENT_METRICS] = np.full((self._agents, len(self.metrics)), np.nan)
        assert isinstance(source, HostSource)
        self.host = source.rows(count, self.layout.features, info)
        self._kept_info = [name for name in (MASK, STATE, METRICS) if name in info]
        self.computed_in: torch.dtype | None = None

    def start(self, member: Member) -> Arrays:
        opened = self.host.open(member)
        state = {name: opened[name] for name in ("observation", *self._kept_info)} | {
            "due": opened[AGENTS]["due"].copy(),
            "is_new": np.ones((self.count, self._agents), bool),
            "games": np.zeros(self.count, np.int64),
        }
        return prefixed(self._prefix, state | self._team.initial_memories(self.count))

    def memory(self, state: Tensors, group: int) -> Tensors:
        return self._team.memory(state, group, self._prefix)

    @contextlib.contextmanager
    def playing(self, members: Sequence[Member], state: Tensors) -> Iterator[None]:
        """Sets `due` and `is_new` [runs, envs, agents], and the `games` that each env has ended.

        An agent `is_new` until the first action of its life.
        """
        names = "observation", "due", "is_new", "games", *self._kept_info
        with on_host({name: state[self._prefix + name] for name in names}) as arrays:
            self.host.begin(members, state, self.host.noise(members, 1))
            self.latest, self._members = self.host.latest, members
            self._memories = [self.memory(state, index) for index in range(len(self._team.groups))]
            self.due, self.is_new, self.games = arrays["due"], arrays["is_new"], arrays["games"]
            carried = {name: self.latest.info[name] for name in self._kept_info}
            carried["observation"] = self.latest.observations
            for name, array in carried.items():
                array[...] = arrays[name]
            self.actions = np.zeros((len(members), self.count, self.layout.entries), np.float32)
            self._steps: list[tuple[np.ndarray, ...]] = []
            yield
            for name, array in carried.items():
                arrays[name][...] = array

    @property
    def working(self) -> np.ndarray:
        """Whether each env can step, [runs, envs]: its run has neither ended nor failed."""
        works = [bool(each.envs) and not each.failure for each in self._members]
        return np.repeat(np.array(works)[:, None], self.count, axis=1)

    def columns(self, group: int, by_agent: np.ndarray) -> np.ndarray:
        """[runs, envs, agents] -> [runs, the group's columns]."""
        return by_agent[:, :, self._team.groups[group].agents].reshape(len(by_agent), -1)

    def _parts(self, group: int, rows: np.ndarray, places: Sequence[slice]) -> np.ndarray:
        parts = [rows[:, :, places[agent]] for agent in self._team.groups[group].agents]
        return np.stack(parts, axis=2).reshape(len(rows), self.count * len(parts), -1)

    def _observed(self, group: int, which: np.ndarray, final: bool) -> Tensor:
        """What the group's nets take in the columns `which`, not yet normalised. The rest is 0."""
        (_, agents, facts, params), info = self._team.groups[group], self.latest.info
        rows = info[FINAL] if final else self.latest.observations
        own = self._parts(group, rows, self.layout.observations)
        seen = np.zeros((*which.shape, facts.observation_size), np.float32)
        np.copyto(seen[:, :, : own.shape[2]], own, where=which[:, :, None])
        if STATE in info:
            state = info[FINAL_STATE if final else STATE].repeat(len(agents), axis=1)
            np.copyto(seen[:, :, own.shape[2] :], state, where=which[:, :, None])
        return to_device(seen.astype(np.uint8) if params.keeps_uint8(facts) else seen, self._device)

    def final_observations(self, group: int, policy: GroupPolicy, which: np.ndarray) -> np.ndarray:
        """The last observations of the columns `which`, whose agents have just been truncated."""
        return to_host(policy.normalised(self._observed(group, which, final=True)))[0]

    def act(
        self,
        group: int,
        policy: GroupPolicy,
        who: np.ndarray,
        noise: Tensor | None = None,
        adapts: bool = False,
    ) -> Acted:
        """Choose the group's actions where `who` [runs, envs, agents] says, and move memories on.

        With `adapts`, their observations join the policy's running moments.
        """
        acts, memory = self.columns(group, who), self._memories[group]
        seen, on_device = self._observed(group, acts, final=False), to_device(acts, self._device)
        if adapts and policy.moments is not None:
            moments, reductions = policy.moments.clone(), self._team.backend.reductions
            add_to_moments(moments, seen.mT, on_device[:, None].expand(seen.mT.shape), reductions)
            # Adding nothing would still round, as often as other runs keep a rollout going.
            changes = on_device.any(dim=1)[:, None, None]
            policy.moments.copy_(torch.where(changes, moments, policy.moments))
        acted, chosen, after = self._decide(group, policy, seen, noise)
        for name, each in memory.items():
            each.copy_(torch.where(on_device[:, :, None], after[name], each))
        agents = self._team.groups[group].agents
        chosen = chosen.reshape(len(acts), self.count, len(agents), -1)
        for place, agent in enumerate(agents):
            own = self.actions[:, :, self.layout.actions[agent]]
            np.copyto(own, chosen[:, :, place], where=who[:, :, agent, None])
        return acted

    def look(self, group: int, policy: GroupPolicy) -> Acted:
        """What `act` would give for the agents that are due, without any effect."""
        seen = self._observed(group, self.columns(group, self.due), final=False)
        return self._decide(group, policy, seen, None)[0]

    def _decide(
        self, group: int, policy: GroupPolicy, seen: Tensor, noise: Tensor | None
    ) -> tuple[Acted, np.ndarray, Tensors]:
        algorithm, seen = self._team.algorithms[group], policy.normalised(seen)
        signals = {"done": self.columns(group, self.is_new)}
        if algorithm.params.action_mask:
            masks = self._parts(group, self.latest.info[MASK], self.layout.masks)
            signals[MASK] = masks | ~self.columns(group, self.due)[:, :, None]
        step = PolicyInput(seen, {n: to_device(each, self._device) for n, each in signals.items()})
        memory = {name: each.clone() for name, each in self._memories[group].items()}
        decision = algorithm.act(policy.net, step, memory, noise)
        self.computed_in = decision.outputs.dtype
        *acted, chosen = to_host(
            seen, decision.outputs.float().mT, decision.actions.float().mT, decision.env_actions
        )
        return Acted(*acted), chosen, memory

    def step(self, moves: np.ndarray) -> np.ndarray:
        """Step the envs that `moves` [runs, envs] picks. Returns each agent's `AGENT_STEP`.

        That of any other env is all 0.
        """
        self.actions[:, :, 0] = moves
        self.host.advance(0, self.actions)
        moved, given = moves & self.working, self.latest
        agents, outcomes = given.info[AGENTS].copy(), given.outcomes.copy()
        agents[~moved], outcomes[~moved] = 0, 0
        self.is_new &= ~(self.due & moved[:, :, None])
        self.is_new |= agents["terminated"] | agents["truncated"]
        np.copyto(self.due, agents["due"], where=moved[:, :, None])
        self.games += outcomes["terminated"] | outcomes["truncated"]
        metrics = [given.info[METRICS].copy()] if self.metrics else []
        self._steps.append((outcomes, ~moved, *metrics))
        return agents

    def steps(self) -> Steps:
        """The steps of the last `playing`, of each env as a whole. A held one counts as a reset."""
        outcomes, held, *metrics = (
            np.stack(each, axis=1) for each in zip(*self._steps, strict=True)
        )
        fields = (outcomes[name].copy() for name in ("reward", "score", "terminated", "truncated"))
        rewards, scores, terminated, truncated, is_held = (
            to_device(each, self._device) for each in (*fields, held)
        )
        info = {METRICS: to_device(metrics[0], self._device)} if metrics else {}
        return Steps(rewards, scores, terminated, truncated, is_held, info)
