"""Resolves a point of the space to a config: its values, its env, its engine and its id."""

import graphlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.agents import AGENTS, AgentParams
from packtune.hyperparameters.groups.masks import ACTION_MASK, MaskParams, unused_mask
from packtune.hyperparameters.own_trainers import OwnParams
from packtune.hyperparameters.parameter import (
    ENV_PREFIX,
    MODEL_PREFIX,
    RLLIB_PREFIX,
    SCHEDULE_PREFIX,
    SELF_PLAY_PREFIX,
    Refusal,
    Role,
)
from packtune.hyperparameters.presets import PRESETS, Task, Values
from packtune.hyperparameters.registry import built_in_name
from packtune.hyperparameters.schedules import schedule_refusals, why_idle
from packtune.search_spaces.agents import agent_refusals, with_group_metrics
from packtune.search_spaces.configs import UNEXAMINED, Config, EngineProfile, RunEnv, digest
from packtune.search_spaces.schema.axes import matches
from packtune.search_spaces.schema.spec import Spec


class EnvFinder(Protocol):
    """Gives a `Space` the env of each config. Implemented by `envs.catalog.EnvCatalog`."""

    first: EnvFacts | None
    """The env's facts with each searched setting at its first value; None if it did not build."""

    def env_for(self, settings: Mapping[str, Any], count: int) -> RunEnv: ...


class EngineChooser(Protocol):
    """Gives a `Space` the engine of each config. Implemented by `engines.routing.Router`."""

    def deciding_facts(self, own: EnvFacts, first: EnvFacts) -> EnvFacts:
        """Pick the env facts that decide a config's engine and default model, and so its id.

        `own` are those of the config's own env, and `first` those of `EnvFinder.first`.
        """

    def facts_for_model(self, env: EnvFacts, given: Mapping[str, Any]) -> EnvFacts:
        """The deciding facts from which the default model is chosen, beside the `given` values."""

    def choose(self, params: AlgorithmParams, env: EnvFacts | None) -> EngineProfile: ...

    def unsupported(
        self, engine: str, params: AlgorithmParams, env: EnvFacts | None
    ) -> list[Refusal]:
        """A refusal for each of these values that the chosen engine would have to ignore."""


class StartingPolicy(NamedTuple):
    """The policy of `start_from`: a hash of its weights, and the parameters that they depend on."""

    digest: str
    algorithm: str
    engine: str
    values: Mapping[str, Any]

    def free_to_mask(self) -> "StartingPolicy":
        """A copy that does not insist on `action_mask: false`, as a mask needs no new weights."""
        values = {n: each for n, each in self.values.items() if n != ACTION_MASK or each}
        return self._replace(values=values)

    def refusals(self, params: AlgorithmParams, engine: str) -> Iterator[Refusal]:
        ours = {"algorithm": built_in_name(type(params)), "engine": engine} | params.as_dict()
        theirs = {"algorithm": self.algorithm, "engine": self.engine, **self.values}
        for name, value in theirs.items():
            if ours.get(name, value) != value:
                reason = f"the policy of start_from has {name} {value}, and not {ours[name]}"
                yield Refusal((name, "start_from"), reason)


class OwnEngineProfile(EngineProfile, Protocol):
    """The part of `engines.own.base.OwnEngine` that is needed to make its configs."""

    @property
    def identity(self) -> Any: ...

    def with_processes(self, params: OwnParams) -> OwnParams: ...


class Part(ABC):
    """Makes the configs of a spec that has one algorithm, one env and one list of wrappers."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self._searched = spec, set(spec.searched)
        self._fixed = {n: axis.values[0] for n, axis in spec.params.items() if not axis.searched}
        order = graphlib.TopologicalSorter({n: axis.when for n, axis in spec.params.items()})
        self._order = [name for name in order.static_order() if name in spec.params]

    @abstractmethod
    def config(self, point: Mapping[str, Any]) -> Config | None:
        """The config at `point`, or None where the spec excludes it."""

    def _meets(self, conditions: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
        return not conditions or matches(conditions, {**values, "algorithm": self.spec.algorithm})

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


class OwnTrainerPart(Part):
    """Makes the configs of a user's own trainer. A parameter whose `when` fails is left out."""

    def __init__(self, spec: Spec, engine: OwnEngineProfile) -> None:
        super().__init__(spec)
        self._engine = engine
        self._env = RunEnv(
            spec.envs[0],
            spec.folder,
            objects=spec.objects,
            metrics=spec.all_metrics,
            trainer_code=tuple(filter(None, [spec.trainer, spec.rllib_config])),
        )

    def config(self, point: Mapping[str, Any]) -> Config | None:
        chosen, values = {**self._fixed, **point}, dict[str, Any]()
        for name in self._order:
            if name in chosen and self._meets(self.spec.params[name].when, values):
                values[name] = chosen[name]
        params = self.spec.params_class({n: values[n] for n in self.spec.params if n in values})
        assert isinstance(params, OwnParams)
        if any(self._meets(conditions, params.as_dict()) for conditions in self.spec.exclude):
            return None
        engine = self._engine
        identity = [self.spec.env, engine.name, engine.identity, self._id_values(params)]
        params = engine.with_processes(params)
        refusals = tuple(params.refusals(None)) or tuple(engine.refusals(params))
        return Config(digest(identity), params, engine, self._env, refusals)


