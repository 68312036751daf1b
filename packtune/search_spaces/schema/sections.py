"""The types of a spec's keys: its sections, such as `stop`, and its lists of envs and seeds."""

import itertools
import re
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self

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

from packtune.hyperparameters.groups.agents import RANDOM_OPPONENT, SelfPlay
from packtune.hyperparameters.values import (
    Count,
    Flag,
    Number,
    Positive,
    Size,
    UnitInterval,
    Whole,
    respelt,
)
from packtune.search_spaces.schema.axes import LISTS
from packtune.search_spaces.schema.commands import Command

MAX_RUNS, MAX_ENVS = 100_000, 200
Text = Annotated[str, Field(min_length=1, max_length=500)]


class Section(BaseModel):
    """Base class of a spec's nested mappings, such as `search` and `stop`."""

    model_config = ConfigDict(frozen=True, defer_build=True)


def _one_or_two(kind: Any) -> PlainValidator:
    """Validates a value of this type, or a list of two. A list of one becomes its entry."""

    def validate(value: Any) -> Any:
        if not isinstance(value, list):
            return None if value is None else TypeAdapter(kind).validate_python(value)
        if len(value) not in (1, 2):
            raise ValueError("expected one, or a list of two for a front")
        entries = TypeAdapter(list[kind]).validate_python(value)
        return entries if entries[1:] else entries[0]

    return PlainValidator(validate)


Direction = Literal["max", "min"]
_ObjectiveName = Annotated[str, Field(min_length=1)]


OR_ONE = BeforeValidator(
    lambda value: value if isinstance(value, list) else [value] if value else []
)
"""Lets a spec write a list of one without its brackets."""
AUTO = "auto"
"""The search method of a spec that samples and names none."""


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
    space: Literal["builtin"] | None = None
    try_first: Annotated[list[dict[str, Any]], Field(max_length=1000), OR_ONE] = Field(
        default_factory=list
    )
    objective: Annotated[str | list[str] | None, _one_or_two(_ObjectiveName)] = None
    direction: Annotated[Direction | list[Direction] | None, _one_or_two(Direction)] = None

    @classmethod
    def of(cls, spec: "_HasSearch") -> Self:
        """The `search` of a prepared spec, typed as its method's subclass."""
        assert isinstance(spec.search, cls)
        return spec.search

    @property
    def objectives(self) -> list[str]:
        """The objectives that it names: none, one or two."""
        return [self.objective] if isinstance(self.objective, str) else self.objective or []

    @property
    def directions(self) -> list[Direction | None]:
        """The directions that it gives the first and second objective; None where it is open."""
        return [*self.direction] if isinstance(self.direction, list) else [self.direction, None]

    @property
    def pools_results(self) -> bool:
        """Whether most configs get only the first of the spec's seeds, and a model ranks them."""
        return self.method == AUTO

    @property
    def is_open_ended(self) -> bool:
        """Whether it draws samples until its seconds are spent."""
        return bool(self.seconds and not self.samples)

    @property
    def first_samples(self) -> int:
        """How many random samples are drawn, checked and planned before anything trains."""
        return self.samples or 1


class _HasSearch(Protocol):
    @property
    def search(self) -> Search: ...


class Stop(Section):
    """The stopping conditions. A run ends after the first iteration that meets any of them.

    Without a `window`, the score's window follows the run's length; see store/runs/scores.py.
    """

    waits_for_full_window: ClassVar[bool] = False
    """Whether a target waits for `window` episodes even where the budget has no room for them."""
    counts_reports: ClassVar[bool] = False
    """Whether the score's window counts a script's reports, and not episodes."""

    steps: Count | None = None
    iterations: Count | None = None
    seconds: Positive | None = None
    reward: Number | None = None
    window: Annotated[Count, Field(le=100_000)] | None = None

    @property
    def has_budget(self) -> bool:
        return bool(self.steps or self.iterations or self.seconds)

    def extended_to(self, steps: int) -> "Stop":
        """A copy whose only budget is this many steps, for a run that is extended."""
        return type(self)(steps=steps, reward=self.reward, window=self.window)


class FirstStop(Stop):
    """`stop` in a folder with version 1 of the defaults, where a target needs a full window."""

    waits_for_full_window: ClassVar[bool] = True


class ScriptStop(Stop):
    """`stop` in a spec with a `script`, whose score window counts reports and not episodes."""

    counts_reports: ClassVar[bool] = True


class FinalEvaluation(Section):
    """How each run's greedy policy is scored once it has trained, on seeds that it never saw."""

    episodes: Annotated[Count, Field(le=100_000)] = 50
    max_steps: Annotated[Count, Field(le=10**9)] = 27_000
    env_config: dict[str, Any] = Field(default_factory=dict)


UNASKED_EVALUATION = FinalEvaluation.model_construct(episodes=20)
"""The evaluation of a sweep that ranks by one only by default. It is shorter, to cost little."""


def _opponent(value: str) -> str:
    if "://" in value:
        raise ValueError("expected a policy among your files: copy the exported folder there")
    return str(respelt(value, [RANDOM_OPPONENT]))


PoolSize = Annotated[Whole, Field(le=256)]


class SelfPlaySection(Section):
    """The fixed opponent that gives a game's score, and how many earlier policies a run keeps."""

    opponent: Annotated[Text, AfterValidator(_opponent)] = SelfPlay().opponent
    pool: PoolSize = SelfPlay().pool

    @property
    def as_params(self) -> SelfPlay:
        return SelfPlay(self.opponent, self.pool)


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
    score: Text
    steps: Text = "steps"
    cwd: Text | None = None
    settings: dict[str, Any] | None = None

    @property
    def title(self) -> str:
        """A short name of the command for reports, such as `python -m pkg.train`."""
        words = list(itertools.dropwhile(re.compile(r"env$|\w+=").match, self.command))
        for place, word in enumerate(words):
            if words[place - 1 : place] == ["-m"]:
                return f"{words[0]} -m {word}"
            if place and re.fullmatch(r"[^=]+\.(py|sh)", word):
                return f"{words[0]} {word}"
        return " ".join(words[:1] if "".join(words[1:2]).startswith("-") else words[:2])

    @property
    def first_window(self) -> int:
        """The default `stop.window` in version 1 of the defaults, guessed from the score's name."""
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


Name = Annotated[Text, BeforeValidator(lambda v: str(v) if type(v) in (int, float) else v)]
Seeds = Annotated[list[Whole], Field(min_length=1), BeforeValidator(_seed_list)]


def _env_names(value: Any) -> Any:
    """Validate `env`: one name, or a list of different ones. A list of one becomes that name."""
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
OR_FLAG = BeforeValidator(lambda v: ({} if v else None) if isinstance(v, bool) else v)
"""Lets a spec write an optional section as `true`, for its defaults, or as `false`."""
Evaluated = Annotated[FinalEvaluation | None, OR_FLAG]
SelfPlayed = Annotated[SelfPlaySection | None, OR_FLAG]
