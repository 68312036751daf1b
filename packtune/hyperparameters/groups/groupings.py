"""The values of `agents`, and how each divides an env's agents into groups that share a policy."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Annotated, Any

from pydantic import PlainValidator

from packtune.errors import short_repr
from packtune.hyperparameters.env_facts import Agent, EnvFacts
from packtune.hyperparameters.values import respelt

SHARED, EACH = "shared", "each"
Grouping = str | dict[str, list[str]]
"""`shared`, `each`, or the names and patterns of each group's agents, by the group's name."""
_GROUP_NAME = re.compile(r"[\w-]{1,100}")
_NUMBERING = re.compile(r"[\W_]?\d+$")
_spaces = attrgetter(
    "shape", "observation_size", "uint8", "image_parts", "entries", "actions", "choices", "axes"
)


def _grouping(value: Any) -> Grouping | None:
    value = respelt(value, (SHARED, EACH))
    if value in (None, SHARED, EACH):
        return value
    if not isinstance(value, dict) or not value:
        raise ValueError('expected shared, each, or groups as in {good: ["agent_*"], bad: [boss]}')
    groups = {name: each if isinstance(each, list) else [each] for name, each in value.items()}
    for name, patterns in groups.items():
        if not _GROUP_NAME.fullmatch(name):
            raise ValueError("a group's name has only letters, digits, _ and -, and at most 100")
        if not patterns or not all(type(each) in (str, int) for each in patterns):
            raise ValueError(f'expected the agents of {name}, or patterns such as "agent_*"')
    return {name: list(map(str, patterns)) for name, patterns in groups.items()}


OptionalGrouping = Annotated[Grouping | None, PlainValidator(_grouping)]


def _matches(pattern: str, names: Sequence[str]) -> list[int]:
    """The places of the names that a pattern stands for. An agent's own name is no pattern."""
    if pattern in names:
        return [names.index(pattern)]
    return [place for place, name in enumerate(names) if fnmatchcase(name, pattern)]


def members_of(grouping: Grouping, env: EnvFacts) -> dict[str, tuple[int, ...]]:
    """The places of each group's agents, by its name, in the order of their first agents."""
    names = [agent.name for agent in env.agents]
    if grouping == SHARED:
        return {SHARED: tuple(range(len(names)))}
    if isinstance(grouping, str):
        return {name: (place,) for place, name in enumerate(names)}
    found = {
        group: tuple(sorted({place for each in patterns for place in _matches(each, names)}))
        for group, patterns in grouping.items()
    }
    return dict(sorted(found.items(), key=lambda item: item[1]))


def usual_grouping(env: EnvFacts) -> Grouping:
    """The default of `agents`: those whose names differ only in a last number share a policy.

    If any two such agents differ in their spaces, each agent of the env has its own.
    """
    by_stem = defaultdict(list)
    for agent in env.agents:
        by_stem[_NUMBERING.sub("", agent.name)].append(agent)
    if any(_odd_one(alike) for alike in by_stem.values()):
        return EACH
    if len(by_stem) == 1:
        return SHARED
    if not all(map(_GROUP_NAME.fullmatch, by_stem)):
        return EACH
    names = [agent.name for agent in env.agents]
    return {stem: _patterns(stem, alike, names) for stem, alike in by_stem.items()}


def _patterns(stem: str, alike: Sequence[Agent], names: Sequence[str]) -> list[str]:
    """A short way to name just these agents, whose names all begin with `stem`."""
    own = [agent.name for agent in alike]
    patterns = (each for each in (f"{stem}_*", f"{stem}*") if own[1:])
    return next(([p] for p in patterns if [names[at] for at in _matches(p, names)] == own), own)


def _odd_one(agents: Sequence[Agent]) -> Agent | None:
    """The first agent whose spaces differ from those of the first."""
    return next((each for each in agents if _spaces(each.facts) != _spaces(agents[0].facts)), None)


def grouping_faults(grouping: Grouping, env: EnvFacts) -> Iterator[str]:
    """Yield each reason why an env's agents cannot be grouped so."""
    names, members = [agent.name for agent in env.agents], members_of(grouping, env)
    for group, patterns in grouping.items() if isinstance(grouping, Mapping) else ():
        for pattern in (each for each in patterns if not _matches(each, names)):
            yield f"'{pattern}', in the group {group}, matches none of the agents {listed(names)}"
    owners = [[group for group in members if at in members[group]] for at in range(len(names))]
    if left_out := [name for name, own in zip(names, owners, strict=True) if not own]:
        yield f"no group has {listed(left_out)}; each agent must be in one"
    for name, own in [each for each in zip(names, owners, strict=True) if each[1][1:]][:1]:
        yield f"{name} is in the groups {' and '.join(sorted(own))}; each agent must be in just one"
    for places in members.values():
        if odd := _odd_one(agents := [env.agents[place] for place in places]):
            yield (
                f"{agents[0].name} and {odd.name} cannot share a policy, as their spaces differ: "
                f"{_difference(agents[0].facts, odd.facts)}. Put them into different groups, or "
                "leave agents out for groups that fit"
            )


def _difference(one: EnvFacts, other: EnvFacts) -> str:
    if one.observation_size != other.observation_size:
        return f"they observe {one.observation_size} and {other.observation_size} features"
    if (one.choices, one.axes) != (other.choices, other.axes):
        return f"one has {_actions(one)}, and the other {_actions(other)}"
    return "their observations or actions are laid out differently"


def _actions(own: EnvFacts) -> str:
    choices = [f"a choice of {options}" for options in own.choices]
    return " and ".join(choices + [f"a Box of {own.axes}"] * bool(own.axes))


def named_members(members: Mapping[str, Sequence[int]], env: EnvFacts) -> dict[str, list[str]]:
    """The names of each group's agents."""
    return {group: [env.agents[at].name for at in places] for group, places in members.items()}


def listed(names: Sequence[str]) -> str:
    """Names for a message, of which a long list shows the first few."""
    shown = ", ".join(name if len(name) < 40 else short_repr(name) for name in names[:8])
    return shown + (f" and {len(names) - 8} more" if names[8:] else "")
