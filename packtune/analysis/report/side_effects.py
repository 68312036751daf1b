"""Lists what differs between configs though it was not searched, as by a preset or a `when`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from packtune.analysis.display import cell, first_few
from packtune.hyperparameters.parameter import Role
from packtune.search_spaces.schema.spec import Spec

_SHOWN_VALUES = 3


def side_effects(spec: Spec, configs: Iterable[Mapping[str, Any]]) -> list[str]:
    """For each algorithm, a sentence on the unsearched parameters in which its configs differ.

    `configs` has each config's values on each env, with its `algorithm`, `engine` and `env`. A
    default may be left out.
    """
    groups: dict[str, dict[str, list[Mapping[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for values in configs:
        groups[values["algorithm"]][values["env"]].append(values)
    sentences = []
    for algorithm, by_env in groups.items():
        found = {n: v for own in by_env.values() for n, v in _unsearched(spec, algorithm, own)}
        if found:
            whose = f"{algorithm}'s configs" if spec.algorithms[1:] else "The configs"
            listed = ", ".join(f"{name} ({values})" for name, values in found.items())
            sentences.append(f"{whose} differ in more than was searched: {listed}.")
    return sentences


def _unsearched(
    spec: Spec, algorithm: str, configs: list[Mapping[str, Any]]
) -> Iterable[tuple[str, str]]:
    kind, entries = spec.class_of(algorithm), spec.names_for(algorithm)
    usual, searched = kind.defaults(), spec.searched
    for name in dict.fromkeys(name for values in configs for name in values):
        is_searched = name in searched or entries.get(name) in searched
        if is_searched or kind.role(name) == Role.RESERVATION:
            continue
        values = {repr(each): each for each in (c.get(name, usual.get(name)) for c in configs)}
        if len(values) > 1:
            cells = sorted("none" if each is None else cell(each) for each in values.values())
            yield name, first_few(cells, _SHOWN_VALUES)
