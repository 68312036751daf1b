"""Turns a point of the search space into a config: its values, its env, its engine and its id."""

import graphlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

from packtune.algorithms.common import AlgorithmParams
from packtune.algorithms.env_facts import EnvFacts
from packtune.algorithms.parameter import ENV_PREFIX, RLLIB_PREFIX, Role
from packtune.algorithms.presets import PRESETS, Task
from packtune.algorithms.refusal import Refusal
from packtune.search_spaces.axes import matches
from packtune.search_spaces.configs import UNEXAMINED, Config, EngineProfile, RunEnv, digest
from packtune.search_spaces.spec import Spec


class EnvFinder(Protocol):
    """Gives a `Space` the env of each config. Implemented by `envs.catalog.EnvCatalog`."""

    first: EnvFacts | None
    """The env's facts with each searched setting at its first value; None if it failed to build."""

    def env_for(self, settings: Mapping[str, Any]) -> RunEnv: ...


class EngineChooser(Protocol):
    """Gives a `Space` the engine of each config. Implemented by `engines.routing.Router`."""

    def deciding_facts(self, own: EnvFacts, first: EnvFacts) -> EnvFacts:
        """Pick the env facts that decide a config's engine and default model, and so its id.

        `own` are those of the config's own env, and `first` those of `EnvFinder.first`.
        """

    def choose(self, params: AlgorithmParams, env: EnvFacts | None) -> EngineProfile: ...

    def unsupported(
        self, engine: str, params: AlgorithmParams, env: EnvFacts | None
    ) -> list[Refusal]:
        """A refusal for each of these values that the chosen engine would have to ignore."""


class Space:
    """A spec's search space. A point of it is a value for each searched parameter."""

    def __init__(self, spec: Spec, envs: EnvFinder, engines: EngineChooser) -> None:
        self.spec, self._envs, self._engines = spec, envs, engines
        self._passed_through = {ENV_PREFIX + key: value for key, value in spec.env_config.items()}
        self._passed_through |= {RLLIB_PREFIX + key: value for key, value in spec.rllib.items()}
        self._fixed = {n: axis.values[0] for n, axis in spec.params.items() if not axis.searched}
        self._searched = set(spec.searched)
        order = graphlib.TopologicalSorter({n: axis.when for n, axis in spec.params.items()})
        self._order = [name for name in order.static_order() if name in spec.params]
        self._conditions = {
            name: parameter.only_if
            for name, parameter in spec.params_class.declared.items()
            if parameter.only_if and (name in spec.params or spec.preset)
        }

    def with_preset(self, preset: str) -> "Space":
        return Space(replace(self.spec, preset=preset), self._envs, self._engines)

    def config(self, point: Mapping[str, Any]) -> Config | None:
        """The config at `point`, or None where the spec excludes it."""
        first = self._envs.first
        deciding = usual = first and self._engines.deciding_facts(first, first)
        params = self._params(point, usual)
        if any(matches(conditions, params.as_dict()) for conditions in self.spec.exclude):
            return None
        env = self._envs.env_for(params.env_config)
        if first and (deciding := self._engines.deciding_facts(env.facts, first)) != usual:
            params = self._params(point, deciding)
        engine, own = self._engines.choose(params, deciding), env.facts if first else None
        gaps = self._engines.unsupported(engine.name, params, own)
        if any("model" in gap.keys for gap in gaps) and "model" not in self.spec.params:
            # The env's default model gives way where the engine lacks it.
            params = self._params(point, None)
            gaps = self._engines.unsupported(engine.name, params, own)
        refusals = (*gaps, *_broken_rules(params, own, first))
        refusals = refusals or tuple(engine.refusals(params))
        identity: list[Any] = [
            self.spec.env,
            params.algorithm,
            engine.name,
            self._id_values(params),
        ]
        if self.spec.wrappers:
            identity.append([wrapper.written() for wrapper in self.spec.wrappers])
        return Config(digest(identity), params, engine, env, refusals)

    def _params(self, point: Mapping[str, Any], env: EnvFacts | None) -> AlgorithmParams:
        """Resolve every parameter at `point`. One whose condition fails takes its default."""
        kind, chosen = self.spec.params_class, {**self._fixed, **point}
        for_env = kind.defaults_for_env(env, self._passed_through | chosen) if env else {}
        defaults = {**kind.defaults(), **for_env}
        values = defaults | self._preset(env, for_env | chosen) | self._passed_through
        for name in self._order:
            if name in chosen and matches(self.spec.params[name].when, values):
                value = chosen[name]
                # 1 and 1.0 would hash differently.
                is_float = isinstance(defaults.get(name), float) and type(value) is int
                values[name] = float(value) if is_float else value
        params = kind(values)
        for name, condition in self._conditions.items():
            if not condition.holds(params):
                params = params.replace(**{name: defaults[name]})
        return params.with_step_budget(self.spec.stop.steps)

    def _preset(self, env: EnvFacts | None, given: Mapping[str, Any]) -> dict[str, Any]:
        spec = self.spec
        if not spec.preset:
            return {}
        return PRESETS[spec.preset][spec.algorithm](Task(env or UNEXAMINED, given, spec.stop.steps))

    def _id_values(self, params: AlgorithmParams) -> dict[str, Any]:
        """The values that a config's id hashes: those that are passed through or not defaults.

        A resource reservation does not change what a run learns. It counts only where the sweep
        searches it, since each of its values then needs a config of its own.
        """
        passed = {n: value for n, value in params.as_dict().items() if n not in params.declared}
        return passed | {
            name: value
            for name, value in params.id_values().items()
            if params.role(name) != Role.RESERVATION or name in self._searched
        }


def _broken_rules(
    params: AlgorithmParams, own: EnvFacts | None, first: EnvFacts | None
) -> list[Refusal]:
    """A harmless setting is refused only if it is idle on the first env too."""
    return [r for r in params.refusals(own) if not r.is_harmless or r in params.refusals(first)]
