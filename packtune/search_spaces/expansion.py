"""Grid and seeded random search: all the configs that a spec asks for."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from packtune.search_spaces.configs import Config, digest
from packtune.search_spaces.space import Space
from packtune.search_spaces.spec import MAX_RUNS, Spec

# This many draws in a row that add nothing mean that the space is used up. Under a large grid
# a draw is dear, and fewer are made.
MAX_REPEATED_DRAWS = 2000


def grid_size(spec: Spec) -> int:
    return math.prod(len(axis.values) for axis in spec.params.values() if axis.form == "grid")


def draw_limit(spec: Spec) -> int:
    return max(20, min(MAX_REPEATED_DRAWS, MAX_RUNS // grid_size(spec)))


def size_fault(spec: Spec) -> str | None:
    """Why the spec is too large, judged without expanding it."""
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
    """Sample number `index`. Each value hangs on its own name alone, so that a sweep keeps its
    configs when it gains samples or when its spec is reordered."""
    return {
        name: axis.at(int(digest([spec.search.seed, index, name]), 16) / 16**12)
        for name, axis in spec.params.items()
        if axis.sampled
    }


def expand(space: Space) -> list[Config]:
    """Distinct configs in a fixed order. A draw that adds none is not counted as a sample."""
    spec = space.spec
    configs: dict[str, Config] = {}
    wanted, repeats, seen = spec.search.samples or 1, 0, set()
    for index in itertools.count():
        sample, before = draw(spec, index), len(configs)
        if repr(sample) not in seen:
            seen.add(repr(sample))
            configs.update({config.config_id: config for config in cross_with_grid(space, sample)})
        repeats = 0 if len(configs) > before else repeats + 1
        wanted -= len(configs) > before
        if not wanted or repeats >= draw_limit(spec):
            break
    return list(configs.values())


def unused_parameters(spec: Spec, configs: list[Config]) -> dict[str, str]:
    """Parameters that the spec sets and that have an effect in no config, each with its need."""
    unused = {}
    for name, axis in spec.params.items():
        parameter = spec.params_class.declared.get(name)
        if not parameter or not parameter.only_if or axis.values == [parameter.default]:
            continue
        if not any(parameter.only_if.holds(config.params) for config in configs):
            unused[name] = parameter.only_if.text
    return unused
