"""What parameter validation and the planner need to know about an env."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

# The Nature CNN's (kernel, stride) for each layer, and the smallest image side that it accepts:
# the layers reduce that side to one pixel.
NATURE_LAYERS = ((8, 4), (4, 2), (3, 1))
NATURE_SIDE = 36

MaskSource = Literal["observation", "action_masks()", "info"]


class ImagePart(NamedTuple):
    """An image within a Dict or Tuple observation. `first` is where it starts in the flat form."""

    first: int
    shape: tuple[int, ...]
    uint8: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class StepTime(NamedTuple):
    """How long one step of an env took, and for how much of that its process computed."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0


@dataclass(frozen=True)
class EnvFacts:
    """An env's spaces and capabilities, found by building and trying it once.

    envs/spaces/actions.py explains choices and axes.
    """

    observation_size: int
    actions: Literal["discrete", "continuous", "other"]
    """A Discrete, a Box of floats, or any other space."""
    action_size: int
    """The options of all choices, plus the axes."""
    other_choices: tuple[int, ...] = ()
    unbounded_actions: bool = False
    shape: tuple[int, ...] = ()
    """Of an observation, like `uint8`."""
    uint8: bool = False
    image_parts: tuple[ImagePart, ...] = ()

    kind: "type[Any] | None" = field(default=None, compare=False, repr=False)
    """The subclass of `EnvKind` that builds and steps it. None until it has been examined."""
    needs_gpu: bool = False
    lives: bool = False
    """Whether its info counts lives, as Atari's does."""
    is_atari: bool = False
    threaded: bool = False
    """Whether it steps on threads of its own."""
    is_torch: bool = False
    is_vector: bool = False
    """Whether a run's envs are one vector env, and not copies of a plain one."""
    resets_at_once: bool = False
    """Whether an episode's last step gives the next one's first observation."""
    wraps_rewards: bool = False
    mask_source: MaskSource | None = None
    running_statistics: str | None = None
    """The name of a wrapper that changes each observation by those that came before it."""

    saving: Literal["pickle", "state"] | None = "pickle"
    why_unsaved: str | None = None
    slow_to_restore: bool = False
    """Whether a saved copy is too costly to try out, or to move to another trial."""

    mistake: str | None = None
    """How it breaks Gymnasium's contract."""
    trouble: str | None = None
    """What else went wrong when it was tried, which need not happen where it trains."""
    step_time: StepTime = field(default=StepTime(), compare=False, repr=False)

    @property
    def choices(self) -> tuple[int, ...]:
        return (self.action_size,) if self.actions == "discrete" else self.other_choices

    @property
    def axes(self) -> int:
        return self.action_size - sum(self.choices)

    @property
    def has_mask(self) -> bool:
        return bool(self.mask_source and self.choices)

    @property
    def has_bounded_box(self) -> bool:
        """Whether its actions are floats in a Box, which tanh can span."""
        return self.actions == "continuous" and not self.unbounded_actions

    @property
    def images(self) -> "list[EnvFacts]":
        """Each image of an observation, as if it were the whole of one."""
        if self.image:
            return [self]
        return [
            replace(
                self, observation_size=part.size, shape=part.shape, uint8=part.uint8, image_parts=()
            )
            for part in self.image_parts
        ]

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

    @property
    def has_frames(self) -> bool:
        """Whether it shows images, all of which are large enough for the Nature CNN."""
        return bool(self.images) and all(image.fits_nature_cnn for image in self.images)

    def keeps_uint8(self, model: str) -> bool:
        """Whether observations reach the model as bytes. An MLP gets float32."""
        return self.uint8 and model != "mlp"
