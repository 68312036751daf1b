"""The parameters of algorithms with a single learning rate, and the schedules that come with it."""

from collections.abc import Iterator
from typing import Literal, Self

from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.parameter import Condition, Refusal, Schedule, equals, number
from packtune.hyperparameters.values import NonNegative, OptionalCount, Positive

_IS_SCHEDULED = Condition("a schedule is linear", lambda p: p.has_linear_schedule)


class LearningRateParams(AlgorithmParams):
    lr: Positive = number(5e-5, "The learning rate.", schedule=Schedule("lr_schedule", "final_lr"))
    lr_schedule: Literal["none", "linear", "exponential"] = number(
        "none",
        "`linear` moves `lr` to `final_lr` and stays there. `exponential` needs the fused engine.",
    )
    final_lr: NonNegative = number(0.0, "Where `lr` ends.", equals("lr_schedule", "linear"))
    schedule_steps: OptionalCount = number(
        None,
        "The length of every linear schedule; `stop.steps` if `null`. It is part of a run's id.",
        _IS_SCHEDULED,
    )

    @property
    def has_linear_schedule(self) -> bool:
        return any(getattr(self, each.kind) == "linear" for each in self.schedules().values())

    def with_step_budget(self, steps: int | None) -> Self:
        if self.has_linear_schedule and not self.schedule_steps:
            return self.replace(schedule_steps=steps)
        return self

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        if self.has_linear_schedule and not self.schedule_steps:
            yield Refusal(
                (*(each.kind for each in self.schedules().values()), "schedule_steps", "stop"),
                "a linear schedule needs a length: set stop.steps or schedule_steps",
            )

    def has_run_down(self, steps: float) -> bool:
        """Whether the schedule has brought the learning rate to 0 by this step."""
        has_ended = self.lr_schedule == "linear" and steps >= (self.schedule_steps or 0)
        return has_ended and not self.final_lr
