"""Configs and runs, and the ids that name them."""

import functools
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.agents import AgentParams
from packtune.hyperparameters.parameter import Refusal
from packtune.search_spaces.own_algorithms import trainable
from packtune.search_spaces.schema.metrics import Metric
from packtune.search_spaces.schema.wrappers import Wrapper

UNEXAMINED = EnvFacts(observation_size=1, actions="discrete", action_size=2)
"""Stands in for the facts of an env that has not been built."""
MODULE_PARAMETERS = "model", "critic"
"""The parameters that may name a torch module of the user's."""


@dataclass(frozen=True)
class RunEnv:
    """A run's env: all that a process needs to build it, and the facts known about it.

    `reference` is the spec's `env`, `folder` is where the spec's code lies, and `settings` is the
    run's own `env_config`. `registered` is Gymnasium's entry for the id, which workers lack if the
    user's program registered it. `objects` is as in `Spec`. A user's own trainer builds its env
    itself: `reference` is then only a name or empty, and `trainer_code` refers to that trainer.
    `count` is how many envs the run trains on.
    """

    reference: str
    folder: Path
    settings: Mapping[str, Any] = field(default_factory=dict)
    registered: Any = None
    wrappers: tuple[Wrapper, ...] = ()
    objects: Mapping[str, Any] = field(default_factory=dict)
    metrics: tuple[Metric, ...] = ()
    facts: EnvFacts = UNEXAMINED
    trainer_code: tuple[str, ...] | None = None
    count: int = 1

    def with_settings(self, changes: Mapping[str, Any]) -> "RunEnv":
        return replace(self, settings={**self.settings, **changes})

    @property
    def references(self) -> list[str]:
        if self.trainer_code is not None:
            return list(self.trainer_code)
        return [self.reference, *(wrapper.use for wrapper in self.wrappers)]


class Footprint(NamedTuple):
    """An engine's estimate of its memory, in bytes."""

    process: int
    """Host memory of each process before it holds any data."""
    tensors: int
    """Memory of each run's tensors, on whichever device trains it."""


class Overhead(NamedTuple):
    """An engine's estimate of the host seconds that its own code takes, apart from arithmetic."""

    step: float
    """For each step of a trial's envs, however many they are. `sample` is for each env's step."""
    sample: float
    update: float
    """For each of a run's minibatches."""


class Rates(NamedTuple):
    """The seconds that an engine's own code takes on a CPU, for resources/run_time.py.

    A pair has the seconds that a stack's runs share, and those of each run. The defaults are
    RLlib's.
    """

    start: float = 7.0
    """For a new process, until its first iteration."""
    iteration: tuple[float, float] = (10e-3, 0)
    round: tuple[float, float] = (0, 0)
    step: float = 1.2e-3
    """For each step of a trial's envs, however many they are. An evaluation's is `greedy_step`."""
    greedy_step: float = 1.2e-3
    sample: float = 85e-6
    """For each env's step."""
    update: float = 5e-3
    """For each minibatch of a stack."""
    weight: float = 10e-9
    """For each of a run's weights in an update."""
    activation: float = 1e-9
    """For each activation in one sample's pass through the net."""


class EngineProfile(Protocol):
    """The part of `engines.base.Engine` that config ids and the planner depend on."""

    name: str
    resumes_exactly: bool
    has_env_processes: bool
    overhead: Overhead
    trial_imports: tuple[str, ...]

    def refusals(self, params: AlgorithmParams) -> Iterator[Refusal]:
        """Reasons why this engine cannot train a config that is otherwise valid."""

    def stacks(self, params: AlgorithmParams) -> bool:
        """Whether one trial can train several runs with these parameters."""

    def footprint(self, params: AlgorithmParams, env: EnvFacts) -> Footprint: ...

    def rates(self, params: AlgorithmParams, env: EnvFacts) -> Rates: ...

    def acts_on_gpu(self, params: AlgorithmParams, learner_has_gpu: bool) -> bool:
        """Whether the process that runs the policy in the envs holds a GPU share."""


class Change(NamedTuple):
    """A step of a PBT schedule: from `iteration` on, a run trains with these `values`.

    Up to there it is a copy of the run of the config `parent` with the same env and seed.
    """

    generation: int
    iteration: int
    parent: str | None
    values: dict[str, float]


