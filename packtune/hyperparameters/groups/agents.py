"""The parameters of training several agents, and the policy groups that they give."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Self, cast

from packtune.hyperparameters.env_facts import Entry, EnvFacts, ImagePart
from packtune.hyperparameters.groups.groupings import (
    OptionalGrouping,
    grouping_faults,
    members_of,
    usual_grouping,
)
from packtune.hyperparameters.groups.masks import ACTION_MASK
from packtune.hyperparameters.groups.policy_gradient import PolicyGradientParams
from packtune.hyperparameters.parameter import SELF_PLAY_PREFIX, Refusal, shape, with_prefix
from packtune.hyperparameters.values import LARGE_CNNS, Flag
from packtune.user_code import POLICY_FILE

AGENTS, RANDOM_OPPONENT = "agents", "random"
_NOT_WITH_AGENTS = ("terminal_on_life_loss", "evaluation_video")
# What holds for a whole env, and so for each of its agents.
_OF_THE_ENV = ("mistake", "trouble", "threaded", "is_torch", "needs_gpu", "mask_source")


class SelfPlay(NamedTuple):
    """A spec's `self_play`: the fixed `opponent` of its score, and the size of its `pool`."""

    opponent: str = RANDOM_OPPONENT
    pool: int = 16

    @property
    def function(self) -> str | None:
        """The reference to the opponent, if that is a function of the user's."""
        return self.opponent if ":" in self.opponent else None

    @property
    def policy_file(self) -> str | None:
        """The opponent's file as the spec would name it, if that is an exported policy."""
        if self.function or self.opponent == RANDOM_OPPONENT:
            return None
        return str(PurePath(self.opponent.removesuffix(POLICY_FILE), POLICY_FILE))

    def policy_path(self, spec_folder: Path) -> Path | None:
        """The folder that holds the opponent, if that is an exported policy."""
        name = self.policy_file
        return (spec_folder / os.path.expanduser(name)).parent if name else None

    @property
    def references(self) -> list[str]:
        """What names the opponent among the user's code. A policy's file counts as code."""
        return list(filter(None, [self.function, self.policy_file]))


class Group(NamedTuple):
    """Agents that share a policy, by their places among the env's.

    `facts` and `params` describe that policy as a single agent's, with an env for each agent of
    each of the run's envs. A step of that env is one action of that agent.
    """

    name: str
    agents: tuple[int, ...]
    facts: EnvFacts
    params: "AgentParams"


def weight_name(group: str, name: str) -> str:
    """What a policy file calls a weight that a single agent's would call `name`."""
    return f"{group}/{name}"


def weights_of_group(weights: Mapping[str, Any], group: str) -> dict[str, Any]:
    """A group's part of a policy file, as the policy of a single agent with its spaces."""
    named = (name.rpartition("/") for name in weights)
    return {own: weights[weight_name(group, own)] for owner, _, own in named if owner == group}


