"""A spec's search space, over all of its algorithms, envs and wrappers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from packtune.hyperparameters.parameter import SCHEDULE_PREFIX
from packtune.search_spaces.configs import Config, digest
from packtune.search_spaces.parts import Part
from packtune.search_spaces.schema.spec import Spec


@dataclass(frozen=True)
class Space:
    """A spec's search space, which turns a point (a value for each searched entry) into a config.

    It cuts the spec into parts with one algorithm, env and list of wrappers each. `part_of` builds
    the `Part` of such a spec.
    """

    spec: Spec
    part_of: Callable[[Spec], Part]

    @cached_property
    def _parts(self) -> dict[tuple[str, str], list[Part]]:
        """The parts, by algorithm and wrappers, in a list with one for each env."""
        spec = self.spec
        return {
            (algorithm, repr([each.written() for each in wrappers])): [
                self.part_of(spec.part(algorithm, env, wrappers)) for env in spec.envs
            ]
            for algorithm in spec.algorithms
            for wrappers in spec.wrapper_options
        }

    @cached_property
    def _names(self) -> dict[str, dict[str, str]]:
        return {algorithm: self.spec.names_for(algorithm) for algorithm in self.spec.algorithms}

    @cached_property
    def _smaller_spaces(self) -> "dict[tuple[frozenset[str], bool], Space]":
        return {}

    def without(self, entries: frozenset[str], excludes: bool = True) -> "Space":
        """This space without some entries of `params`, and perhaps without its `exclude`."""
        if (key := (entries, excludes)) not in self._smaller_spaces:
            params = {name: axis for name, axis in self.spec.params.items() if name not in entries}
            spec = replace(self.spec, params=params, exclude=self.spec.exclude if excludes else [])
            self._smaller_spaces[key] = replace(self, spec=spec)
        return self._smaller_spaces[key]

    def config(self, point: Mapping[str, Any]) -> Config | None:
        """The config at `point`, or None where the spec excludes it."""
        algorithm = point.get("algorithm", self.spec.algorithms[0])
        on_each = (self._on_env(algorithm, point, index) for index in range(len(self.spec.envs)))
        configs = list(filter(None, on_each))
        if len(configs) < len(self.spec.envs):
            return None
        entries = self._names[algorithm].items()
        choices = {e: getattr(configs[0].params, n) for n, e in entries if e != n and e in point}
        choices |= {"wrappers": point["wrappers"]} if "wrappers" in point else {}
        if self.spec.trainer_kind.declares_parameters:
            # A config's parameters lack a schedule that is null, or that would change nothing.
            scheduled = (n for n, _ in entries if n.startswith(SCHEDULE_PREFIX) and n in point)
            choices |= {name: vars(configs[0].params).get(name) for name in scheduled}
        config = _across_envs(configs) if configs[1:] else configs[0]
        return config.changed(lambda each: replace(each, choices=choices)) if choices else config

    def _on_env(self, algorithm: str, point: Mapping[str, Any], index: int) -> Config | None:
        """Resolve a point on the env with this index.

        Where the `when` of an entry such as `DQN.lr` fails, the plain `lr` applies again.
        """
        wrappers = repr(point["wrappers"]) if "wrappers" in point else next(iter(self._parts))[1]
        part, names = self._parts[algorithm, wrappers][index], self._names[algorithm]
        config = part.config({name: point[e] for name, e in names.items() if e in point})
        unmet = config.unmet if config else ()
        if hiding := frozenset(names[n] for n in unmet if names[n] != n and n in self.spec.params):
            return self.without(hiding)._on_env(algorithm, point, index)
        return config


def _across_envs(configs: Sequence[Config]) -> Config:
    """Merge a point's configs on several envs into one, which is refused if any of them is.

    A harmless setting is refused only if it is idle on every env.
    """
    everywhere = set.intersection(*(set(each.refusals) for each in configs))
    refusals = {
        refusal
        if refusal in everywhere
        else replace(refusal, reason=f"on {each.env.reference}, {refusal.reason}"): None
        for each in configs
        for refusal in each.refusals
        if refusal in everywhere or not refusal.is_harmless
    }
    config_id = digest(sorted(each.config_id for each in configs))
    per_env = tuple(
        replace(each, config_id=config_id, refusals=tuple(refusals), is_on_several=True)
        for each in configs
    )
    return replace(per_env[0], per_env=per_env)
