"""`Spec`, a validated spec file, and what follows from it. docs/reference/spec.md has each key."""

import itertools
import os
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.parameter import (
    ENV_PREFIX,
    MODEL_PREFIX,
    RLLIB_PREFIX,
    SCHEDULE_PREFIX,
)
from packtune.hyperparameters.registry import OWN_TRAINERS, built_in_name, params_class
from packtune.hyperparameters.schedules import why_unschedulable
from packtune.hyperparameters.trainer_kind import TrainerKind
from packtune.search_spaces.configs import MODULE_PARAMETERS, digest
from packtune.search_spaces.own_algorithms import OwnAlgorithm
from packtune.search_spaces.schema.axes import Axis
from packtune.search_spaces.schema.metrics import (
    EVALUATION_PREFIX,
    EVALUATION_SCORE,
    METRICS_PREFIX,
    Metric,
    Metrics,
)
from packtune.search_spaces.schema.sections import (
    UNASKED_EVALUATION,
    Checks,
    EnvNames,
    Evaluated,
    FinalEvaluation,
    FirstStop,
    Name,
    Packing,
    Recovery,
    ScoreRange,
    Script,
    ScriptStop,
    Search,
    Section,
    Seeds,
    SelfPlayed,
    Stop,
    Text,
)
from packtune.search_spaces.schema.wrappers import Wrapper, Wrappers, wrapper_of

LATEST_DEFAULTS = 2
"""The version of the rules that fill in what a spec leaves open. A sweep folder keeps the version
under which it began, so that it finds its runs and keeps its numbers. docs/reference/folder.md
lists them."""
RATING = "rating"
SEARCHABLE_KEYS = ("algorithm", "wrappers")
"""Where one of these keys is searched, its axis is kept under `params`, with its first option in
the key's own field."""
# The parameters that decide how many steps an iteration takes. So can any of RLlib's own settings.
_BATCH_SIZES = (
    "train_batch_size",
    "train_batch_size_per_learner",
    "num_envs_per_env_runner",
    "num_env_runners",
    "num_learners",
    "rollout_fragment_length",
    "steps_per_iteration",
    "train_frequency",
    "algorithm",
)


class FirstGuess(NamedTuple):
    """Where a search began: the `position` on each axis that it knew of, as in `Coordinates`.

    The winner is compared with the config `baseline`, which may be the preset as it stands.
    """

    position: dict[str, float]
    baseline: str | None
    is_preset: bool


