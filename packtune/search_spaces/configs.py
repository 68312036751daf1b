"""A point of the space as a config and its runs, with the ids that name them."""

import graphlib
import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from packtune.search_spaces.axes import matches
from packtune.search_spaces.env_facts import EnvFacts
from packtune.search_spaces.parameters import (
    ENV_PREFIX,
    PARAMETERS,
    RLLIB_PREFIX,
    Params,
    defaults,
    is_scheduled,
    role,
    section,
)
from packtune.search_spaces.rules import Refusal, choose_engine, refusals
from packtune.search_spaces.spec import Spec


@dataclass(frozen=True)
class Config:
    """`params` holds every parameter of the algorithm, and the settings that are passed through."""

    config_id: str
    algorithm: str
    engine: str
    params: dict[str, Any]
    refusals: tuple[Refusal, ...] = ()

    @property
    def env_config(self) -> dict[str, Any]:
        return section(self.params, ENV_PREFIX)

    @property
    def stacks(self) -> bool:
        """Grouped convolutions measure slower than one net after another, so only MLPs do."""
        return self.engine == "fused" and self.params["model"] == "mlp"

    @cached_property
    def shape(self) -> str:
        """Equal for configs whose runs can be trained as one stack."""
        shared = {name: value for name, value in self.params.items() if role(name) != "number"}
        return digest([self.engine, shared])


@dataclass(frozen=True)
class Run:
    """A config with one seed. `rerun` counts from 1 for the repeats that check the original."""

    config: Config
    seed: int
    rerun: int = 0

    @cached_property
    def run_id(self) -> str:
        return digest([self.config.config_id, self.seed])

    @property
    def key(self) -> str:
        return run_key(self.run_id, self.rerun)


def run_key(run_id: str, rerun: int) -> str:
    return f"{run_id}-{rerun}"


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:12]


class Space:
    """Turns a choice of values for the searched parameters into a config."""

    def __init__(self, spec: Spec, env: EnvFacts | None) -> None:
        self.spec, self.env = spec, env
        self._base = defaults(spec.algorithm)
        if "model" in self._base and env and env.image and env.uint8 and env.fits_nature_cnn:
            self._base["model"] = "nature_cnn"
        self._base |= {ENV_PREFIX + key: value for key, value in spec.env_config.items()}
        self._base |= {RLLIB_PREFIX + key: value for key, value in spec.rllib.items()}
        self._fixed = {n: axis.values[0] for n, axis in spec.params.items() if not axis.searched}
        order = graphlib.TopologicalSorter({n: axis.when for n, axis in spec.params.items()})
        self.order = [name for name in order.static_order() if name in spec.params]

    def resolve(self, point: Params) -> dict[str, Any]:
        """Every parameter's value at `point`. One that is inactive there takes its default."""
        params = dict(self._base)
        chosen = {**self._fixed, **point}
        for name in self.order:
            if name in chosen and matches(self.spec.params[name].when, params):
                value = chosen[name]
                is_float = isinstance(self._base.get(name), float) and type(value) is int
                params[name] = float(value) if is_float and name in PARAMETERS else value
        for name, parameter in PARAMETERS.items():
            if name in chosen and parameter.active and not parameter.active.holds(params):
                params[name] = self._base[name]
        if is_scheduled(params) and not params["schedule_steps"]:
            params["schedule_steps"] = self.spec.stop.steps
        return params

    def config(self, point: Params) -> Config | None:
        """None for a point that the spec excludes."""
        spec, params = self.spec, self.resolve(point)
        if any(matches(conditions, params) for conditions in spec.exclude):
            return None
        engine = choose_engine(spec, params, self.env)
        identity = [spec.env, spec.algorithm, engine, self._deciding(params)]
        found = tuple(refusals(spec, engine, params, self.env))
        return Config(digest(identity), spec.algorithm, engine, params, found)

    def _deciding(self, params: Params) -> dict[str, Any]:
        """The values that tell this config from others.

        A reservation does not change what a run learns, so it counts only where the sweep
        searches it, and so needs a row for each of its values.
        """
        algorithm = self.spec.algorithm
        return {
            name: value
            for name, value in params.items()
            if name not in PARAMETERS
            or (
                value != PARAMETERS[name].defaults[algorithm]
                and (role(name) != "place" or (name in self.order and name not in self._fixed))
            )
        }
