"""Groups of parameters that the off-policy algorithms share."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.directions import FROM_REPLAY
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.footprint import HostBuffer, NetSize
from packtune.hyperparameters.groups.critic import CriticParams
from packtune.hyperparameters.groups.stackable import StackableParams
from packtune.hyperparameters.parameter import Refusal, equals, number, shape
from packtune.hyperparameters.values import Count, Flag, Positive, UnitInterval, Whole

GoalStrategy = Literal["future", "final", "episode"]
_HAS_HINDSIGHT = equals("her", True)


class TargetNetworkParams(AlgorithmParams):
    """Parameters of algorithms that learn against a target net, a lagging copy of their own."""

    tau: UnitInterval = number(1.0, "How far each update moves the target net to the trained one.")
    target_network_update_freq: Whole = shape(
        500,
        "The env steps between those updates, or 0 for one after each step of the optimiser. "
        "APPO counts in RLlib's own unit.",
    )


class ReplayParams(TargetNetworkParams, StackableParams):
    """Parameters of algorithms that learn from a replay buffer.

    An iteration is some rounds. In each, the envs take `train_frequency` steps, and then the nets
    take `gradient_steps` on `train_batch_size` samples each.
    """

    memory_parameters = ("replay_capacity", *AlgorithmParams.memory_parameters)
    directions = FROM_REPLAY

    replay_capacity: Count = shape(50_000, "The steps that the replay buffer holds.")
    n_step: Count = shape(1, "The rewards that a target sums before it bootstraps.")
    num_steps_sampled_before_learning_starts: Whole = shape(
        1000, "The steps that fill the buffer before the first update."
    )
    train_frequency: Count = shape(1, "The steps that each env takes between rounds of updates.")
    gradient_steps: Annotated[Count, Field(le=10**5)] = shape(1, "The updates of each round.")
    steps_per_iteration: Count = shape(
        1000, "The steps behind one row of the history, rounded up to whole rounds."
    )
    her: Flag = shape(
        False,
        "[Hindsight replay](../guides/goals.md): also learn from each step as if the goal had been "
        "one that its episode achieved.",
    )
    n_sampled_goal: Annotated[Count, Field(le=64)] = shape(
        4, "How many such goals a step gets beside its real one.", _HAS_HINDSIGHT
    )
    goal_selection_strategy: GoalStrategy = number(
        "future",
        "Where they were achieved: at that step or later, at the episode's end, or anywhere in it.",
        _HAS_HINDSIGHT,
    )

    def for_measuring(self) -> Self:
        return self.replace(num_steps_sampled_before_learning_starts=0)

    @property
    def rounds(self) -> int:
        steps = self.train_frequency * self.num_envs_per_env_runner
        return math.ceil(self.steps_per_iteration / steps)

    @property
    def rollout_length(self) -> int:
        return self.rounds * self.train_frequency

    @property
    def minibatch_rows(self) -> int:
        return self.train_batch_size

    @property
    def updates(self) -> float:
        return self.rounds * self.gradient_steps

    @property
    def warm_up(self) -> int:
        return self.num_steps_sampled_before_learning_starts

    def _row_bytes(self, env: EnvFacts) -> int:
        """The bytes of one transition: two observations, an action or mask, reward and discount.

        Each further goal has a reward and a discount too.
        """
        goal = sum(each.size for each in env.entries if each.key == "desired_goal")
        goals = self.n_sampled_goal * (goal + 2) if self.her else 0
        return 2 * self.observation_bytes(env) + 4 * (env.action_size + 3 + goals)

    def saved_buffer(self, env: EnvFacts, steps: int | None) -> HostBuffer:
        rows = min(self.replay_capacity, steps or self.replay_capacity)
        return HostBuffer(rows * self._row_bytes(env), "the replay buffer")

    def replay_bytes(self, env: EnvFacts) -> int:
        """The buffer's peak size. It doubles as it fills, and briefly holds its old half too."""
        under_way = 4 * (self.train_frequency + self.n_step) * self.num_envs_per_env_runner
        drawn = self.gradient_steps * self.train_batch_size * 8 * (env.axes + 2)
        return (3 * self.replay_capacity // 2 + under_way) * self._row_bytes(env) + drawn

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        if self.rollout_fragment_length and self.rollout_fragment_length < self.n_step:
            yield Refusal(
                ("rollout_fragment_length", "n_step"),
                f"rollout_fragment_length {self.rollout_fragment_length} is below n_step "
                f"{self.n_step}",
            )
        if self.compile == "torch":
            yield Refusal(("compile",), f"{self.algorithm} has no form for compile: torch")
        if self.her:
            yield from self._hindsight_refusals(env)

    def _hindsight_refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        if self.n_step > 1:
            yield Refusal(
                ("n_step", "her"),
                f"her needs n_step 1, and not {self.n_step}: the steps that follow a relabelled "
                "one were taken for another goal",
            )
        if env and not env.goals:
            yield Refusal(
                ("her",),
                "her needs a Gymnasium env whose observation, outside all wrappers, is a Dict with "
                "achieved_goal and desired_goal",
            )
        elif env and env.goals and env.goals.fault:
            yield Refusal(("her",), f"her cannot relabel this env's steps: {env.goals.fault}")


class TwinCriticParams(CriticParams, ReplayParams):
    """Parameters of SAC and TD3, which train an actor on the lesser of two critics."""

    missing_parameter_hints: ClassVar[Mapping[str, str]] = {
        "lr": "there is no single rate; set actor_lr and critic_lr"
    }

    train_batch_size = 256
    tau = 0.005
    target_network_update_freq = 0
    replay_capacity = 1_000_000
    num_steps_sampled_before_learning_starts = 1500
    steps_per_iteration = 100

    actor_lr: Positive = number(3e-5, "The policy's learning rate.")
    critic_lr: Positive = number(3e-4, "The Q nets' learning rate.")

    @classmethod
    def defaults_for_env(cls, env: EnvFacts) -> dict[str, Any]:
        return {}

    def net_size(self, env: EnvFacts) -> NetSize:
        """The size of the actor, both critics and their targets: about twice that of two nets."""
        nets = 5 if env.images and self.model != "mlp" else 2  # A CNN's size is that of one net.
        return NetSize(*(nets * each for each in super().net_size(env)))
