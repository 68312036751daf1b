"""The schema of a spec file: `Spec` and its sections. docs/reference/spec.md describes each key."""

import itertools
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    field_validator,
)

from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.parameter import ENV_PREFIX, PASSED_PREFIXES, RLLIB_PREFIX
from packtune.hyperparameters.registry import OWN_TRAINERS, params_class
from packtune.hyperparameters.values import Count, Flag, Number, Positive, Size, UnitInterval, Whole
from packtune.search_spaces.configs import digest
from packtune.search_spaces.schema.axes import LISTS, Axis
from packtune.search_spaces.schema.commands import Command
from packtune.search_spaces.schema.metrics import (
    EVALUATION_PREFIX,
    EVALUATION_SCORE,
    METRICS_PREFIX,
    Metric,
    Metrics,
)
from packtune.search_spaces.schema.wrappers import Wrapper, Wrappers, wrapper_of

MAX_RUNS, MAX_ENVS = 100_000, 200
LATEST_DEFAULTS = 2
"""The version of the rules that fill in what a spec leaves open. A sweep folder keeps the version
under which it began, so that it finds its runs and keeps its numbers. docs/reference/folder.md
lists them."""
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


class Section(BaseModel):
    """Base class of a spec's nested mappings, such as `search` and `stop`."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Search(Section):
    """The keys of `search` that every method has: how much to search, and what to rank by.

    A method adds keys of its own in a subclass, in its file under sweeps/searches/. That subclass
    takes this one's place when a sweep is prepared. Until then such keys are kept unchecked, so a
    folder can be read without its method's code.
    """

    model_config = ConfigDict(extra="allow")

    method: str = "grid"
    samples: Annotated[Count, Field(le=MAX_RUNS)] | None = None
    seed: Whole = 0
    seconds: Positive | None = None
    objective: Annotated[str, Field(min_length=1)] | None = None
    direction: Literal["max", "min"] | None = None

    @classmethod
    def of(cls, spec: "Spec") -> Self:
        """The `search` of a prepared spec, typed as its method's subclass."""
        assert isinstance(spec.search, cls)
        return spec.search

    @property
    def is_open_ended(self) -> bool:
        """Whether it draws samples until its seconds are spent."""
        return bool(self.seconds and not self.samples)

    @property
    def first_samples(self) -> int:
        """How many random samples are drawn, checked and planned before anything trains."""
        return self.samples or 1


class Stop(Section):
    """The stopping conditions. A run ends after the first iteration that meets any of them.

    Without a `window`, the score's window follows the run's length; see store/runs/scores.py.
    """

    waits_for_full_window: ClassVar[bool] = False
    """Whether a target waits for `window` episodes even where the budget has no room for them."""
    counts_reports: ClassVar[bool] = False
    """Whether what counts as an episode is a script's report, which may be a mean already."""

    steps: Count | None = None
    iterations: Count | None = None
    seconds: Positive | None = None
    reward: Number | None = None
    window: Annotated[Count, Field(le=100_000)] | None = None

    @property
    def has_budget(self) -> bool:
        return bool(self.steps or self.iterations or self.seconds)

    def extended_to(self, steps: int) -> "Stop":
        """This stop with that budget in place of its own."""
        return type(self)(steps=steps, reward=self.reward, window=self.window)


class FirstStop(Stop):
    """A stop under the first version of the defaults."""

    waits_for_full_window: ClassVar[bool] = True


class ScriptStop(Stop):
    """The stop of a spec that has a `script`."""

    counts_reports: ClassVar[bool] = True


class FinalEvaluation(Section):
    """How each run's greedy policy is scored once it has trained, on seeds that it never saw."""

    episodes: Annotated[Count, Field(le=100_000)] = 50
    max_steps: Annotated[Count, Field(le=10**9)] = 27_000
    env_config: dict[str, Any] = Field(default_factory=dict)


_UNASKED_EVALUATION = FinalEvaluation.model_construct(episodes=20)
"""Shorter, since a sweep that names no objective should not take much longer for it."""


