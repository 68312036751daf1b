"""Finds the settings of a spec that can change nothing, and decides which of them are refused.

A search over such a setting would rank equal runs by chance, so it is refused. So is a setting that
its engine never reads, unless a stored sweep's ids rest on it. The others draw a warning.
"""

import itertools
from collections.abc import Iterator, Sequence

from packtune.engines.base import Engine, IdleSetting
from packtune.engines.registry import ENGINES
from packtune.hyperparameters.parameter import SCHEDULE_PREFIX, with_prefix
from packtune.hyperparameters.schedules import why_idle
from packtune.search_spaces.configs import Config
from packtune.search_spaces.expansion import applies, new_configs, unused_parameters
from packtune.search_spaces.reading.document import KeyPath, Remark
from packtune.search_spaces.schema.spec import Spec
from packtune.search_spaces.space import Space

_MOST_SAMPLES = 200


def idle_settings(space: Space, configs: Sequence[Config]) -> tuple[list[Remark], list[Remark]]:
    """Return the errors and the warnings about the idle settings of a spec with these configs."""
    spec = space.spec
    idle = list(_find(spec, configs))
    warnings = [(each.path, each.reason) for each in idle]
    if any(_refusals(spec, idle)):
        # `configs` may be a few unlucky samples, so many more are tried before a refusal.
        more = itertools.chain.from_iterable(itertools.islice(new_configs(space), _MOST_SAMPLES))
        idle = list(_find(spec, [*configs, *more]))
    return list(dict(_refusals(spec, idle)).items()), warnings


def by_algorithm(
    spec: Spec, configs: Sequence[Config]
) -> Iterator[tuple[Spec, list[Config], list[Engine]]]:
    """Yield each algorithm's part of the spec, its configs, and the engines that can train it."""
    engines = ENGINES | {c.engine.name: c.engine for c in configs if isinstance(c.engine, Engine)}
    for part in spec.algorithm_parts:
        own = [config for config in configs if config.params.algorithm == part.algorithm]
        yield part, own, [each for each in engines.values() if each.trains(part.algorithm)]


def _refusals(spec: Spec, idle: Sequence[IdleSetting]) -> Iterator[Remark]:
    for path, reason, is_searched, is_never_read in idle:
        if is_searched and not spec.has_first_defaults:
            yield path, f"{reason}. A search over it would compare equal runs, so remove it"
        elif is_never_read and not spec.has_folder:
            yield path, f"{reason}. Delete it from the spec"


def _find(spec: Spec, configs: Sequence[Config]) -> Iterator[IdleSetting]:
    configs = [each for config in configs for each in config.on_each_env]
    for name, condition in unused_parameters(spec, configs).items():
        reason = f"has no effect: it applies only where {condition}"
        yield IdleSetting(("params", name), reason, len(spec.params[name].values) > 1)
    yield from _idle_schedules(spec, configs)
    found = [
        (part, own, {s.path: s for engine in engines for s in engine.idle_settings(part, own)})
        for part, own, engines in by_algorithm(spec, configs)
    ]
    for setting in (each for _, _, idle in found for each in idle.values()):
        # With several algorithms, it is only as idle as for the one that makes most use of it.
        for_each = [idle.get(setting.path) for p, own, idle in found if _gets(p, own, setting.path)]
        yield setting._replace(
            is_searched=setting.is_searched and all(for_each),
            is_never_read=setting.is_never_read and all(s and s.is_never_read for s in for_each),
        )


def _idle_schedules(spec: Spec, configs: Sequence[Config]) -> Iterator[IdleSetting]:
    """The schedules that every config has dropped, since their numbers are 0 or have no effect."""
    paths: dict[KeyPath, str] = {("schedules", name): name for name in spec.schedules}
    for name, axis in with_prefix(spec.params, SCHEDULE_PREFIX).items():
        paths |= {("params", SCHEDULE_PREFIX + name): name} if any(axis.values) else {}
    for path, name in paths.items():
        reasons = [why_idle(each.params, name) for each in configs if name in each.params.declared]
        if reasons and all(reasons):
            yield IdleSetting(path, f"has no effect: {reasons[0]}", is_never_read=True)


def _gets(part: Spec, configs: Sequence[Config], path: KeyPath) -> bool:
    """Whether the setting at `path` reaches any config of this part that can be trained."""
    possible = [config for config in configs if not config.refusals]
    if path[0] != "params":
        return bool(possible)
    axis = part.params.get(str(path[1]))
    return axis is not None and any(applies(axis, config) for config in possible)
