"""Groups of parameters that the off-policy algorithms share."""

from collections.abc import Iterator

from packtune.algorithms.common import AlgorithmParams
from packtune.algorithms.env_facts import EnvFacts
from packtune.algorithms.parameter import number, shape
from packtune.algorithms.refusal import Refusal
from packtune.algorithms.values import Count, UnitInterval, Whole


class TargetNetworkParams(AlgorithmParams):
    """For algorithms that learn against a lagging copy of their nets."""

    tau: UnitInterval = number(1.0, "How far each update moves the target net to the trained one.")
    target_network_update_freq: Whole = shape(
        500, "The interval between those updates, in RLlib's unit for the algorithm."
    )


class ReplayParams(TargetNetworkParams):
    """For algorithms that learn from a replay buffer."""

    memory_parameters = ("replay_capacity", *AlgorithmParams.memory_parameters)

    replay_capacity: Count = shape(50_000, "The steps that the replay buffer holds.")
    n_step: Count = shape(1, "The rewards that a target sums before it bootstraps.")
    num_steps_sampled_before_learning_starts: Whole = shape(
        1000, "The steps that fill the buffer before the first update."
    )

    def tensor_bytes(self, env: EnvFacts) -> int:
        row = 4 * (env.observation_size + env.action_size + 64)
        return super().tensor_bytes(env) + self.replay_capacity * row

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        if self.rollout_fragment_length and self.rollout_fragment_length < self.n_step:
            yield Refusal(
                ("rollout_fragment_length", "n_step"),
                f"rollout_fragment_length {self.rollout_fragment_length} is below n_step "
                f"{self.n_step}",
            )