class RewardCheck(Section):
    """The score that the best config, or every config, must reach for the check to pass."""

    target: Number
    configs: Literal["best", "all"] = "best"
    within_steps: Count | None = None


class Checks(Section):
    """What a sweep verifies: a target reward, exact reruns, and finalists on held-out seeds."""

    reward: RewardCheck | None = None
    objective: Number | None = None
    allow_broken: UnitInterval = 0.0
    reruns: Annotated[Whole, Field(le=100)] = 0
    confirm_seeds: Annotated[Whole, Field(le=1000)] = 0
    finalists: Annotated[Count, Field(le=1000)] = 3

    @field_validator("reward", mode="before")
    @classmethod
    def _bare_target(cls, value: Any) -> Any:
        return value if value is None or isinstance(value, dict) else {"target": value}


class Packing(Section):
    """How runs are stacked and spread over GPUs, and how much of a cluster a sweep may take."""

    max_stack: Annotated[Count, Field(le=4096)] | None = None
    spread: Flag = True
    max_trials: Count | None = None
    max_gpus: Positive | None = None
    accelerator: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None


class Recovery(Section):
    """How a sweep survives failures: retries, stall detection and checkpoints."""

    retries: Annotated[Whole, Field(le=100)] = 3
    stall_seconds: Positive = 600.0
    checkpoint_seconds: Annotated[Number, Field(ge=0)] = 30.0
    checkpoint_disk: Size = "10GiB"


class Script(Section):
    """A command that trains one run, and the names under which it reports.

    `cwd` is the folder that it expects to work in, from the spec's. `settings` is what it gets as
    `wandb.config` and as `{settings}`, in place of the parameters nested by their dots.
    """

    command: Command
    score: Annotated[str, Field(min_length=1, max_length=500)]
    steps: Annotated[str, Field(min_length=1, max_length=500)] = "steps"
    cwd: Annotated[str, Field(min_length=1, max_length=500)] | None = None
    settings: dict[str, Any] | None = None

    @property
    def title(self) -> str:
        """The program with its file or module, as in `python -m pkg.train`."""
        words = list(itertools.dropwhile(re.compile(r"env$|\w+=").match, self.command))
        for place, word in enumerate(words):
            if words[place - 1 : place] == ["-m"]:
                return f"{words[0]} -m {word}"
            if place and re.fullmatch(r"[^=]+\.(py|sh)", word):
                return f"{words[0]} {word}"
        return " ".join(words[:1] if "".join(words[1:2]).startswith("-") else words[:2])

    @property
    def first_window(self) -> int:
        """The window of its score under the first version of the defaults."""
        name = self.score.lower()
        return 100 if "episod" in name and not re.search("mean|avg|average", name) else 1


def _seed_list(value: Any) -> Any:
    if isinstance(value, list):
        if len(set(map(repr, value))) < len(value):
            raise ValueError("each seed may be listed only once")
        return value
    if type(value) not in (int, float) or not 1 <= value <= MAX_RUNS or value % 1:
        raise ValueError(f"expected a list of seeds, or a count from 1 to {MAX_RUNS:,}")
    return list(range(1, int(value) + 1))


Text = Annotated[str, Field(min_length=1, max_length=500)]
Name = Annotated[Text, BeforeValidator(lambda v: str(v) if type(v) in (int, float) else v)]
Seeds = Annotated[list[Whole], Field(min_length=1), BeforeValidator(_seed_list)]


def _env_names(value: Any) -> Any:
    """A list of one env is that env."""
    if isinstance(value, dict) and value.keys() & set(LISTS):
        raise ValueError("to rank configs across envs, list them: [CartPole-v1, Acrobot-v1]")
    if not isinstance(value, list):
        return TypeAdapter(Text).validate_python(value)
    kind: Any = Annotated[list[Text], Field(min_length=1, max_length=MAX_ENVS)]
    names = TypeAdapter(kind).validate_python(value)
    if len(set(names)) < len(names):
        raise ValueError("each env may be listed only once")
    return names if names[1:] else names[0]


def _score_range(ends: list[float]) -> list[float]:
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError("expected [low, high], with the lower number first")
    return ends


