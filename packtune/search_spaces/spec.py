"""The validated spec."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from packtune.search_spaces.axes import Axis
from packtune.search_spaces.parameters import Algorithm
from packtune.search_spaces.values import Count, Flag, Number, Positive, Size, Whole

MAX_RUNS = 100_000


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Search(Section):
    method: Literal["grid", "random"] = "grid"
    samples: Annotated[Count, Field(le=MAX_RUNS)] | None = None
    seed: Whole = 0


class Stop(Section):
    """A run ends after the first iteration that meets any of these."""

    steps: Count | None = None
    iterations: Count | None = None
    seconds: Positive | None = None
    reward: Number | None = None
    window: Annotated[Count, Field(le=100_000)] = 100


class RewardCheck(Section):
    target: Number
    configs: Literal["best", "all"] = "best"
    within_steps: Count | None = None


class Checks(Section):
    reward: RewardCheck | None = None
    reruns: Annotated[Whole, Field(le=100)] = 0

    @field_validator("reward", mode="before")
    @classmethod
    def _bare_target(cls, value: Any) -> Any:
        return value if value is None or isinstance(value, dict) else {"target": value}


class Packing(Section):
    max_stack: Annotated[Count, Field(le=4096)] | None = None
    spread: Flag = True


class Recovery(Section):
    retries: Annotated[Whole, Field(le=100)] = 3
    stall_seconds: Positive = 600.0
    checkpoint_seconds: Annotated[Number, Field(ge=0)] = 30.0
    checkpoint_disk: Size = "10GiB"


def _seed_list(value: Any) -> Any:
    if isinstance(value, list):
        if len(set(map(repr, value))) < len(value):
            raise ValueError("each seed may stand only once")
        return value
    if type(value) not in (int, float) or not 1 <= value <= MAX_RUNS or value % 1:
        raise ValueError(f"expected a list of seeds, or a count from 1 to {MAX_RUNS:,}")
    return list(range(1, int(value) + 1))


Text = Annotated[str, Field(min_length=1, max_length=500)]
Name = Annotated[Text, BeforeValidator(lambda v: str(v) if type(v) in (int, float) else v)]
Seeds = Annotated[list[Whole], Field(min_length=1), BeforeValidator(_seed_list)]


@dataclass(frozen=True)
class Spec:
    """Each field but `folder` is a key of the spec file."""

    env: Text = ""
    name: Name = "sweep"
    env_config: dict[str, Any] = field(default_factory=dict)
    algorithm: Algorithm = "PPO"
    engine: Literal["auto", "fused", "rllib"] = "auto"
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
    folder: Path = field(default=Path(), compare=False)

    @property
    def searched(self) -> list[str]:
        return [name for name, axis in self.params.items() if axis.searched]

    def written(self) -> dict[str, Any]:
        """The spec as plain data that reads back to an equal spec."""
        data = {key: getattr(self, key) for key in KEYS}
        data["params"] = {name: axis.written() for name, axis in self.params.items()}
        return {k: v.model_dump() if isinstance(v, Section) else v for k, v in data.items()}


KEYS = {entry.name: entry.type for entry in fields(Spec) if entry.name != "folder"}
