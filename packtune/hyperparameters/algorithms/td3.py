"""Twin delayed DDPG (Fujimoto et al. 2018), with the defaults of its authors' code."""

import math
from collections.abc import Iterator

from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.off_policy import TwinCriticParams
from packtune.hyperparameters.parameter import Refusal, number, shape
from packtune.hyperparameters.values import NonNegative, SmallCount


class TD3Params(TwinCriticParams):
    algorithm = "TD3"

    actor_lr = 3e-4
    fcnet_activation = "relu"

    policy_delay: SmallCount = shape(2, "The critics' updates for each one of the actor.")
    exploration_noise: NonNegative = number(
        0.1, "The deviation of the noise on an action, where [-1, 1] spans its box."
    )
    target_noise: NonNegative = number(0.2, "The same for the action in a critic's target.")
    target_noise_clip: NonNegative = number(0.5, "The largest size of that noise.")

    @property
    def rounds(self) -> int:
        """Rounded up to whole `policy_delay` cycles, so an iteration ends on an actor update."""
        cycle = self.policy_delay // math.gcd(self.policy_delay, self.gradient_steps)
        return math.ceil(super().rounds / cycle) * cycle

    @property
    def passes(self) -> float:
        """`net_size` is four nets. An update takes 9 passes for the critics and 5 for the actor."""
        return (9 + 5 / self.policy_delay) / 4 * self.updates * self.minibatch_rows

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        if env and not env.has_bounded_box:
            yield Refusal(("algorithm",), "TD3 needs an env whose actions are a bounded Box")
