"""The schema of a spec file: `Spec` and its sections. docs/spec.md describes each key."""

import itertools
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from packtune.algorithms.common import AlgorithmParams
from packtune.algorithms.parameter import RLLIB_PREFIX
from packtune.algorithms.registry import ALGORITHMS
from packtune.algorithms.values import Count, Flag, Number, Positive, Size, Whole
from packtune.search_spaces.axes import Axis
from packtune.search_spaces.wrappers import Wrappers

MAX_RUNS = 100_000
# The parameters that decide how many steps an iteration takes. So can any of RLlib's own settings.
_BATCH_SIZES = (
    "train_batch_size",
    "num_envs_per_env_runner",
    "num_env_runners",
    "num_learners",
    "rollout_fragment_length",
    "steps_per_iteration",
    "train_frequency",
)


class Section(BaseModel):
    """Base class of a spec's nested mappings, such as `search` and `stop`."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Halving(Section):
    """Successive halving: prunes `rungs` times, each time keeping one config in `factor`."""

    factor: Annotated[Number, Field(gt=1, le=100)] = 4.0
    rungs: Annotated[Count, Field(le=10)] = 1


class Search(Section):
    """How configs are chosen, and the objective by which they are ranked.

    `method` and `objective` are checked against their registries when a sweep is prepared.
    """

    method: str = "grid"
    samples: Annotated[Count, Field(le=MAX_RUNS)] | None = None
    seed: Whole = 0
    objective: Annotated[str, Field(min_length=1)] | None = None
    sampler: Literal["tpe", "random", "gp"] = "tpe"
    batch: Annotated[Count, Field(le=10_000)] = 8
    overlap: Flag = False
    halving: Halving | None = None

    @field_validator("halving", mode="before")
    @classmethod
    def _halving_from_flag(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value


class Stop(Section):
    """The stopping conditions. A run ends after the first iteration that meets any of them."""

    steps: Count | None = None
    iterations: Count | None = None
    seconds: Positive | None = None
    reward: Number | None = None
    window: Annotated[Count, Field(le=100_000)] = 100


class RewardCheck(Section):
    """The score that the best config, or every config, must reach for the check to pass."""

    target: Number
    configs: Literal["best", "all"] = "best"
    within_steps: Count | None = None


class Checks(Section):
    """What a sweep verifies: a target reward, exact reruns, and finalists on held-out seeds."""

    reward: RewardCheck | None = None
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


@dataclass(frozen=True)
class Spec:
    """The validated description of a sweep. Each field but the last two is a key of the spec file.

    `objects` holds the classes and functions that a program passed as its env or its wrappers, by
    the references that stand for them.
    """

    env: Text = ""
    name: Name = "sweep"
    env_config: dict[str, Any] = field(default_factory=dict)
    wrappers: Wrappers = field(default_factory=list)
    algorithm: str = "PPO"
    preset: str | None = None
    engine: str = "auto"
    params: dict[str, Axis] = field(default_factory=dict)
    rllib: dict[str, Any] = field(default_factory=dict)
    exclude: list[dict[str, Any]] = field(default_factory=list)
    seeds: Seeds = field(default_factory=lambda: [1])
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

    @property
    def params_class(self) -> type[AlgorithmParams]:
        """The class that declares the parameters of the spec's algorithm."""
        return ALGORITHMS[self.algorithm]

    @property
    def searched(self) -> list[str]:
        return [name for name, axis in self.params.items() if axis.searched]

    @property
    def searches_batch_size(self) -> bool:
        """Whether its configs may overshoot a step budget by different amounts."""
        return any(n in _BATCH_SIZES or n.startswith(RLLIB_PREFIX) for n in self.searched)

    @property
    def code_references(self) -> list[str]:
        """The spec's references to user code: its env, wrappers, setup and models."""
        named = self.env, *(each.use for each in self.wrappers), self.setup, *self.user_models
        return [reference for reference in named if reference and ":" in reference]

    @property
    def user_models(self) -> list[str]:
        models = self.params["model"].values if "model" in self.params else []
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

        The default is the score, unless runs stop at a reward: they then all end just above it, so
        their scores say nothing.
        """
        return self.search.objective or ("score" if self.stop.reward is None else "steps_to_target")

    @property
    def rungs(self) -> list[int]:
        """The step counts at which successive halving prunes."""
        halving, steps = self.search.halving, self.stop.steps or 0
        levels = range(halving.rungs, 0, -1) if halving else ()
        return [max(round(steps / halving.factor**level), 1) for level in levels if halving]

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
        data["params"] = {name: axis.written() for name, axis in self.params.items()}
        data["wrappers"] = [wrapper.written() for wrapper in self.wrappers]
        return {k: v.model_dump() if isinstance(v, Section) else v for k, v in data.items()}


KEYS = {entry.name: entry.type for entry in fields(Spec) if entry.compare}