EnvNames = Annotated[str | list[str], PlainValidator(_env_names)]
ScoreRange = Annotated[list[Number], AfterValidator(_score_range)]
Evaluated = Annotated[
    FinalEvaluation | None,
    BeforeValidator(lambda v: ({} if v else None) if isinstance(v, bool) else v),
]


@dataclass(frozen=True)
class Spec:
    """The validated description of a sweep. Each field before `folder` is a key of the spec file.

    `objects` holds the classes and functions that a program passed as its env, its wrappers or its
    trainer, by the references that stand for them.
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
    defaults: int = field(default=LATEST_DEFAULTS, compare=False)
    typed_evaluation_id: str | None = field(default=None, compare=False)
    """The `evaluation_id` that a stored spec had before its secrets were masked."""

    def under_defaults(self, version: int) -> "Spec":
        """This spec as a folder with that version of the defaults reads it."""
        stop = ScriptStop(**self.stop.model_dump()) if self.script else self.stop
        if version == 1:
            window = stop.window or (self.script.first_window if self.script else 100)
            stop = FirstStop(**stop.model_dump() | {"window": window})
        return replace(self, defaults=version, stop=stop)

    @property
    def has_first_defaults(self) -> bool:
        """Whether its folder was begun by packtune 0.1, whose ids and scores it must keep."""
        return self.defaults == 1

    @property
    def params_class(self) -> type[AlgorithmParams]:
        """The class that declares the parameters of the spec's first algorithm."""
        return params_class(self.algorithm)

    @property
    def has_own_trainer(self) -> bool:
        """If so, `algorithm` is the key that brings it, and `params` may have any names."""
        return self.algorithm in OWN_TRAINERS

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
        if self.has_own_trainer:
            return {name: name for name in self.params}
        own, declared = f"{algorithm}.", params_class(algorithm).declared
        shared = (n for n in self.params if n in declared or n.startswith(PASSED_PREFIXES))
        qualified = {n.removeprefix(own): n for n in self.params if n.startswith(own)}
        return {name: name for name in shared} | qualified

    def part(self, algorithm: str, env: str, wrappers: list[Wrapper]) -> "Spec":
        """The spec for one of its algorithms, on one of its envs, in one list of wrappers."""
        params = {name: self.params[entry] for name, entry in self.names_for(algorithm).items()}
        return replace(self, algorithm=algorithm, env=env, wrappers=wrappers, params=params)

    @property
    def algorithm_parts(self) -> "list[Spec]":
        """A part for each algorithm, for what does not depend on the env."""
        return [self.part(each, self.envs[0], self.wrappers) for each in self.algorithms]

    @property
    def runs_of_a_config(self) -> int:
        return len(self.seeds) * len(self.envs)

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
        """Also where an entry is an algorithm's own, such as `DQN.lr`, or a setting of RLlib."""
        own = (name for name in self.varied if not name.startswith(ENV_PREFIX))
        return [name for name in own if name.rpartition(".")[2] in parameters]

    @property
    def varied_batch_sizes(self) -> list[str]:
        return self._varied_among(_BATCH_SIZES)

    @property
    def varied_exploration(self) -> list[str]:
        """The entries that make the noise in training returns differ from config to config."""
        if self.has_own_trainer or self.has_first_defaults:
            return []
        kinds = map(params_class, self.algorithms)
        names = {name for kind in kinds for name in kind.exploration_parameters}
        return self._varied_among(names | {"algorithm"} if self.algorithms[1:] else names)

    @property
    def searches_batch_size(self) -> bool:
        """Whether its configs may overshoot a step budget by different amounts."""
        has_rllibs = any(name.startswith(RLLIB_PREFIX) for name in self.varied)
        return self.has_own_trainer or has_rllibs or bool(self.varied_batch_sizes)

    @property
    def is_timed(self) -> bool:
        """Whether time is a run's only budget."""
        return bool(self.stop.seconds) and not (self.stop.steps or self.stop.iterations)

    @property
    def planned_packing(self) -> Packing:
        """Where time is the only budget, runs train alone: a stack's runs would share theirs."""
        return self.packing.model_copy(update={"max_stack": 1}) if self.is_timed else self.packing

    @property
    def code_references(self) -> list[str]:
        """The spec's references to user code: its env, wrappers, setup, models and trainer."""
        if self.has_own_trainer:
            return list(filter(None, [self.trainer, self.rllib_config, self.setup]))
        wrappers = (each.use for option in self.wrapper_options for each in option)
        named = *self.envs, *wrappers, self.setup, *self.user_models
        return [reference for reference in named if reference and ":" in reference]

    @property
    def start_location(self) -> str | None:
        """The folder of `start_from`, which may also name the policy file within it."""
        if not self.start_from:
            return None
        name = self.start_from.removesuffix("policy.safetensors")
        return name if "://" in name else str(self.folder / os.path.expanduser(name))

    @property
    def user_models(self) -> list[str]:
        entries = dict.fromkeys(self.names_for(each).get("model") for each in self.algorithms)
        models = (model for name in entries if name for model in self.params[name].values)
        return [model for model in models if ":" in model]

    @property
    def target(self) -> float | None:
        """The reward that 'steps to target' refers to."""
        if self.stop.reward is None and self.checks.reward:
            return self.checks.reward.target
        return self.stop.reward

    @property
    def objective(self) -> str:
        """The name of the objective by which configs are ranked.

        The default is the score. But runs that stop at a reward all end just above it, and configs
        that explore differently must be compared without that noise.
        """
        usual = EVALUATION_SCORE if self.varied_exploration else "score"
        return self.search.objective or (usual if self.stop.reward is None else "steps_to_target")

    @property
    def ranks_by_evaluation(self) -> bool:
        return self.objective.startswith(EVALUATION_PREFIX)

    @cached_property
    def training_column(self) -> str:
        """The column of history that comes closest to the objective."""
        for metric in self.all_metrics:
            if self.objective in (metric.column, metric.evaluation_column):
                return metric.column
        return "score"

    @cached_property
    def evaluation(self) -> FinalEvaluation | None:
        """The final evaluation: the spec's own, or the default one if the objective needs it."""
        if self.final_evaluation or not self.ranks_by_evaluation:
            return self.final_evaluation
        return FinalEvaluation() if self.search.objective else _UNASKED_EVALUATION

    @cached_property
    def evaluation_id(self) -> str:
        """A stored evaluation counts only if it was made with these settings."""
        settings = self.evaluation and self.evaluation.model_dump()
        metrics = [each.written() for each in self.all_metrics]
        return self.typed_evaluation_id or digest([settings, metrics])

    @cached_property
    def all_metrics(self) -> tuple[Metric, ...]:
        """The spec's metrics, and the one that the objective names if they leave that out."""
        name = self.objective.removeprefix(EVALUATION_PREFIX).removeprefix(METRICS_PREFIX)
        is_metric = name and self.objective not in (name, EVALUATION_SCORE)
        is_new = is_metric and all(each.name != name for each in self.metrics)
        metrics = (*self.metrics, *([Metric(name)] if is_new else []))
        return tuple(replace(each, may_be_flag=not self.has_first_defaults) for each in metrics)

    @cached_property
    def evaluation_columns(self) -> list[str]:
        metrics = (each.evaluation_column for each in self.all_metrics)
        return [EVALUATION_SCORE, *metrics] if self.evaluation else []

    @property
    def result_columns(self) -> list[str]:
        """The columns that its metrics and its final evaluation add to the frames."""
        return [*(each.column for each in self.all_metrics), *self.evaluation_columns]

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
        data |= {"algorithm": None, "env": self.env or None} if self.has_own_trainer else {}
        data["params"] = {name: axis.written() for name, axis in self.params.items()}
        data["wrappers"] = [wrapper.written() for wrapper in self.wrappers]
        data["metrics"] = [metric.written() for metric in self.metrics]
        data |= {key: data["params"].pop(key) for key in SEARCHABLE_KEYS if key in self.params}
        return {k: v.model_dump() if isinstance(v, Section) else v for k, v in data.items()}


KEYS = {entry.name: entry.type for entry in fields(Spec) if entry.compare}
