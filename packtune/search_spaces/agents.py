"""What a spec adds to a config with several agents: its groups' metrics, and some rules."""

from collections.abc import Iterator
from dataclasses import replace

from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.agents import AGENTS, AgentParams
from packtune.hyperparameters.groups.groupings import (
    listed,
    members_of,
    usual_grouping,
)
from packtune.hyperparameters.parameter import Refusal
from packtune.search_spaces.configs import RunEnv
from packtune.search_spaces.schema.metrics import EVALUATION_SCORE, MAX_METRICS, Metric
from packtune.search_spaces.schema.spec import Spec

_OF_SUMMED_RETURNS = ("score", "auc", "steps_to_target", EVALUATION_SCORE)


def info_metrics(spec: Spec, env: RunEnv) -> tuple[Metric, ...]:
    """Those of an env's metrics that its `info` must give: all but any that may name a group.

    A policy of `start_from` brings its own groups, which may have any name.
    """
    if spec.start_from and env.facts.agents:
        return _without(spec, env, {each.name for each in env.metrics})
    return _without(spec, env, _possible_groups(spec, env.facts))


def _without(spec: Spec, env: RunEnv, groups: set[str]) -> tuple[Metric, ...]:
    """A metric that the spec lists is a key of `info`, whatever its name."""
    groups -= {each.name for each in spec.metrics}
    return tuple(each for each in env.metrics if each.name not in groups)


def _possible_groups(spec: Spec, env: EnvFacts) -> set[str]:
    """The names of the groups that any of a spec's configs may have on this env."""
    if not env.agents:
        return set()
    entries = filter(None, (spec.names_for(each).get(AGENTS) for each in spec.algorithms))
    axes = [spec.params[entry] for entry in entries]
    groupings = [value for axis in axes for value in axis.values]
    groupings += [spec.changed_defaults(each).get(AGENTS) for each in spec.algorithms]
    return {name for each in groupings for name in members_of(each or usual_grouping(env), env)}


def with_group_metrics(spec: Spec, params: AlgorithmParams, env: RunEnv) -> RunEnv:
    """The env of a config, with a metric for the return of each of its groups."""
    if not env.facts.agents or not isinstance(params, AgentParams):
        return env
    members = params.members(env.facts)
    returns = (Metric(name, "sum", may_be_flag=False, agents=members[name]) for name in members)
    of_info = _without(spec, env, {*members, *_possible_groups(spec, env.facts)})
    return replace(env, metrics=(*of_info, *returns))


def agent_refusals(spec: Spec, params: AlgorithmParams, env: RunEnv) -> Iterator[Refusal]:
    """Yield why a config cannot be measured as its spec asks. `env` has its groups' metrics."""
    if spec.self_play and not isinstance(params, AgentParams):
        yield Refusal(("self_play",), f"self_play is for PPO, and not for {params.algorithm}")
    if not env.facts.agents or not isinstance(params, AgentParams):
        return
    groups = list(params.members(env.facts))
    for name in (each.name for each in spec.metrics if each.name in groups):
        reason = f"metrics.{name} is the return of the group {name}, and is always recorded"
        yield Refusal(("metrics",), f"{reason}: delete it here, or rename the group", False, True)
    if len(env.metrics) > MAX_METRICS:
        yield Refusal(
            (AGENTS, "metrics", "env"),
            f"each of the {len(groups)} groups' returns is a metric, and a run may have at most "
            f"{MAX_METRICS} metrics: put the agents into fewer groups",
        )
    recorded = {each.name for each in env.metrics}
    for name in (each.name for each in spec.named_metrics if each.name not in recorded):
        yield Refusal(
            (AGENTS, "search.objective"),
            f"the objective is the return of the group {name}, but a config has only the groups "
            f"{listed(groups)}",
            refuses_spec=True,
        )
    if env.facts.is_zero_sum and (advice := summed_returns(spec, params, env.facts)):
        yield Refusal(("search.objective", "env"), advice, refuses_spec=True)


def summed_returns(spec: Spec, params: AlgorithmParams, env: EnvFacts) -> str | None:
    """Advice for a config that would be ranked by the sum of its opposed agents' returns."""
    is_summed = spec.objective in _OF_SUMMED_RETURNS and not spec.self_play
    if not (is_summed and (env.is_contest or env.is_zero_sum) and isinstance(params, AgentParams)):
        return None
    groups = list(params.members(env))
    name, each = (groups[0], "") if groups[1:] else (env.agents[0].name, "agents: each and ")
    return (
        "in this env one agent gains what another loses, so the sum of their returns says little "
        "of a config. Add the line 'self_play: true'. Or rank by one side's return, with "
        f"{each}search: {{objective: metrics.{name}}}"
    )