class _Unset(NamedTuple):
    """The values of the parameters that a spec leaves out: the `defaults`, and with the preset."""

    defaults: Values
    values: Values


class _Resolved(NamedTuple):
    """A point's parameters. The `when` fails for `unmet` ones, and never settles for `circular`."""

    params: AlgorithmParams
    unmet: frozenset[str] = frozenset()
    circular: Sequence[str] = ()


class AlgorithmPart(Part):
    """Makes the configs of one algorithm: applies presets, conditions and routing."""

    def __init__(
        self, spec: Spec, envs: EnvFinder, engines: EngineChooser, start: StartingPolicy | None
    ) -> None:
        super().__init__(spec)
        self._masks_by_default = (
            issubclass(spec.params_class, MaskParams) and not spec.has_first_defaults
        )
        if start and self._masks_by_default:
            start = start.free_to_mask()
        self._envs, self._engines, self._start = envs, engines, start
        self._passed_through = {ENV_PREFIX + key: value for key, value in spec.env_config.items()}
        self._passed_through |= {RLLIB_PREFIX + key: value for key, value in spec.rllib.items()}
        for key, value in spec.self_play or ():
            self._passed_through[SELF_PLAY_PREFIX + key] = value
        length = {"steps": spec.stop.steps} if spec.stop.steps else {}
        for name, schedule in spec.schedules.items():
            self._passed_through[SCHEDULE_PREFIX + name] = length | schedule
        self._conditions = {
            name: parameter.only_if
            for name, parameter in spec.params_class.declared.items()
            if parameter.only_if and (name in spec.params or spec.preset)
        }
        self._whens = {name: axis.when for name, axis in spec.params.items() if axis.when}
        inherited = start.values.items() if start else ()
        self._inherited = spec.changed_defaults(spec.algorithm)
        for name, value in inherited:
            if name in spec.params_class.declared or name.startswith(MODEL_PREFIX):
                self._inherited[name] = value

    def config(self, point: Mapping[str, Any]) -> Config | None:
        first = self._envs.first
        deciding = usual = first and self._engines.deciding_facts(first, first)
        params, unmet, circular = self._resolved(point, usual)
        if any(self._meets(conditions, params.as_dict()) for conditions in self.spec.exclude):
            return None
        env = self._envs.env_for(params.env_config, params.num_envs_per_env_runner)
        if first and (deciding := self._engines.deciding_facts(env.facts, first)) != usual:
            params, unmet, circular = self._resolved(point, deciding)
            env = self._envs.env_for(params.env_config, params.num_envs_per_env_runner)
        given = (
            self.spec.params.keys() - unmet | self.spec.changed_defaults(params.algorithm).keys()
        )
        engine, own = self._engines.choose(params, deciding), env.facts if first else None
        gaps = self._engines.unsupported(engine.name, params, own)
        unsettled = [*map(self._circle, circular)]
        lacks_masks = any(ACTION_MASK in gap.keys for gap in gaps)
        if own and own.has_mask and not own.agents and lacks_masks and ACTION_MASK not in given:
            unsettled.append(unused_mask(params, engine.name, own))
        if own and own.running_statistics and not self.spec.has_first_defaults:
            unsettled.append(_lost_statistics(params, own.running_statistics))
        if any("model" in gap.keys for gap in gaps) and "model" not in given:
            # The env's default model gives way where the engine lacks it.
            params = self._resolved(point, None).params
            gaps = self._engines.unsupported(engine.name, params, own)
        gaps = [gap for gap in gaps if ACTION_MASK not in gap.keys or ACTION_MASK in given]
        refusals = (*unsettled, *gaps, *_broken_rules(params, own, first))
        env = with_group_metrics(self.spec, params, env)
        refusals += (*schedule_refusals(params), *agent_refusals(self.spec, params, env))
        if own and own.agents and not isinstance(params, AgentParams):
            reason = f"only PPO trains an env of several agents, and {params.algorithm} does not"
            refusals = (Refusal(("algorithm", "env"), reason),)
        if self._start:
            refusals += tuple(self._start.refusals(params, engine.name))
        refusals = refusals or tuple(engine.refusals(params))
        values = self._id_values(params)
        identity: list[Any] = [self.spec.env, params.algorithm, engine.name, values]
        if self.spec.wrappers:
            identity.append([wrapper.written() for wrapper in self.spec.wrappers])
        if self._start:
            identity.append({"start_from": self._start.digest})
        return Config(digest(identity), params, engine, env, refusals, unmet=unmet)

    def _resolved(self, point: Mapping[str, Any], env: EnvFacts | None) -> _Resolved:
        """Resolve every parameter at `point`, as if a value whose `when` fails were not there.

        A condition may read a preset's value, which may follow another conditional one. So values
        are taken in round by round, until the conditions hold for just those that are in.
        """
        chosen = {**self._fixed, **point}
        if chosen.get(AGENTS, True) is None:
            del chosen[AGENTS]  # It asks for the env's default.
        if self.spec.has_first_defaults:
            return _Resolved(self._resolved_by_first_defaults(chosen, env))
        rounds = [frozenset(self._whens)]
        while True:
            given = {name: value for name, value in chosen.items() if name not in rounds[-1]}
            params = self._params(self._unset_values(given, env), given)
            values = params.as_dict()
            unmet = frozenset(n for n, when in self._whens.items() if not self._meets(when, values))
            if unmet in rounds:
                circle = rounds[rounds.index(unmet) :]
                changing = frozenset.union(*circle) - frozenset.intersection(*circle)
                return _Resolved(params, rounds[-1], sorted(changing))
            rounds.append(unmet)

    def _resolved_by_first_defaults(self, chosen: Values, env: EnvFacts | None) -> AlgorithmParams:
        """Resolve as version 1 of the defaults does, where a preset ignores every `when`."""
        kind = self.spec.params_class
        if issubclass(kind, MaskParams) and not kind.supports_masks:
            chosen.pop(ACTION_MASK, None)  # Such an algorithm had no such parameter.
        unset, given = self._unset_values(chosen, env), dict[str, Any]()
        for name in self._order:
            if name in chosen and self._meets(self.spec.params[name].when, unset.values | given):
                given[name] = chosen[name]
        return self._params(unset, given)

    def _unset_values(self, given: Values, env: EnvFacts | None) -> _Unset:
        kind, own = self.spec.params_class, self.spec.changed_defaults(self.spec.algorithm)
        facts = env and self._engines.facts_for_model(env, self._passed_through | own | given)
        for_env = kind.defaults_for_env(facts) if facts else {}
        if env and _has_any_mask(env) and self._masks_by_default:
            for_env |= {ACTION_MASK: True}
        beside = kind.defaults_beside(for_env | self._inherited | given)
        defaults = {**kind.defaults(), **for_env, **beside}
        preset = (
            self._preset(env, self._passed_through | for_env | self._inherited | given) | beside
        )
        return _Unset(defaults, defaults | preset | self._inherited | self._passed_through)

    def _params(self, unset: _Unset, given: Values) -> AlgorithmParams:
        """Lay the spec's values over the rest, and reset any parameter that has no effect."""
        defaults, values = unset.defaults, dict(unset.values)
        for name in filter(given.__contains__, self._order):
            # 1 and 1.0 would hash differently.
            is_float = isinstance(defaults.get(name), float) and type(given[name]) is int
            values[name] = float(given[name]) if is_float else given[name]
        params = self.spec.params_class(values)
        for name, condition in self._conditions.items():
            if not condition.holds(params):
                params = params.replace(**{name: defaults[name]})
        return _without_idle_schedules(params).with_step_budget(self.spec.stop.steps)

    def _circle(self, name: str) -> Refusal:
        when = self._whens[name]
        read = " and ".join([n for n in when if n not in self.spec.params] or when)
        return Refusal(
            (name,),
            f"the condition of {name} reads {read}, which changes as the conditions hold or fail; "
            f"give {read} a value under params",
            refuses_spec=True,
        )

    def _preset(self, env: EnvFacts | None, given: Mapping[str, Any]) -> dict[str, Any]:
        spec = self.spec
        if not spec.preset:
            return {}
        task = Task(env or UNEXAMINED, given, spec.stop.steps, spec.has_first_defaults)
        return PRESETS[spec.preset][spec.base_of(spec.algorithm)](task)


