"""Describes an env as plain data, for parameter validation and for the planner."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

# The Nature CNN's (kernel, stride) for each layer, and the smallest image side that it accepts:
# the layers reduce that side to one pixel.
NATURE_LAYERS = ((8, 4), (4, 2), (3, 1))
NATURE_SIDE = 36
# The kernel of small_cnn's convolutions, and the longest side of an image that it is meant for.
SMALL_KERNEL, SMALL_SIDE = 3, 16

MaskSource = Literal["observation", "action_masks()", "info"]


class ImagePart(NamedTuple):
    """An image within a Dict or Tuple observation. `first` is where it starts in the flat form."""

    first: int
    shape: tuple[int, ...]
    uint8: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Entry(NamedTuple):
    """An entry of a Dict observation: its key, and where it lies in the flat form."""

    key: str
    first: int
    size: int


class StepTime(NamedTuple):
    """The wall-clock and CPU seconds of one env step, as measured when the env was tried."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0


class EnvTiming(NamedTuple):
    """As `StepTime`, but a mean that includes resets; and a guess of a trained episode's length."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0
    episode_steps: float = 200


class InfoKey(NamedTuple):
    """A key of an env's `info`, with the shape and the dtype of its values."""

    key: str
    shape: tuple[int, ...]
    dtype: str


class Goals(NamedTuple):
    """How the steps of a goal env can be judged under other goals. See envs/goals/."""

    fault: str | None = None
    """Why they cannot be."""
    vectorised: frozenset[str] = frozenset()
    """Those of `compute_reward` and `compute_terminated` that take many goals at once."""
    info: tuple[InfoKey, ...] = ()
    """What the two read of a step's `info`."""
    is_sparse: bool = False
    """Whether the reward says only if the goal is reached, and not how near it is."""


class Simulation(NamedTuple):
    """What only a simulator has. See envs/simulators/."""

    spaces: tuple[Any, Any]
    """Those of one env's actions and of what its policy sees, as `Spaces`."""
    critic_size: int = 0
    libraries: frozenset[str] = frozenset()
    mode: Any = None
    """Gymnasium's `AutoresetMode`."""
    lacks_finals: bool = False
    """Whether it cuts episodes short, and does not give their last observations."""
    pooled: frozenset[str] = frozenset()
    """The keys of `info` that have one number for all its envs."""


class Agent(NamedTuple):
    """One of an env's possible agents. Its `facts` are those of its own spaces and mask."""

    name: str
    facts: "EnvFacts"


