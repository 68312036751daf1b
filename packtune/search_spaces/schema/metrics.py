"""An entry of a spec's `metrics`: a key of `info`, and how an episode's values become one."""

import math
import typing
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from packtune.errors import not_one_of, short_repr
from packtune.hyperparameters.values import respelt

METRICS_PREFIX, EVALUATION_PREFIX = "metrics.", "evaluation."
EVALUATION_SCORE = f"{EVALUATION_PREFIX}score"
MAX_METRICS = 32
Reduction = Literal["last", "sum", "mean", "max", "min"]


@dataclass(frozen=True)
class Metric:
    """A key of the env's `info` that is recorded, and how an episode's values are reduced to one.

    `default` stands in at a step whose `info` lacks the key. With `may_be_flag`, a metric whose
    values are all 0 or 1 counts as 0 in an episode that never gives it. A metric with
    `agents` is no key of `info`: its value at a step is the reward of the agents at those places.
    """

    name: str
    reduce: Reduction = "last"
    default: float | None = None
    may_be_flag: bool = field(default=True, compare=False)
    agents: tuple[int, ...] = ()

    @property
    def column(self) -> str:
        return METRICS_PREFIX + self.name

    @property
    def evaluation_column(self) -> str:
        """Its column in a final evaluation. One named `score` is prefixed, as that is taken."""
        return EVALUATION_PREFIX + (self.column if self.name == "score" else self.name)

    def written(self) -> Any:
        if self.default is not None:
            return {self.name: {"reduce": self.reduce, "default": self.default}}
        return self.name if self.reduce == "last" else {self.name: self.reduce}


def _metric(name: Any, how: Any) -> Metric:
    if not isinstance(name, str) or not 0 < len(name) <= 100:
        raise ValueError(f"expected a key of the env's info; found {short_repr(name)}")
    settings: dict[str, Any] = dict(how) if isinstance(how, dict) else {"reduce": how or "last"}
    reduce, default = settings.pop("reduce", "last"), settings.pop("default", None)
    reduce = respelt(reduce, typing.get_args(Reduction))
    if settings:
        raise ValueError(f"{name} takes only 'reduce' and 'default'")
    if reduce not in typing.get_args(Reduction):
        raise ValueError(f"{name}: {not_one_of(str(reduce), typing.get_args(Reduction))}")
    if default is not None and not (isinstance(default, int | float) and math.isfinite(default)):
        raise ValueError(f"{name}: its default must be a number")
    return Metric(name, reduce, None if default is None else float(default))


def _metrics(written: Any) -> list[Metric]:
    entries = written if isinstance(written, list) else [written]
    pairs = (each.items() if isinstance(each, dict) else [(each, None)] for each in entries)
    metrics = [_metric(*pair) for each in pairs for pair in each]
    if len({each.name for each in metrics}) < len(metrics):
        raise ValueError("each key may be listed only once")
    if len(metrics) > MAX_METRICS:
        raise ValueError(f"a sweep may have at most {MAX_METRICS} metrics")
    return metrics


Metrics = Annotated[list[Metric], PlainValidator(_metrics)]
