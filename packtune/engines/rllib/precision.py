"""Half precision for RLlib's modules.

Everything is done at the edges of each dense or convolutional net. So distributions and losses
stay in float32, and it works for every algorithm, however it calls `backward`.
"""

from typing import Any

import torch
from ray.rllib.core.models.torch.primitives import TorchCNN, TorchMLP
from torch import Tensor, nn

from packtune.engines.encoders import Encoder
from packtune.engines.precision import FIRST_SCALE, STEPS_TO_GROW


def nets_of(module: nn.Module) -> list[nn.Module]:
    """The dense and convolutional nets within a module, which are what runs in half precision."""
    return [net for net in module.modules() if isinstance(net, TorchMLP | TorchCNN | Encoder)]


class DtypeRecorder:
    """Records the dtype in which a module really computes, from a linear layer's first output."""

    def __init__(self, module: nn.Module) -> None:
        self.seen: torch.dtype | None = None
        layers = [each for each in module.modules() if isinstance(each, nn.Linear)]
        self._hooks = [layer.register_forward_hook(self._note) for layer in layers]

    def _note(self, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        self.seen = output.dtype
        for hook in self._hooks:
            hook.remove()


def hold_in_half(module: nn.Module, dtype: torch.dtype) -> None:
    """Convert an inference module's nets to half precision. Their outputs stay in float32."""

    def widen_state(net: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
        state.update({name: each.float() for name, each in state.items() if each.dtype == dtype})

    for net in nets_of(module):
        net.to(dtype)
        net.register_forward_pre_hook(lambda net, inputs: (inputs[0].to(dtype),))
        net.register_forward_hook(lambda net, inputs, output: output.float())
    # RLlib moves weights as numpy arrays, which have no bfloat16.
    module.register_state_dict_post_hook(widen_state)


class MixedPrecision:
    """Runs a learner's nets under autocast, on float32 weights.

    Under float16, a gradient is multiplied by `scale` where it enters a net and divided where it
    leaves. That equals scaling the loss, and leaves only the nets' own weights to unscale.
    """

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self.scaled = dtype == torch.float16
        self.scale, self.streak = FIRST_SCALE, 0
        self._dtype = dtype
        self._weights: set[Tensor] = set()
        for net in nets_of(module):
            self._weights.update(net.parameters())
            net.forward = self._wrapped(net.forward)

    def _wrapped(self, forward: Any) -> Any:
        def in_half(inputs: Tensor) -> Tensor:
            if self.scaled and inputs.requires_grad:
                inputs = inputs.clone()
                inputs.register_hook(lambda gradient: gradient / self.scale)
            with torch.autocast(inputs.device.type, self._dtype):
                outputs: Tensor = forward(inputs).float()
            if self.scaled and outputs.requires_grad:
                outputs.register_hook(lambda gradient: gradient * self.scale)
            return outputs.clone() if self.scaled else outputs

        return in_half

    def unscale(self, weights: dict[Any, Tensor], gradients: dict[Any, Tensor | None]) -> bool:
        """Unscale the gradients in place, and adapt the scale.

        Returns False if they overflowed, in which case the step must be skipped.
        """
        present = {key: each for key, each in gradients.items() if each is not None}
        for key, gradient in present.items():
            if weights[key] in self._weights:
                gradient.div_(self.scale)
        finite = bool(torch.stack([each.isfinite().all() for each in present.values()]).all())
        self.streak = self.streak + 1 if finite else 0
        if not finite or self.streak >= STEPS_TO_GROW:
            self.scale, self.streak = self.scale * (2 if finite else 0.5), 0
        return finite
