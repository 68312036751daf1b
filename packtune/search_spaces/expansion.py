"""Expands a spec into its configs, by grid search and seeded random search."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from packtune.search_spaces.configs import Config, digest
from packtune.search_spaces.space import Space
from packtune.search_spaces.spec import MAX_RUNS, Spec

# After this many draws in a row that add no config, the space counts as exhausted. Each draw is
# crossed with the whole grid, so a large grid lowers the limit.
MAX_REPEATED_DRAWS = 2000


def grid_size(spec: Spec) -> int:
    return math.prod(len(axis.values) for axis in spec.params.values() if axis.form == "grid")


def draw_limit(spec: Spec) -> int:
    """How many draws in a row may add no config before the space counts as exhausted."""
    return max(20, min(MAX_REPEATED_DRAWS, MAX_RUNS // grid_size(spec)))


def size_fault(spec: Spec) -> str | None:
    """An error message if the spec asks for too many runs, judged without expanding it."""
    grid = grid_size(spec)
    samples, seeds, repeats = spec.search.samples or 1, len(spec.seeds), 1 + spec.checks.reruns
    total = (grid * samples * seeds + spec.checks.finalists * spec.checks.confirm_seeds) * repeats
    if total <= MAX_RUNS:
        return None
    return (
        f"{grid:,} grid points x {samples:,} samples x {seeds:,} seeds x {repeats} trainings is "
        f"{total:,} runs; a sweep may hold at most {MAX_RUNS:,}"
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


def draw(spec: Spec, index: int) -> dict[str, Any]:
    """Draw random sample number `index`: a value for each sampled parameter.

    A value depends on the search's seed, the index and its own name alone, so that a sweep keeps
    its configs when it gains samples or when its spec is reordered.
    """
    return {
        name: axis.at(int(digest([spec.search.seed, index, name]), 16) / 16**12)
        for name, axis in spec.params.items()
        if axis.sampled
    }


def expand(space: Space) -> list[Config]:
    """List the distinct configs of a grid or random search, in a fixed order.

    A draw that adds no config does not count towards `search.samples`.
    """
    spec = space.spec
    configs: dict[str, Config] = {}
    wanted, repeats, seen = spec.search.samples or 1, 0, set()
    for index in itertools.count():
        sample, before = draw(spec, index), len(configs)
        if repr(sample) not in seen:
            seen.add(repr(sample))
            configs.update({config.config_id: config for config in cross_with_grid(space, sample)})
        if len(configs) > before:
            wanted, repeats = wanted - 1, 0
        else:
            repeats += 1
        if not wanted or repeats >= draw_limit(spec):
            break
    return list(configs.values())


def unused_parameters(spec: Spec, configs: list[Config]) -> dict[str, str]:
    """Find the parameters that the spec sets but that have no effect in any config, to warn of.

    Returns, for each one's name, the condition under which it would have an effect.
    """
    unused = {}
    for name, axis in spec.params.items():
        parameter = spec.params_class.declared.get(name)
        if not parameter or not parameter.only_if or axis.values == [parameter.default]:
            continue
        if not any(parameter.only_if.holds(config.params) for config in configs):
            unused[name] = parameter.only_if.text
    return unused