def _has_any_mask(env: EnvFacts) -> bool:
    return env.has_mask or any(agent.facts.has_mask for agent in env.agents)


def _without_idle_schedules(params: AlgorithmParams) -> AlgorithmParams:
    """Drop the schedules that are null or would change nothing, so that they give no new id."""
    values = params.as_dict()
    for name in [name for name in values if name.startswith(SCHEDULE_PREFIX)]:
        if not values[name] or why_idle(params, name.removeprefix(SCHEDULE_PREFIX)):
            del values[name]
    return params if len(values) == len(vars(params)) else type(params)(values)


def _lost_statistics(params: AlgorithmParams, wrapper: str) -> Refusal:
    instead = "set normalize_observations: true under params"
    if "normalize_observations" not in params.declared:
        instead = (
            "scale by fixed numbers, as TransformObservation can; only PPO and PPG have "
            "normalize_observations"
        )
    return Refusal(
        ("env",),
        f"its wrapper {wrapper} changes each observation by the earlier ones. In an evaluation and "
        f"after export it would start anew, and mislead the policy. Remove it, and {instead}",
        refuses_spec=True,
    )


def _broken_rules(
    params: AlgorithmParams, own: EnvFacts | None, first: EnvFacts | None
) -> list[Refusal]:
    """The rules that a config breaks on its env. A harmless one must also hold on the first env."""
    return [r for r in params.refusals(own) if not r.is_harmless or r in params.refusals(first)]
