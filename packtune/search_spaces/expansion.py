"""Expands a spec into its configs, by grid search and seeded random search."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.parameter import PASSED_PREFIXES
from packtune.search_spaces.configs import Config, digest
from packtune.search_spaces.schema.axes import Axis, matches
from packtune.search_spaces.schema.sections import MAX_RUNS
from packtune.search_spaces.schema.spec import SEARCHABLE_KEYS, Spec
from packtune.search_spaces.space import Space

# After this many draws in a row that add no config, the space counts as exhausted. Each draw is
# crossed with the whole grid, so a large grid lowers the limit.
MAX_REPEATED_DRAWS = 2000


def grid_size(spec: Spec) -> int:
    return math.prod(len(axis.values) for axis in spec.params.values() if axis.form == "grid")


def draw_limit(spec: Spec) -> int:
    """How many draws in a row may add no config before the space counts as exhausted."""
    return max(20, min(MAX_REPEATED_DRAWS, MAX_RUNS // grid_size(spec)))


def most_samples(spec: Spec) -> int:
    """The most samples that a search may ever draw."""
    if not spec.search.is_open_ended:
        return spec.search.first_samples
    return MAX_RUNS // (grid_size(spec) * spec.runs_of_a_config * (1 + spec.checks.reruns))


def size_fault(spec: Spec) -> str | None:
    """An error message if the spec asks for too many runs, judged without expanding it."""
    grid = grid_size(spec)
    samples, seeds, repeats = (
        spec.search.first_samples,
        len(spec.common_seeds),
        1 + spec.checks.reruns,
    )
    total = (grid * samples * seeds + spec.checks.finalists * spec.checks.confirm_seeds) * repeats
    total, envs = total * len(spec.envs), f" x {len(spec.envs)} envs" if spec.envs[1:] else ""
    if total <= MAX_RUNS:
        return None
    return (
        f"{grid:,} grid points x {samples:,} samples x {seeds:,} seeds{envs} x {repeats} trainings "
        f"is {total:,} runs; a sweep may hold at most {MAX_RUNS:,}"
    )


def grid_points(spec: Spec) -> Iterator[dict[str, Any]]:
    grids = {name: axis.values for name, axis in spec.params.items() if axis.form == "grid"}
    for values in itertools.product(*grids.values()):
        yield dict(zip(grids, values, strict=True))


def cross_with_grid(space: Space, sample: Mapping[str, Any]) -> Iterator[Config]:
    """The configs of one sample, one for each grid point that is not excluded."""
    for point in grid_points(space.spec):
        if config := space.config({**sample, **point}):
            yield config


def uniform(*key: object) -> float:
    """A random number within [0, 1), which is the same whenever the key is."""
    return int(digest(key), 16) / 16**12


def draw(spec: Spec, index: int) -> dict[str, Any]:
    """Draw random sample number `index`: a value for each sampled parameter.

    A value depends on the search's seed, the index and its own name alone, so that a sweep keeps
    its configs when it gains samples or when its spec is reordered.
    """
    return {
        name: axis.at(uniform(spec.search.seed, index, name))
        for name, axis in spec.params.items()
        if axis.sampled
    }


def unset_values(space: Space) -> dict[str, Any]:
    """The values that the searched entries would have if they were left out: mostly the preset's.

    An entry that has no such value, as under a user's own trainer, is missing.
    """
    spec = space.spec
    if not spec.trainer_kind.declares_parameters:
        return {}
    # The env is built with its searched settings, which it may need.
    unset = frozenset(name for name in spec.searched if not name.startswith(PASSED_PREFIXES))
    point = {name: axis.values[0] for name, axis in spec.params.items() if name not in unset}
    found: dict[str, Any] = {}
    for algorithm in reversed(spec.algorithms):
        smaller = space.without(unset - set(SEARCHABLE_KEYS), excludes=False)
        config, entries = (
            smaller.config(point | {"algorithm": algorithm}),
            spec.names_for(algorithm),
        )
        assert config
        found |= {e: getattr(config.params, name) for name, e in entries.items() if e in unset}
    return found | {name: spec.params[name].values[0] for name in unset & set(SEARCHABLE_KEYS)}


def sample_near(spec: Spec, values: Mapping[str, Any]) -> dict[str, Any]:
    """The sample that is nearest to some values. It has the middle of a range that they lack."""
    axes = ((name, axis) for name, axis in spec.params.items() if axis.sampled)
    return {name: axis.nearest(values.get(name, math.nan)) for name, axis in axes}


def first_samples(space: Space) -> list[dict[str, Any]]:
    """The samples of `search.try_first`, each completed from the preset."""
    guesses = space.spec.search.try_first
    unset = unset_values(space) if guesses else {}
    return [sample_near(space.spec, unset | each) for each in guesses]


def new_configs(space: Space) -> Iterator[list[Config]]:
    """The configs that each draw of a grid or random search adds, in a fixed order.

    Those of `search.try_first` come first. A draw that adds none is left out.
    """
    spec, repeats = space.spec, 0
    seen: set[str] = set()
    draws = (draw(spec, index) for index in itertools.count())
    for sample in itertools.chain(first_samples(space), draws):
        added = {}
        if repr(sample) not in seen:
            crossed = cross_with_grid(space, sample)
            added = {each.config_id: each for each in crossed if each.config_id not in seen}
            seen.update([repr(sample), *added])
        repeats = 0 if added else repeats + 1
        if added:
            yield list(added.values())
        elif repeats >= draw_limit(spec):
            return


def expand(space: Space) -> list[Config]:
    """List the distinct configs of the samples that are known at the start."""
    draws = itertools.islice(new_configs(space), space.spec.search.first_samples)
    return list(itertools.chain.from_iterable(draws))


def applies(axis: Axis, config: Config) -> bool:
    """Whether an entry of `params` applies in a config, which it does unless its `when` fails."""
    return not axis.when or matches(axis.when, config.as_dict())


def unused_parameters(spec: Spec, configs: Sequence[Config]) -> dict[str, str]:
    """Find the parameters that the spec sets but that have no effect in any config.

    Returns, for each one's name, the condition under which it would have an effect.
    """
    unused = {
        name: "its 'when' holds"
        for name, axis in spec.params.items()
        if not any(applies(axis, each) for config in configs for each in config.on_each_env)
    }
    entries = {algorithm: spec.names_for(algorithm) for algorithm in spec.algorithms}
    for entry, axis in spec.params.items():
        name, owners = entry.rpartition(".")[2], axis.when.get("algorithm", entries)
        takers = [each for each in entries if entry in entries[each].values() and each in owners]
        if not takers and entry not in SEARCHABLE_KEYS:
            unused[entry] = "an algorithm of the sweep takes it"
        if not takers or entry.startswith(PASSED_PREFIXES):
            continue
        parameter = spec.class_of(takers[0]).declared.get(name)
        if not parameter or not parameter.only_if or axis.values == [parameter.default]:
            continue
        found = (each for config in configs for each in config.on_each_env if applies(axis, each))
        taking = (each.params for each in found if each.params.algorithm in takers)
        if not any(_has_effect(name, each) for each in taking):
            unused.setdefault(entry, parameter.only_if.text)
    return unused


def _has_effect(name: str, params: AlgorithmParams) -> bool:
    condition = params.declared[name].only_if
    return not condition or condition.holds(params)