@dataclass(frozen=True)
class Config:
    """One point of the search space. It cannot be trained if it has `refusals`.

    `choices` holds its searched values that are no plain parameter, such as its wrappers. Under a
    list of envs, presets and defaults may differ by env. So `per_env` has a config for each, with
    the same id and `is_on_several`, and the other fields are the first one's.
    """

    config_id: str
    params: AlgorithmParams
    engine: EngineProfile
    env: RunEnv
    refusals: tuple[Refusal, ...] = ()
    choices: Mapping[str, Any] = field(default_factory=dict)
    per_env: "tuple[Config, ...]" = ()
    is_on_several: bool = False
    schedule: tuple[Change, ...] = ()
    unmet: frozenset[str] = frozenset()
    """The parameters whose `when` condition fails in this config, so that they keep their defaults.
    """

    @property
    def on_each_env(self) -> "tuple[Config, ...]":
        return self.per_env or (self,)

    def params_at(self, iterations: float = math.inf) -> AlgorithmParams:
        """The parameters in force after this many iterations of its schedule, or at its end."""
        due = [change for change in self.schedule if change.iteration <= iterations]
        return self.params.replace(**due[-1].values) if due else self.params

    def as_dict(self) -> dict[str, Any]:
        """Its algorithm, final parameters and `choices`, under the spec's names for them."""
        return {"algorithm": self.params.algorithm, **self.params_at().as_dict(), **self.choices}

    def changed(self, change: "Callable[[Config], Config]") -> "Config":
        """Apply a function to this config on each of its envs, and return the combined result."""
        first, *others = each = tuple(map(change, self.on_each_env))
        return replace(first, per_env=each) if others else first

    @property
    def stacks(self) -> bool:
        """Whether its runs can be stacked: trained together in one trial, as a batched model.

        A user's module on large images is taken to keep a core busy alone, as a large CNN does. A
        metric that a simulator gives for all its envs at once would mix the runs.
        """
        simulation = self.env.facts.simulation
        if simulation and any(each.name in simulation.pooled for each in self.env.metrics):
            return False
        is_large = self.env.facts.has_frames and "model" in self.params.own_modules
        return self.engine.stacks(self.params) and not is_large

    @cached_property
    def shape(self) -> str:
        """A hash of what stacked configs must have in common.

        It covers the algorithm, the engine and all parameters but the numbers that may differ per
        run.
        """
        return digest([self.params.algorithm, self.engine.name, self.params.shared_values()])

    def runs(self, seeds: Iterable[int]) -> "list[Run]":
        return [Run(each, each.env, seed) for seed in seeds for each in self.on_each_env]


@dataclass(frozen=True)
class Run:
    """One config trained on one env with one seed.

    `rerun` is 0 for the original, and counts from 1 for the repeats that check its reproducibility.
    `on_cpu` is set once `num_gpus: auto` has chosen the CPUs for it, though there are cards.
    `stack` has the ids of the runs that its trial must train, in order, if that is prescribed.
    """

    config: Config
    env: RunEnv
    seed: int
    rerun: int = 0
    on_cpu: bool = False
    stack: tuple[str, ...] = ()

    @property
    def params(self) -> AlgorithmParams:
        return self.config.params

    @property
    def code_references(self) -> list[str]:
        """Its references to the user's code: its env's, its modules, algorithm and opponent."""
        modules = (getattr(self.params, name, None) for name in MODULE_PARAMETERS)
        named = *self.env.references, *modules, self.params.algorithm
        game = self.params.self_play if isinstance(self.params, AgentParams) else None
        return [each for each in named if each and ":" in each] + (game.references if game else [])

    def with_code(self) -> "Run":
        """This run with the code of a user's algorithm, which does not travel with its config."""
        params = trainable(self.params, self.env.folder, self.env.objects)
        if params is self.params:
            return self
        return replace(self, config=replace(self.config, params=params))

    @cached_property
    def run_id(self) -> str:
        env = [self.env.reference] if self.config.is_on_several else []
        return digest([self.config.config_id, self.seed, *env])

    @property
    def key(self) -> str:
        return run_key(self.run_id, self.rerun)

    @property
    def shape(self) -> str:
        """The key by which runs are grouped: those of equal shape can be trained as one stack."""
        shape = _shape(self.config.shape, self.env.reference, *map(repr, self.env.wrappers))
        return f"{shape}-cpu" if self.on_cpu else shape


@functools.lru_cache(4096)
def _shape(*parts: str) -> str:
    return digest(parts)


def run_key(run_id: str, rerun: int) -> str:
    """The name of a run's files in the sweep folder."""
    return f"{run_id}-{rerun}"


def digest(data: Any) -> str:
    """A short, stable hash of JSON data, used for ids and for deriving seeds."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:12]
