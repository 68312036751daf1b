"""The `action_mask` parameter, which restricts a policy to the actions that its env allows."""

from collections.abc import Iterator
from typing import ClassVar

from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.parameter import Refusal, shape
from packtune.hyperparameters.values import Flag

ACTION_MASK = "action_mask"


class MaskParams(AlgorithmParams):
    """Adds `action_mask` to an algorithm that takes discrete actions."""

    supports_masks: ClassVar[bool] = True
    """Whether any engine masks its actions. If not, only `action_mask: false` is valid."""

    action_mask: Flag = shape(
        False,
        "Take only the actions that the env's [mask](../guides/envs.md#masks) allows. An env that "
        "has one gets `true` by default.",
    )

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        if env and self.action_mask and not (env.mistake or env.trouble):
            if not env.choices:
                yield Refusal((ACTION_MASK,), "action_mask needs discrete actions")
            elif not env.mask_source:
                yield Refusal(
                    (ACTION_MASK,),
                    f"the env gives no mask of {sum(env.choices)} flags: give it under "
                    "'action_mask' in a Dict observation or in info, or from action_masks()",
                )


def unused_mask(params: AlgorithmParams, engine: str, env: EnvFacts) -> Refusal:
    """The refusal for a config whose env has an action mask that its engine cannot apply."""
    return Refusal(
        ("env",),
        f"it has an action mask, in its {env.mask_source}, which {params.algorithm} on the "
        f"{engine} engine cannot keep to. Train PPO or DQN on the fused engine, or ignore the mask "
        "with action_mask: false under params",
        refuses_spec=True,
    )
