"""Corrects RLlib's greedy action for SAC, in evaluation and in a loaded policy."""

from typing import Any

from ray.rllib.core.distribution.torch.torch_distribution import (
    TorchDeterministic,
    TorchSquashedGaussian,
)


class _SquashedWhenGreedy(TorchSquashedGaussian):
    def to_deterministic(self) -> TorchDeterministic:
        return TorchDeterministic(loc=self.loc.tanh())


def squash_greedy_actions(module: Any) -> None:
    """Make a module that samples tanh(mean + noise) take tanh(mean) as its greedy action.

    RLlib leaves out the tanh there, and so plays larger actions than the policy has learnt.
    """
    if module.get_inference_action_dist_cls() is TorchSquashedGaussian:
        module.action_dist_cls = _SquashedWhenGreedy