class AgentParams(PolicyGradientParams):
    """Adds training in an env of several agents to an on-policy algorithm."""

    agents: OptionalGrouping = shape(
        None,
        "Which [agents](../guides/agents.md#groups) share a policy: `shared`, `each`, or "
        '`{GROUP: ["agent_*", ...]}`. By default, those whose names differ only in a number.',
    )
    central_value: Flag = shape(
        False,
        "With several agents: the value net also sees the env's state, as in "
        "[MAPPO](../guides/agents.md#a-central-value).",
    )

    @classmethod
    def defaults_for_env(cls, env: EnvFacts) -> dict[str, Any]:
        """All groups have one `model`, so it is a CNN only if that suits every agent."""
        usual = super().defaults_for_env
        if not env.agents:
            return usual(env)
        first, *others = (usual(agent.facts) for agent in env.agents)
        is_common = all(each == first for each in others)
        return (first if is_common else {}) | {AGENTS: usual_grouping(env)}

    @classmethod
    def defaults_beside(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        apart = {"vf_share_layers": False} if values.get("central_value") else {}
        return super().defaults_beside(values) | apart

    @property
    def self_play(self) -> SelfPlay | None:
        given = with_prefix(vars(self), SELF_PLAY_PREFIX)
        return SelfPlay(**given) if given else None

    def members(self, env: EnvFacts) -> dict[str, tuple[int, ...]]:
        """The places of each group's agents, by its name, in the order of their first agents."""
        return members_of(self.agents or usual_grouping(env), env)

    def groups(self, env: EnvFacts) -> list[Group]:
        return [self._group(name, own, env) for name, own in self.members(env).items() if own]

    def policies(self, env: EnvFacts) -> list[tuple[Self, EnvFacts]]:
        if not env.agents:
            return super().policies(env)
        return [(cast(Self, group.params), group.facts) for group in self.groups(env)]

    def tensor_bytes(self, env: EnvFacts) -> int:
        """Under self-play, a policy also has its pool, and the copy of it that is saved."""
        pool = self.self_play.pool if self.self_play else 0
        return super().tensor_bytes(env) + 2 * 4 * pool * self.net_size(env).weights

    @property
    def scoring_envs(self) -> int:
        return max(2, self.num_envs_per_env_runner // 4) if self.self_play else 0

    def plays_in_lockstep(self, env: EnvFacts) -> bool:
        """Whether its agents step together on the training device, as VMAS's do in a team."""
        return bool(env.agents) and env.is_vector and not self.self_play

    def sides(self, env: EnvFacts) -> list[tuple[int, ...]]:
        """The agents that win or lose a game together: each group, or each agent of a lone one."""
        groups = list(self.members(env).values())
        return groups if groups[1:] else [(place,) for place in groups[0]]

    def actions_an_iteration(self, env: EnvFacts) -> int:
        """The most actions that one agent of one env takes in an iteration."""
        return math.ceil(self.rollout_length / env.steps_a_turn)

    def _group(self, name: str, places: tuple[int, ...], env: EnvFacts) -> Group:
        own = env.agents[places[0]].facts
        facts = replace(own, resets_at_once=True)
        if self.central_value:
            facts = with_state(facts, env.state_size)
        columns = self.num_envs_per_env_runner * len(places)
        rows = columns * self.actions_an_iteration(env)
        minibatch = getattr(self, "minibatch_size", None)
        params = self.replace(
            num_envs_per_env_runner=columns,
            train_batch_size=rows,
            minibatch_size=minibatch and min(minibatch, rows),
            action_mask=self.action_mask and bool(own.choices),
            free_log_std=self.free_log_std and bool(own.axes),
        )
        return Group(name, places, facts, params)

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        if not env or not env.agents:
            yield from super().refusals(env)
            yield from self._lone_agent_refusals() if env and not env.mistake else ()
        elif faults := list(grouping_faults(self.agents or usual_grouping(env), env)):
            yield from super().refusals(None)
            yield from (Refusal((AGENTS, "env"), fault) for fault in faults)
        else:
            yield from self._group_refusals(env)
            yield from self._several_agent_refusals(env)

    def _lone_agent_refusals(self) -> Iterator[Refusal]:
        for name in filter(self.__getattribute__, (AGENTS, "central_value", "self_play")):
            yield Refusal((name,), f"{name} is for an env of several agents, and this one has one")

    def _group_refusals(self, env: EnvFacts) -> Iterator[Refusal]:
        """The rules of a single agent's env, for each group's facts.

        A mask, or a setting that would only be idle, need not suit more than one group.
        """
        whole = {name: getattr(env, name) for name in _OF_THE_ENV}
        sources = (agent.facts.mask_source for agent in env.agents)
        whole["mask_source"] = next(filter(None, sources), env.mask_source)
        rules = super().refusals
        found = {
            group: list(rules(replace(env.agents[places[0]].facts, **whole)))
            for group, places in self.members(env).items()
        }
        for refusal in dict.fromkeys(each for own in found.values() for each in own):
            groups = [group for group, own in found.items() if refusal in own]
            suits_one = any(all(r.keys != refusal.keys for r in own) for own in found.values())
            one_is_enough = refusal.is_harmless or refusal.keys == (ACTION_MASK,)
            has_own_rule = refusal.keys[0] in (*_NOT_WITH_AGENTS, "minibatch_size")
            if has_own_rule or (suits_one and one_is_enough):
                continue
            whose = "" if len(groups) == len(found) else f"for the group {groups[0]}, "
            yield replace(refusal, reason=whose + refusal.reason)

    def _several_agent_refusals(self, env: EnvFacts) -> Iterator[Refusal]:
        for name in _NOT_WITH_AGENTS:
            if getattr(self, name) is True:
                yield Refusal((name,), f"{name}: true is not available with several agents")
        if self.num_env_processes and self.plays_in_lockstep(env):
            yield Refusal(
                ("num_env_processes",),
                "a VMAS env steps in the process that trains, and on its device: leave "
                "num_env_processes out, and more runs or trials use more cores",
            )
        samples = max(group.params.train_batch_size for group in self.groups(env))
        if (getattr(self, "minibatch_size", None) or 0) > max(samples, self.train_batch_size):
            yield Refusal(
                ("minibatch_size", "train_batch_size"),
                f"minibatch_size is above the {samples} samples that train_batch_size "
                f"{self.train_batch_size} gives the largest group",
            )
        if self.central_value and self.vf_share_layers:
            yield Refusal(
                ("vf_share_layers", "central_value"),
                "a central value sees more than the policy, so they cannot share an encoder: set "
                "vf_share_layers to false",
            )
        has_frames = any(agent.facts.has_frames for agent in env.agents)
        if self.central_value and (has_frames or self.model in LARGE_CNNS):
            yield Refusal(
                ("central_value", "model"),
                "central_value is for vectors and small grids, and not for large images or their "
                "CNNs: set it to false",
            )
        if self.self_play and self.adaptive_gamma:
            yield Refusal(
                ("adaptive_gamma", "self_play"),
                "adaptive_gamma follows a run's returns, which say nothing under self_play",
            )
        if self.self_play and len(self.sides(env)) < 2:
            yield Refusal(("self_play",), "self_play needs two sides, and the env has one agent")


def with_state(own: EnvFacts, size: int) -> EnvFacts:
    """An agent's facts, with the env's state as one more entry of its observation."""
    first = own.observation_size
    return replace(
        own.seeing((first + size,)),
        image_parts=(ImagePart(0, own.shape, own.uint8),) if own.image else own.image_parts,
        entries=(*(own.entries or [Entry("observation", 0, first)]), Entry("state", first, size)),
        without_state=own,
    )
