"""What parameter validation and the planner need to know about an env."""

from dataclasses import dataclass
from typing import Literal

# The Nature CNN's (kernel, stride) for each layer, and the smallest image side that it accepts:
# the layers reduce that side to one pixel.
NATURE_LAYERS = ((8, 4), (4, 2), (3, 1))
NATURE_SIDE = 36


@dataclass(frozen=True)
class EnvFacts:
    """An env's spaces and capabilities, found by building it once.

    `shape` and `uint8` describe an observation. `lives` says whether the env's info counts lives,
    as Atari's does, and `threaded` whether the env steps on threads of its own. `is_torch` marks a
    `TorchEnv`, which steps on the training device.
    """

    observation_size: int
    actions: Literal["discrete", "continuous", "other"]
    action_size: int
    needs_gpu: bool = False
    shape: tuple[int, ...] = ()
    uint8: bool = False
    lives: bool = False
    threaded: bool = False
    is_torch: bool = False

    @property
    def channels_last(self) -> bool:
        """Whether an image's channels come last. The shorter outer axis is taken to hold them."""
        return self.shape[-1] <= self.shape[0]

    @property
    def image(self) -> tuple[int, int, int] | None:
        """Channels, height and width, where an observation has three axes."""
        if len(self.shape) != 3:
            return None
        first, second, third = self.shape
        return (third, first, second) if self.channels_last else (first, second, third)

    @property
    def fits_nature_cnn(self) -> bool:
        return self.image is not None and min(self.image[1:]) >= NATURE_SIDE

    def keeps_uint8(self, model: str) -> bool:
        """Whether observations reach the model as bytes. An MLP gets float32."""
        return self.uint8 and model != "mlp"