@dataclass(frozen=True)
class EnvFacts:
    """An env's spaces and capabilities, found by building and trying it once.

    envs/spaces/actions.py explains choices and axes. In an env with `agents`, the sizes and shapes
    are the first agent's.
    """

    observation_size: int
    actions: Literal["discrete", "continuous", "other"]
    """The kind of action space: a Discrete, a Box of floats, or any other."""
    action_size: int
    """The number of options of all discrete choices, plus the number of continuous axes."""
    other_choices: tuple[int, ...] = ()
    unbounded_actions: bool = False
    shape: tuple[int, ...] = ()
    """The shape of an observation. `uint8` says whether it is made of bytes."""
    uint8: bool = False
    image_parts: tuple[ImagePart, ...] = ()
    entries: tuple[Entry, ...] = ()
    goals: Goals | None = None
    """Set if its observation has an `achieved_goal` and a `desired_goal`."""

    agents: tuple[Agent, ...] = ()
    """All that may ever take part, if it is an env of several agents."""
    takes_turns: bool = False
    """Whether one agent acts in a step, and not all that are alive."""
    is_contest: bool = False
    """Whether what one of its agents gains, another loses, so that their sum says little."""
    is_zero_sum: bool = False
    """Whether it is a contest in which that sum was the same in every episode."""
    steps_a_turn: int = 1
    """If it takes turns: the steps for each turn of the busiest agent in random play, rounded."""
    state_size: int = 0
    """The size of what a central value function sees of an env with `agents`."""
    has_state: bool = False
    """Whether that is the env's own `state()`, and not its agents' observations side by side."""
    why_apart: str | None = None
    """Why each run needs a VMAS simulator of its own. None where a stack can share one."""
    tried_settings: str = field(default="", compare=False, repr=False)
    """The digest of the `env_config` under which that was found."""
    without_state: "EnvFacts | None" = None
    """What the policy sees, where an observation ends in a state that is for the value net."""

    kind: "type[Any] | None" = field(default=None, compare=False, repr=False)
    """The subclass of `EnvKind` that builds and steps it. None until it has been examined."""
    simulation: Simulation | None = field(default=None, compare=False, repr=False)
    """Set if it is a simulator: one vector env on a device, which all runs of a stack share."""
    needs_gpu: bool = False
    uses_jax: bool = False
    """Whether JAX computes for it, and so takes a part of its trial's GPU share."""
    lives: bool = False
    """Whether its info counts lives, as Atari's does."""
    is_atari: bool = False
    threaded: bool = False
    """Whether it steps on threads of its own."""
    is_torch: bool = False
    is_jax: bool = False
    """Whether it is pure functions in JAX, as gymnax's and Brax's envs are."""
    state_bytes: int = 0
    """What one such env takes: its state, and its latest step."""
    info_keys: tuple[str, ...] | None = None
    """The numbers that every step's `info` holds, where that is known without playing."""
    is_vector: bool = False
    """Whether a run's envs are one vector env, and not copies of a plain one."""
    steps_jointly: bool = False
    """Whether one call can step the envs of all runs of a stack."""
    torch_calls: int = 0
    """As in `TorchEnv`."""
    resets_at_once: bool = False
    """Whether it resets within an episode's last step (same-step autoreset)."""
    wraps_rewards: bool = False
    mask_source: MaskSource | None = None
    running_statistics: str | None = None
    """The name of any wrapper that keeps running statistics, such as NormalizeObservation."""

    saving: Literal["pickle", "state", "replay"] | None = "pickle"
    why_unsaved: str | None = None
    slow_to_restore: bool = False
    """Whether a saved copy is too costly to try out, or to move to another trial."""

    mistake: str | None = None
    """An error message if the env breaks Gymnasium's contract. It refuses the config."""
    trouble: str | None = None
    """A warning if trying the env failed in a way that may not recur where it trains."""
    step_time: StepTime = field(default=StepTime(), compare=False, repr=False)
    start_seconds: float = field(default=0, compare=False, repr=False)
    """About how long a new process takes before the env's first step, where that is long."""
    timings: list[EnvTiming] = field(default_factory=list, compare=False, repr=False)
    """Keeps the result of `EnvKind.timing` for all configs that share these facts."""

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
        """The facts of each image in an observation, as if it were the whole observation."""
        if self.image:
            return [self]
        return [self.seeing(part.shape, part.uint8) for part in self.image_parts]

    def seeing(self, shape: tuple[int, ...], uint8: bool = False) -> "EnvFacts":
        """The facts of the same env, if its observation were a Box of this shape."""
        plain = replace(self, image_parts=(), entries=())
        return replace(plain, observation_size=math.prod(shape), shape=shape, uint8=uint8)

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
        """Whether its observations hold images, and all are large enough for the Nature CNN."""
        return bool(self.images) and all(image.fits_nature_cnn for image in self.images)

    @property
    def has_grids(self) -> bool:
        """Whether its observations hold images, and all are of the size that small_cnn is for."""
        sides = [side for each in self.images if each.image for side in each.image[1:]]
        return bool(sides) and all(SMALL_KERNEL <= side <= SMALL_SIDE for side in sides)

    def keeps_uint8(self, model: str) -> bool:
        """Whether observations reach the model as bytes. An MLP gets float32."""
        return self.uint8 and model != "mlp"
