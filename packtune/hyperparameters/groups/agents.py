"""The parameters of training several agents, and the policy groups that they give."""

import math
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from packtune.hyperparameters.env_facts import Entry, EnvFacts, ImagePart
from packtune.hyperparameters.groups.policy_gradient import PolicyGradientParams
from packtune.hyperparameters.parameter import shape
from packtune.hyperparameters.values import Flag

SHARED = "shared"
SELF_PLAY_PREFIX = "self_play."


class SelfPlay(NamedTuple):
    """A spec's `self_play`: the fixed `opponent` of its score, and the size of its `pool`."""

    opponent: str = "random"
    pool: int = 16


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

    agents: Literal["shared", "each"] | dict[str, list[str]] = shape(
        SHARED, "Which agents share a policy."
    )
    central_value: Flag = shape(False, "Whether the value net also sees the env's state (MAPPO).")

    @property
    def self_play(self) -> SelfPlay | None:
        names = {SELF_PLAY_PREFIX + name: name for name in SelfPlay._fields}
        given = {name: vars(self)[key] for key, name in names.items() if key in vars(self)}
        return SelfPlay(**given) if given else None

    def members(self, env: EnvFacts) -> dict[str, tuple[int, ...]]:
        """The places of each group's agents, by its name, in the order of their first agents."""
        names = [agent.name for agent in env.agents]
        if self.agents == SHARED:
            return {SHARED: tuple(range(len(names)))}
        if isinstance(self.agents, str):
            return {name: (place,) for place, name in enumerate(names)}
        found = {
            group: tuple(
                place
                for place, name in enumerate(names)
                if any(name == each or fnmatchcase(name, each) for each in patterns)
            )
            for group, patterns in self.agents.items()
        }
        return dict(sorted(found.items(), key=lambda item: item[1]))

    def groups(self, env: EnvFacts) -> list[Group]:
        return [self._group(name, places, env) for name, places in self.members(env).items()]

    def sides(self, env: EnvFacts) -> list[tuple[int, ...]]:
        """The agents that win or lose a game together: each group, or each agent of a lone one."""
        groups = list(self.members(env).values())
        return groups if groups[1:] else [(place,) for place in groups[0]]

    def actions_an_iteration(self, env: EnvFacts) -> int:
        """The most actions that one agent of one env takes in an iteration."""
        return math.ceil(self.rollout_length / (len(env.agents) if env.takes_turns else 1))

    def _group(self, name: str, places: tuple[int, ...], env: EnvFacts) -> Group:
        own = env.agents[places[0]].facts
        facts = replace(own, resets_at_once=True)
        if self.central_value:
            facts = _with_state(facts, env.state_size)
        columns = self.num_envs_per_env_runner * len(places)
        rows = columns * self.actions_an_iteration(env)
        minibatch = getattr(self, "minibatch_size", None)
        params = self.replace(
            num_envs_per_env_runner=columns,
            train_batch_size=rows,
            minibatch_size=minibatch and min(minibatch, rows),
            action_mask=self.action_mask and bool(own.choices),
            free_log_std=self.free_log_std and bool(own.axes),
            cuda_graphs=False,
        )
        return Group(name, places, facts, params)


def _with_state(own: EnvFacts, size: int) -> EnvFacts:
    """An agent's facts, with the env's state as one more entry of its observation."""
    first = own.observation_size
    return replace(
        own.seeing((first + size,)),
        image_parts=(ImagePart(0, own.shape, own.uint8),) if own.image else own.image_parts,
        entries=(*(own.entries or [Entry("observation", 0, first)]), Entry("state", first, size)),
        value_features=size,
    )
