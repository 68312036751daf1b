"""Finds the searched settings that can change nothing, whose values would rank by chance."""

import itertools
from collections.abc import Sequence

from packtune.engines.own.base import OwnEngine
from packtune.engines.registry import ENGINES
from packtune.search_spaces.configs import Config
from packtune.search_spaces.expansion import applies, new_configs, unused_parameters
from packtune.search_spaces.reading.document import KeyPath
from packtune.search_spaces.schema.spec import Spec
from packtune.search_spaces.space import Space

_MOST_SAMPLES = 200


def idle_search_faults(space: Space, configs: Sequence[Config]) -> list[tuple[KeyPath, str]]:
    """The key and the message of each. A stored sweep from before this rule has only warnings.

    `configs` may be a few samples, so a setting that is idle in those is tried in many more.
    """
    if space.spec.has_first_defaults or not _idle_searches(space.spec, configs):
        return []
    more = itertools.chain.from_iterable(itertools.islice(new_configs(space), _MOST_SAMPLES))
    return [
        (path, f"{reason}. A search over it would compare equal runs, so remove it")
        for path, reason in _idle_searches(space.spec, [*configs, *more]).items()
    ]


def _idle_searches(spec: Spec, configs: Sequence[Config]) -> dict[KeyPath, str]:
    configs = [each for config in configs for each in config.on_each_env]
    idle: dict[KeyPath, str] = {
        ("params", name): f"has no effect: it applies only where {condition}"
        for name, condition in unused_parameters(spec, configs).items()
        if spec.params[name].values[1:]
    }
    if isinstance(own := configs[0].engine, OwnEngine):
        return dict(own.idle_searches(spec, configs)) | idle
    for engine in ENGINES.values():
        found = []
        for part in spec.algorithm_parts:
            its_own = [config for config in configs if config.params.algorithm == part.algorithm]
            found.append((its_own, dict(engine.idle_searches(part, its_own))))
        for path, reason in (each for _, reasons in found for each in reasons.items()):
            # It is worth searching if it counts for any algorithm that gets it.
            others = (each for its_own, reasons in found if path not in reasons for each in its_own)
            if not any(applies(spec.params[str(path[1])], each) for each in others):
                idle.setdefault(path, reason)
    return idle