@dataclass(frozen=True)
class Spec:
    """The validated description of a sweep. Each field before `folder` is a key of the spec file.

    With a user's own trainer, `algorithm` is the key that names it, such as 'script'. `objects`
    holds the classes and functions that a program passed in place of references, such as its env,
    by the references that stand for them.
    """

    env: EnvNames = ""
    name: Name = "sweep"
    env_config: dict[str, Any] = field(default_factory=dict)
    wrappers: Wrappers = field(default_factory=list)
    algorithm: str = "PPO"
    preset: str | None = None
    engine: str = "auto"
    script: Script | None = None
    trainer: Text | None = None
    rllib_config: Text | None = None
    params: dict[str, Axis] = field(default_factory=dict)
    schedules: dict[str, Any] = field(default_factory=dict)
    self_play: SelfPlayed = None
    rllib: dict[str, Any] = field(default_factory=dict)
    exclude: list[dict[str, Any]] = field(default_factory=list)
    seeds: Seeds = field(default_factory=lambda: [1])
    start_from: Text | None = None
    metrics: Metrics = field(default_factory=list)
    final_evaluation: Evaluated = None
    score_ranges: dict[str, ScoreRange] = field(default_factory=dict)
    search: Search = field(default_factory=Search)
    stop: Stop = field(default_factory=Stop)
    checks: Checks = field(default_factory=Checks)
    packing: Packing = field(default_factory=Packing)
    recovery: Recovery = field(default_factory=Recovery)
    setup: Text | None = None
    loggers: list[Literal["tensorboard", "wandb", "mlflow"]] = field(
        default_factory=lambda: ["tensorboard"]
    )
    folder: Path = field(default=Path(), compare=False)
    objects: dict[str, Any] = field(default_factory=dict, compare=False)
    own_algorithms: dict[str, type[OwnAlgorithm]] = field(default_factory=dict, compare=False)
    """The classes of the user's algorithms. In a loaded sweep they have none of the user's code."""
    defaults: int = field(default=LATEST_DEFAULTS, compare=False)
    has_folder: bool = field(default=False, compare=False)
    """Whether its sweep exists already, so that its ids may rest on settings that do nothing."""
    typed_evaluation_id: str | None = field(default=None, compare=False)
    """The `evaluation_id` that a stored spec had before its secrets were masked."""
    builtin: frozenset[str] = field(default=frozenset(), compare=False)
    """The entries of `params` that `search.space` has added."""
    first_guess: FirstGuess | None = field(default=None, compare=False)
    """In a loaded sweep, that of its search."""
    flags: frozenset[str] = field(default=frozenset(), compare=False)
    """In a loaded sweep, the metrics that were 0 or 1 in every episode of every run."""
    is_rated: bool = field(default=False, compare=False)
    """In a loaded sweep, whether a tournament has rated its runs as they are now."""
    groups: tuple[str, ...] = field(default=(), compare=False)
    """In a loaded sweep, the names of its runs' groups of agents. Each one's return is a metric."""

    def under_defaults(self, version: int | None) -> "Spec":
        """This spec for a folder that stores that version of the defaults; None if it is new."""
        stop = ScriptStop(**self.stop.model_dump()) if self.script else self.stop
        if version == 1:
            window = stop.window or (self.script.first_window if self.script else 100)
            stop = FirstStop(**stop.model_dump() | {"window": window})
        defaults = version or LATEST_DEFAULTS
        return replace(self, defaults=defaults, has_folder=bool(version), stop=stop)

    @property
    def has_first_defaults(self) -> bool:
        """Whether its folder has version 1 of the defaults, whose ids and scores it must keep."""
        return self.defaults == 1

    @property
    def params_class(self) -> type[AlgorithmParams]:
        """The class that declares the parameters of the spec's first algorithm."""
        return self.class_of(self.algorithm)

    def class_of(self, algorithm: str) -> type[AlgorithmParams]:
        """The class that declares the parameters of a built-in algorithm, or of one of its own."""
        return self.own_algorithms.get(algorithm) or params_class(algorithm)

    def base_of(self, algorithm: str) -> str:
        """The built-in algorithm whose presets and ranges an algorithm takes."""
        return built_in_name(self.class_of(algorithm))

    def prefix_of(self, algorithm: str) -> str:
        """What an entry of `params` starts with that is for this algorithm alone, as `DQN.lr`."""
        own = self.own_algorithms.get(algorithm)
        return own.prefix if own else f"{algorithm}."

    def changed_defaults(self, algorithm: str) -> dict[str, Any]:
        """The values that a user's class gives to built-in parameters. They outrank a preset's."""
        own = self.own_algorithms.get(algorithm)
        return dict(own.declaration.defaults) if own else {}

    @property
    def declarations(self) -> dict[str, Any]:
        """What a sweep folder stores of the user's algorithms, so that it can be read as data."""
        own = self.own_algorithms.items()
        return {name: kind.declaration.model_dump(mode="json") for name, kind in own}

    @property
    def trainer_kind(self) -> TrainerKind:
        return self.params_class.trainer_kind

    @property
    def envs(self) -> list[str]:
        return self.env if isinstance(self.env, list) else [self.env]

    @property
    def algorithms(self) -> list[str]:
        return self.params["algorithm"].values if "algorithm" in self.params else [self.algorithm]

    @property
    def wrapper_options(self) -> list[list[Wrapper]]:
        if "wrappers" not in self.params:
            return [self.wrappers]
        return [list(map(wrapper_of, each)) for each in self.params["wrappers"].values]

    def names_for(self, algorithm: str) -> dict[str, str]:
        """The entries of `params` that an algorithm takes, by the parameter that each one sets."""
        kind = self.class_of(algorithm)
        entries = kind.entries_among(self.params)
        if not kind.trainer_kind.declares_parameters:
            return entries
        return {
            name: entry
            for name, entry in entries.items()
            if not name.startswith(SCHEDULE_PREFIX)
            or not why_unschedulable(kind, name.removeprefix(SCHEDULE_PREFIX))
        }

    def part(self, algorithm: str, env: str, wrappers: list[Wrapper]) -> "Spec":
        """A copy that is narrowed to one algorithm, one env and one list of wrappers."""
        params = {name: self.params[entry] for name, entry in self.names_for(algorithm).items()}
        kind, schedules = self.class_of(algorithm), self.schedules.items()
        own = {name: each for name, each in schedules if not why_unschedulable(kind, name)}
        narrowed = replace(self, algorithm=algorithm, env=env, wrappers=wrappers)
        return replace(narrowed, params=params, schedules=own)

    @property
    def algorithm_parts(self) -> "list[Spec]":
        """A `part` for each of its algorithms, for checks that do not depend on the env."""
        return [self.part(each, self.envs[0], self.wrappers) for each in self.algorithms]

    @property
    def common_seeds(self) -> list[int]:
        """The seeds that every config gets. A search may give its leaders the other `seeds`."""
        return self.seeds[:1] if self.search.pools_results else self.seeds

    @property
    def runs_of_a_config(self) -> int:
        return len(self.common_seeds) * len(self.envs)

    @property
    def searched(self) -> list[str]:
        return [name for name, axis in self.params.items() if axis.searched]

    @property
    def varied(self) -> list[str]:
        """The entries in which its configs may differ: those searched, or set on a condition."""
        conditional = [] if self.has_first_defaults else self.params.items()
        names = (name for name, axis in conditional if axis.when.keys() & self.searched)
        return list(dict.fromkeys([*self.searched, *names]))

    def _varied_among(self, parameters: Collection[str]) -> list[str]:
        """The varied entries that set any of these parameters, also as `DQN.lr` or `rllib.x`."""
        own = (name for name in self.varied if not name.startswith((ENV_PREFIX, MODEL_PREFIX)))
        return [name for name in own if name.rpartition(".")[2] in parameters]

    @property
    def varied_batch_sizes(self) -> list[str]:
        return self._varied_among(_BATCH_SIZES)

    @cached_property
    def varied_exploration(self) -> list[str]:
        """The varied entries that set exploration noise, and so bias the training returns."""
        if self.has_first_defaults or self.self_play:  # A game's score is of greedy play.
            return []
        kinds = map(self.class_of, self.algorithms)
        names = {name for kind in kinds for name in kind.exploration_parameters}
        return self._varied_among(names | {"algorithm"} if self.algorithms[1:] else names)

    @property
    def searches_batch_size(self) -> bool:
        """Whether its configs' iterations may differ in size, and overshoot a budget unequally."""
        has_rllibs = any(name.startswith(RLLIB_PREFIX) for name in self.varied)
        return has_rllibs or bool(self.varied_batch_sizes) or not self.trainer_kind.knows_workload

    @property
    def is_timed(self) -> bool:
        """Whether time is a run's only budget."""
        return bool(self.stop.seconds) and not (self.stop.steps or self.stop.iterations)

    @property
    def planned_packing(self) -> Packing:
        """`packing` as the planner applies it: with only a time budget, runs do not stack.

        The runs of a stack would have to share their seconds.
        """
        return self.packing.model_copy(update={"max_stack": 1}) if self.is_timed else self.packing

    @property
    def code_references(self) -> list[str]:
        """Its references to user code: its env, wrappers, setup, what trains and its opponent."""
        envs = self.envs if self.trainer_kind.builds_envs else []
        wrappers = (each.use for option in self.wrapper_options for each in option)
        modules = (each for name in MODULE_PARAMETERS for each in self.user_modules(name))
        named = self.trainer, self.rllib_config, *envs, *wrappers, self.setup
        named += (*self.algorithms, *modules)
        opponent = self.self_play.as_params.references if self.self_play else []
        return [reference for reference in named if reference and ":" in reference] + opponent

    @property
    def start_location(self) -> str | None:
        """The folder of `start_from`, which may also name the policy file within it."""
        if not self.start_from:
            return None
        return self.location_of(self.start_from.removesuffix("policy.safetensors"))

    def location_of(self, name: str) -> str:
        """Where a folder that the spec names lies. A relative path is from the spec's folder."""
        return name if "://" in name else str(self.folder / os.path.expanduser(name))

    def user_modules(self, parameter: str) -> list[str]:
        """The values of `model` or `critic` that name a class of the user's, as `nets.py:Net`."""
        takers = [each for each in self.algorithms if parameter in self.class_of(each).declared]
        entries = filter(None, (self.names_for(each).get(parameter) for each in takers))
        values = [value for name in entries for value in self.params[name].values]
        values += [self.class_of(each).defaults()[parameter] for each in takers]
        return [each for each in dict.fromkeys(values) if each and ":" in each]

    @property
    def target(self) -> float | None:
        """The reward that 'steps to target' refers to."""
        if self.stop.reward is None and self.checks.reward:
            return self.checks.reward.target
        return self.stop.reward

    @property
    def ranks_by_tournament(self) -> bool:
        """Whether a tournament gives the final ranking. Until it is played, the score ranks."""
        usual = RATING if self.self_play and self.stop.reward is None else None
        return next(iter(self.search.objectives), usual) == RATING

    @property
    def objective(self) -> str:
        """The name of the objective by which configs are ranked.

        The default is the score. But runs that stop at a reward all end just above it, and configs
        that explore differently must be compared without that noise.
        """
        if self.ranks_by_tournament:
            return RATING if self.is_rated else "score"
        usual = EVALUATION_SCORE if self.varied_exploration else "score"
        usual = usual if self.stop.reward is None else "steps_to_target"
        return next(iter(self.search.objectives), usual)

    @property
    def second_objective(self) -> str | None:
        """The name of the objective that is set against the first, to give a front."""
        return next(iter(self.search.objectives[1:]), None)

    @property
    def objectives(self) -> list[str]:
        return [self.objective, *self.search.objectives[1:]]

    @property
    def needs_evaluation(self) -> bool:
        """Whether either objective is measured in the final evaluation."""
        return any(name.startswith(EVALUATION_PREFIX) for name in self.objectives)

    @property
    def ranks_by_evaluation(self) -> bool:
        return self.objective.startswith(EVALUATION_PREFIX)

    @cached_property
    def training_column(self) -> str:
        """The history column to watch in training: the objective's metric, or else the score."""
        for metric in self.all_metrics:
            if self.objective in (metric.column, metric.evaluation_column):
                return metric.column
        return "score"

    @cached_property
    def evaluation(self) -> FinalEvaluation | None:
        """The final evaluation: the spec's own, or the default one if an objective needs it."""
        if self.final_evaluation or not self.needs_evaluation:
            return self.final_evaluation
        return FinalEvaluation() if self.search.objective else UNASKED_EVALUATION

    @cached_property
    def evaluation_id(self) -> str:
        """A hash of the final evaluation's settings. A stored result counts only if it matches."""
        settings = self.evaluation and self.evaluation.model_dump()
        metrics = [each.written() for each in self.named_metrics]
        return self.typed_evaluation_id or digest([settings, metrics])

    @cached_property
    def all_metrics(self) -> tuple[Metric, ...]:
        """The `named_metrics`, and the return of each of its `groups`."""
        named = (each for each in self.named_metrics if each.name not in self.groups)
        return (*named, *(Metric(name, "sum", may_be_flag=False) for name in self.groups))

    @cached_property
    def named_metrics(self) -> tuple[Metric, ...]:
        """The metrics that are listed, and any other that an objective names."""
        metrics = list(self.metrics)
        for objective in self.objectives:
            name = objective.removeprefix(EVALUATION_PREFIX).removeprefix(METRICS_PREFIX)
            is_metric = name and objective not in (name, EVALUATION_SCORE)
            if is_metric and all(each.name != name for each in metrics):
                metrics.append(Metric(name))
        return tuple(replace(each, may_be_flag=not self.has_first_defaults) for each in metrics)

    @property
    def result_columns(self) -> list[str]:
        """The columns that its metrics and its final evaluation add to the frames."""
        evaluated = [EVALUATION_SCORE, *(each.evaluation_column for each in self.all_metrics)]
        return [each.column for each in self.all_metrics] + (evaluated if self.evaluation else [])

    @property
    def held_out_seeds(self) -> list[int]:
        """The seeds on which finalists are confirmed, none of which the search uses.

        They lie far from the seeds that people pick, so that seeds added to a sweep do not collide.
        """
        taken = set(self.seeds)
        fresh = (seed for seed in itertools.count(1_000_001) if seed not in taken)
        return list(itertools.islice(fresh, self.checks.confirm_seeds))

    def written(self) -> dict[str, Any]:
        """The spec as plain data that reads back to an equal spec."""
        data = {key: getattr(self, key) for key in KEYS}
        data["algorithm"] = None if self.algorithm in OWN_TRAINERS else self.algorithm
        data["env"] = self.env or None
        data["params"] = {name: axis.written() for name, axis in self.params.items()}
        data["wrappers"] = [wrapper.written() for wrapper in self.wrappers]
        data["metrics"] = [metric.written() for metric in self.metrics]
        for key in (each for each in ("schedules", "self_play") if not data[each]):
            del data[key]  # So that a release without that key reads the spec.
        data |= {key: data["params"].pop(key) for key in SEARCHABLE_KEYS if key in self.params}
        return {k: v.model_dump() if isinstance(v, Section) else v for k, v in data.items()}


KEYS = {entry.name: entry.type for entry in fields(Spec) if entry.compare}
