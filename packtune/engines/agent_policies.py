"""Loads the stored policy of a run with several agents, as a plain policy for each of them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from packtune.engines.base import Engine, LoadedPolicy
from packtune.engines.trainer import PolicyWeights
from packtune.envs.spaces.facts import Spaces
from packtune.errors import BadInput
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.agents import AgentParams, weights_of_group
from packtune.hyperparameters.groups.groupings import grouping_faults, listed
from packtune.hyperparameters.registry import ALGORITHMS, built_in_name
from packtune.user_code import load_attribute, reference_to


def has_groups(params: AlgorithmParams) -> bool:
    """Whether these are the parameters of a run with several agents."""
    return isinstance(params, AgentParams) and params.agents is not None


def group_policies(
    engine: Engine,
    params: AlgorithmParams,
    weights: PolicyWeights,
    env: EnvFacts,
    spaces: Sequence[Spaces],
) -> dict[str, tuple[tuple[int, ...], LoadedPolicy]]:
    """The places of each group's agents and its policy, by its name. Raises BadInput."""
    if not isinstance(params, AgentParams) or params.agents is None:
        raise BadInput("the policy was trained for a single agent, and this env has several")
    if fault := next(grouping_faults(params.agents, env), None):
        raise BadInput(f"the policy's groups do not fit this env: {fault}")
    groups, stored = params.groups(env), sorted({name.rpartition("/")[0] for name in weights})
    if (names := sorted(group.name for group in groups)) != stored:
        raise BadInput(f"the policy has the groups {listed(stored)}, and not {listed(names)}")
    loaded = {}
    for name, places, _, own in groups:
        plain = own.replace(agents=None, central_value=False)
        try:
            policy = engine.load_policy(plain, weights_of_group(weights, name), *spaces[places[0]])
        except BadInput as error:
            raise BadInput(f"for the group {name}, {error}") from None
        loaded[name] = places, policy
    return loaded


def agent_policies(
    engine: Engine,
    params: AlgorithmParams,
    weights: PolicyWeights,
    env: EnvFacts,
    spaces: Sequence[Spaces],
    folder: Path = Path(),
    objects: Mapping[str, Any] | None = None,
) -> list[LoadedPolicy]:
    """The policy of each of the env's agents. Those of a group share one, and so its memory.

    `params` may be a run's own. A model that they name is found in `folder` or `objects`.
    """
    params = ALGORITHMS[built_in_name(type(params))](params.as_dict())
    if "model" in params.own_modules:
        params = params.replace(model=reference_to(load_attribute(params.model, folder, objects)))
    groups = group_policies(engine, params, weights, env, spaces).values()
    by_place = {place: policy for places, policy in groups for place in places}
    return [by_place[place] for place in range(len(spaces))]
