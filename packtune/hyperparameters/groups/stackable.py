"""The parameters that the fused engine's stack honours, whichever algorithm it trains."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from packtune.hyperparameters.base import IS_EVALUATED, AlgorithmParams, Cpus
from packtune.hyperparameters.env_facts import NATURE_LAYERS, NATURE_SIDE, SMALL_KERNEL, EnvFacts
from packtune.hyperparameters.footprint import NetSize, cnn_size
from packtune.hyperparameters.groups.learning_rate import LearningRateParams
from packtune.hyperparameters.parameter import (
    MODEL_PREFIX,
    Condition,
    Refusal,
    equals,
    number,
    reservation,
    shape,
)
from packtune.hyperparameters.values import (
    CNNS,
    LARGE_CNNS,
    Count,
    Flag,
    FlagOrAuto,
    Model,
    OptionalCount,
    Positive,
    UnitInterval,
    Whole,
    Width,
    Widths,
)

_IS_CNN = equals("model", *CNNS)
_HAS_PROCESSES = Condition("num_env_processes is set", lambda p: p.num_env_processes > 0)
# A core does this many multiplications in about the time of a round trip to a GPU.
_SMALL_STEP = 2**19
# The net of MinAtar's paper (Young and Tian 2019).
_SMALL_CNN = {"cnn_channels": [16], "cnn_hidden": 128}


class StackableParams(AlgorithmParams):
    """The base class of every algorithm that runs on the fused engine."""

    # Fixed, for the algorithms that do not declare these as parameters.
    adaptive_gamma: bool = False
    max_return: float | None = None
    normalize_observations: bool = False
    action_mask: bool = False

    restore_best: Flag = shape(
        False,
        "A finished run's policy is the one that played when its 100-episode mean was highest. "
        "`history.best_score` is that mean. The score and an extension use the latest weights.",
    )
    adam_epsilon: Positive = number(1e-8, "As `eps` in `torch.optim.Adam`.")
    clip_rewards: Flag = shape(False, "Learn from each reward's sign. Scores stay unclipped.")
    reward_scale: Positive = number(
        1.0, "A factor on the rewards that are learnt from, after any clipping and normalising."
    )
    terminal_on_life_loss: Flag = shape(
        False, "[A lost life ends the bootstrap](../guides/envs.md#games)."
    )

    model: Model = shape(
        "mlp",
        "`mlp`, `small_cnn`, `nature_cnn`, `impala_cnn` or `file.py:Class`. Images get a CNN by "
        "default; see [Models](../guides/algorithms.md#models).",
    )
    cnn_channels: Widths = shape(
        [32, 64, 64], "The channels of each stage of a CNN; `[16]` for `small_cnn`.", _IS_CNN
    )
    cnn_hidden: Width = shape(
        512, "The units of a CNN's dense layer; 128 for `small_cnn`.", _IS_CNN
    )
    layer_norm: Flag = shape(
        False,
        "Normalise each hidden layer before its activation, as `torch.nn.LayerNorm` does.",
        equals("model", "mlp", "small_cnn"),
    )

    evaluation_num_envs: OptionalCount = shape(
        None, "The envs of an evaluation; one for each episode if `null`.", IS_EVALUATED
    )
    evaluation_max_steps: Annotated[Count, Field(le=10**9)] = shape(
        27_000, "The steps allowed for each evaluation episode.", IS_EVALUATED
    )
    evaluation_video: Flag = shape(
        False, "Keep a [video](../guides/ranking.md#videos) of the evaluation.", IS_EVALUATED
    )

    num_env_processes: Annotated[Whole, Field(le=1024)] = reservation(
        0,
        "[Processes](../guides/envs.md#slow-envs) that step a trial's envs; with 0 the trial "
        "itself does.",
    )
    num_cpus_per_env_process: Cpus = reservation(
        1.0, "Each one's CPUs; a fraction suits an env that mostly waits.", _HAS_PROCESSES
    )
    compile: Literal["auto", "torch", "eager"] = reservation(
        "auto", "Which back end computes; see [Compiling](../guides/algorithms.md#compiling)."
    )
    cuda_graphs: FlagOrAuto = reservation(
        "auto",
        "Record acting and the update as [CUDA graphs](../guides/gpus.md#cuda-graphs). `auto` "
        "does so on a GPU, and `true` insists on one.",
    )

    first_defaults: ClassVar[Mapping[str, Any]] = {"cuda_graphs": False}

    @classmethod
    def defaults_for_env(cls, env: EnvFacts) -> dict[str, Any]:
        if env.has_grids:
            return {"model": "small_cnn"}
        are_bytes = all(image.uint8 for image in env.images)
        return {"model": "nature_cnn"} if env.has_frames and are_bytes else {}

    @classmethod
    def defaults_beside(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        sizes = _SMALL_CNN if values.get("model") == "small_cnn" else {}
        return super().defaults_beside(values) | sizes

    @property
    def stacks(self) -> bool:
        """Whether runs gain by sharing a trial. One run of a large CNN keeps a core busy."""
        return self.model not in LARGE_CNNS

    @property
    def piece_rows(self) -> int:
        """The samples that go through the nets at once."""
        return self.minibatch_rows

    def as_seen(self, env: EnvFacts) -> EnvFacts:
        """With `normalize_observations` images arrive as floats, which no model rescales."""
        if not self.normalize_observations:
            return env
        parts = tuple(part._replace(uint8=False) for part in env.image_parts)
        return replace(env, uint8=False, image_parts=parts)

    def scheduled(self, name: str, steps: int, iterations: int) -> float:
        """The value of a parameter that has a schedule, once a run has come this far."""
        raise NotImplementedError

    def replay_bytes(self, env: EnvFacts) -> int:
        """The peak bytes of a run's replay buffer, which lies on the device that trains it."""
        return 0

    def captures_graphs(self, on_gpu: bool) -> bool:
        return on_gpu if self.cuda_graphs == "auto" else bool(self.cuda_graphs)

    def acts_faster_on_cpu(self, env: EnvFacts) -> bool:
        """Whether, with envs on the host, a step of the policy is not worth sending to a GPU."""
        products = self.net_size(env).weights // 2 * self.num_envs_per_env_runner
        is_plain_mlp = self.is_all_mlp and self.inference_precision == "fp32"
        return is_plain_mlp and products <= _SMALL_STEP

    def net_size(self, env: EnvFacts) -> NetSize:
        """A user's module is counted as a usual net for such observations."""
        images = [each.image for each in env.images if each.image]
        if self.is_all_mlp or not images:
            return super().net_size(env)
        model, channels, hidden = self.model, self.cnn_channels, self.cnn_hidden
        if model not in CNNS and env.has_grids:
            model, channels, hidden = "small_cnn", [32, 32], 128
        sizes = (cnn_size(model, each, channels, hidden) for each in images)
        beside = [super().net_size(env)] if self.model == "mlp" else []
        return NetSize(*map(sum, zip(*sizes, *beside, strict=True)))

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        if self.model == "nature_cnn" and len(self.cnn_channels) != len(NATURE_LAYERS):
            yield Refusal(
                ("cnn_channels",), "nature_cnn has three convolutions: give three channels"
            )
        if self.model_config and not self.own_modules:
            name = MODEL_PREFIX + next(iter(self.model_config))
            yield Refusal(
                (name, "model"),
                f"{name} is a keyword for a module of your own, and the model is {self.model}",
            )
        if env:
            yield from self._env_refusals(env)

    def _env_refusals(self, env: EnvFacts) -> Iterator[Refusal]:
        small = [image.shape for image in env.images if not image.fits_nature_cnn]
        if self.model in CNNS and not env.images:
            yield needs_images("model", self.model, env)
        elif self.model == "nature_cnn" and small:
            yield Refusal(
                ("model",),
                f"nature_cnn needs images of at least {NATURE_SIDE} x {NATURE_SIDE}, and the env's "
                f"have the shape {small[0]}; impala_cnn takes any size",
            )
        elif self.model == "small_cnn":
            yield from self._small_cnn_refusals(env)
        is_on_device = env.is_torch or env.is_jax or env.simulation
        if self.num_env_processes and (env.threaded or is_on_device):
            instead = "set num_env_threads" if env.threaded else "it steps on the training device"
            yield Refusal(("num_env_processes",), f"this env needs no processes: {instead}")
        if self.evaluation_video and not env.image:
            yield needs_images("evaluation_video", True, env)
        if self.terminal_on_life_loss and not env.lives:
            yield Refusal(
                ("terminal_on_life_loss",),
                "terminal_on_life_loss needs an env with 'lives' in its info",
                is_harmless=True,
            )

    def _small_cnn_refusals(self, env: EnvFacts) -> Iterator[Refusal]:
        side = (SMALL_KERNEL - 1) * len(self.cnn_channels) + 1
        if small := [each for each in env.images if each.image and min(each.image[1:]) < side]:
            yield Refusal(
                ("cnn_channels", "model"),
                f"small_cnn with the channels {self.cnn_channels} needs images of at least {side} "
                f"x {side}, and the env's have the shape {small[0].shape}",
            )


class SingleRateParams(StackableParams, LearningRateParams):
    """Base class of a fused algorithm with one learning rate, which may follow a schedule."""

    lr_decay: UnitInterval = number(
        0.997, "The factor on `lr` at each iteration.", equals("lr_schedule", "exponential")
    )

    def scheduled(self, name: str, steps: int, iterations: int) -> float:
        first, schedule = float(getattr(self, name)), self.schedules()[name]
        kind = getattr(self, schedule.kind)
        if kind == "linear":
            assert self.schedule_steps is not None
            change = float(getattr(self, schedule.final_value)) - first
            return first + change * min(steps / self.schedule_steps, 1)
        return first * self.lr_decay**iterations if kind == "exponential" else first


def needs_images(name: str, value: Any, env: EnvFacts) -> Refusal:
    return Refusal(
        (name,),
        f"{name}={value} needs images, a Box with three axes; the env's observations have the "
        f"shape {env.shape}",
    )
