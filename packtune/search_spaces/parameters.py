"""Every parameter, declared once: its type, its defaults, and what it decides.

Run ids hash only the values that differ from these defaults, so a new parameter leaves old ids
alone. For the same reason a default never changes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from packtune.search_spaces.values import (
    CNNS,
    Count,
    Flag,
    Limit,
    Model,
    NonNegative,
    OptionalCount,
    OptionalNumber,
    Positive,
    Share,
    ShareOrAuto,
    Size,
    UnitInterval,
    Whole,
)

Params = Mapping[str, Any]
Algorithm = Literal["PPO", "PPG", "APPO", "IMPALA", "DQN", "SAC"]
FUSED_ALGORITHMS = ("PPO", "PPG")
RLLIB_ALGORITHMS = ("PPO", "APPO", "IMPALA", "DQN", "SAC")
ASYNCHRONOUS = ("APPO", "IMPALA")
ALIASES = {
    "lambda": "lambda_",
    "num_gpus_per_learner": "num_gpus",
    "train_batch_size_per_learner": "train_batch_size",
}
ENV_PREFIX, RLLIB_PREFIX = "env_config.", "rllib."
SCHEDULES = {
    "lr": ("lr_schedule", "final_lr"),
    "clip_param": ("clip_schedule", "final_clip_param"),
    "entropy_coeff": ("entropy_schedule", "final_entropy_coeff"),
}


@dataclass(frozen=True)
class Condition:
    """When a parameter has an effect. Elsewhere it takes its default."""

    text: str
    holds: Callable[[Params], bool]


@dataclass(frozen=True)
class Parameter:
    """`role` says what may differ between runs that are trained together.

    - number: each run of a stack has its own value.
    - shape: the runs of a stack agree on it.
    - place: it decides what is reserved or how the sums are done, not what is learnt.

    `defaults` names the algorithms that have the parameter. `only` names the one engine that
    honours a value other than the default.
    """

    kind: Any
    role: Literal["number", "shape", "place"]
    defaults: Mapping[str, Any]
    only: Literal["fused", "rllib"] | None = None
    active: Condition | None = None

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.kind)


def _every(default: Any, **exceptions: Any) -> dict[str, Any]:
    return dict.fromkeys(FUSED_ALGORITHMS + RLLIB_ALGORITHMS, default) | exceptions


def _fused(default: Any, **exceptions: Any) -> dict[str, Any]:
    return dict.fromkeys(FUSED_ALGORITHMS, default) | exceptions


def _on_policy(ppo: Any, asynchronous: Any, **exceptions: Any) -> dict[str, Any]:
    return _fused(ppo) | dict.fromkeys(ASYNCHRONOUS, asynchronous) | exceptions


def _is(name: str, *values: Any) -> Condition:
    text = " or ".join(str(value).lower() for value in values)
    return Condition(f"{name} is {text}", lambda params: params.get(name, values[0]) in values)


def is_scheduled(params: Params) -> bool:
    return any(params.get(switch) == "linear" for switch, _ in SCHEDULES.values())


_KL = _is("use_kl_loss", True)
_MLP, _CNN = _is("model", "mlp"), _is("model", *CNNS)
_NORMALISED, _SEPARATE = _is("normalize_rewards", True), _is("optimizers", "separate")
_SCHEDULED = Condition("a schedule is linear", is_scheduled)
_EVALUATED = Condition("evaluation_interval is set", lambda p: p["evaluation_interval"] is not None)
_RUNNERS = Condition(
    "there are remote env runners",
    lambda p: p["num_env_runners"] + p["evaluation_num_env_runners"] > 0,
)
_Schedule = Literal["none", "linear"]
_Precision = Literal["fp32", "tf32", "bf16-mixed", "fp16-mixed"]
_Width = Annotated[Count, Field(le=65536)]
_Widths = Annotated[list[_Width], Field(min_length=1, max_length=64)]
_Actors = Annotated[Whole, Field(le=4096)]
_Few = Annotated[Count, Field(le=1000)]
_Cpus = Annotated[Positive, Field(ge=0.01)]

# A parameter's condition reads only parameters that stand above it.
PARAMETERS: dict[str, Parameter] = {
    "lr": Parameter(Positive, "number", _on_policy(5e-5, 5e-4, PPG=5e-4, DQN=5e-4)),
    "gamma": Parameter(UnitInterval, "number", _every(0.99, PPG=0.996)),
    "lambda_": Parameter(UnitInterval, "number", _fused(1.0, PPG=0.95)),
    "clip_param": Parameter(Positive, "number", _fused(0.3, PPG=0.2, APPO=0.4)),
    "vf_clip_param": Parameter(Limit, "number", _fused(10.0, PPG=None)),
    "vf_loss_coeff": Parameter(NonNegative, "number", _on_policy(1.0, 0.5, PPG=0.5)),
    "entropy_coeff": Parameter(NonNegative, "number", _on_policy(0.0, 0.01, PPG=0.01)),
    "use_kl_loss": Parameter(Flag, "shape", _fused(True, PPG=False, APPO=False)),
    "kl_coeff": Parameter(NonNegative, "number", _fused(0.2, APPO=1.0), active=_KL),
    "kl_target": Parameter(Positive, "number", _fused(0.01, APPO=0.01), active=_KL),
    "grad_clip": Parameter(Limit, "number", _every(40.0, PPO=None, PPG=None, SAC=None)),
    "adam_epsilon": Parameter(Positive, "number", _fused(1e-8), only="fused"),
    "weight_decay": Parameter(NonNegative, "number", _fused(0.0), only="fused"),
    "train_batch_size": Parameter(
        Count, "shape", _every(500, PPO=4000, PPG=112 * 256, DQN=32, SAC=256)
    ),
    "minibatch_size": Parameter(OptionalCount, "shape", {"PPO": 128, "APPO": None, "IMPALA": None}),
    "max_minibatch_size": Parameter(OptionalCount, "shape", _fused(None, PPG=1000), only="fused"),
    "num_epochs": Parameter(_Few, "shape", _on_policy(30, 1, PPG=1)),
    "recompute_advantages": Parameter(Flag, "shape", _fused(False), only="fused"),
    "restore_best": Parameter(Flag, "shape", _fused(False), only="fused"),
    # Schedules
    "lr_schedule": Parameter(
        Literal["none", "linear", "exponential"], "number", _on_policy("none", "none", DQN="none")
    ),
    "final_lr": Parameter(
        NonNegative,
        "number",
        _on_policy(0.0, 0.0, PPG=5e-5, DQN=0.0),
        active=_is("lr_schedule", "linear"),
    ),
    "lr_decay": Parameter(
        UnitInterval, "number", _fused(0.997), "fused", _is("lr_schedule", "exponential")
    ),
    "clip_schedule": Parameter(_Schedule, "number", _fused("none"), only="fused"),
    "final_clip_param": Parameter(
        NonNegative, "number", _fused(0.0), "fused", _is("clip_schedule", "linear")
    ),
    "entropy_schedule": Parameter(_Schedule, "number", _on_policy("none", "none")),
    "final_entropy_coeff": Parameter(
        NonNegative, "number", _on_policy(0.0, 0.0), active=_is("entropy_schedule", "linear")
    ),
    "schedule_steps": Parameter(
        OptionalCount, "number", _on_policy(None, None, DQN=None), active=_SCHEDULED
    ),
    "adaptive_gamma": Parameter(Flag, "number", _fused(False), only="fused"),
    "max_return": Parameter(
        OptionalNumber, "number", _fused(None), "fused", _is("adaptive_gamma", True)
    ),
    # Rewards and normalisation
    "clip_rewards": Parameter(Flag, "shape", _fused(False)),
    "terminal_on_life_loss": Parameter(Flag, "shape", _fused(False), only="fused"),
    "normalize_advantages": Parameter(Flag, "shape", _fused(True), only="fused"),
    "normalize_observations": Parameter(Flag, "shape", _fused(False), only="fused"),
    "normalize_rewards": Parameter(Flag, "shape", _fused(False), only="fused"),
    "normalized_reward_limit": Parameter(Limit, "number", _fused(10.0), "fused", _NORMALISED),
    "reset_returns": Parameter(Flag, "shape", _fused(True), "fused", _NORMALISED),
    "reward_scale": Parameter(Positive, "number", _fused(1.0), only="fused"),
    # Model
    "model": Parameter(Model, "shape", _fused("mlp")),
    "fcnet_hiddens": Parameter(_Widths, "shape", _every([256, 256]), active=_MLP),
    "fcnet_activation": Parameter(
        Literal["tanh", "relu", "silu"], "shape", _every("tanh"), active=_MLP
    ),
    "cnn_channels": Parameter(_Widths, "shape", _fused([32, 64, 64]), active=_CNN),
    "cnn_hidden": Parameter(_Width, "shape", _fused(512), active=_CNN),
    "vf_share_layers": Parameter(Flag, "shape", _on_policy(False, False, PPG=True, IMPALA=True)),
    "free_log_std": Parameter(Flag, "shape", _on_policy(False, False)),
    "precision": Parameter(_Precision, "shape", _every("fp32")),
    "inference_precision": Parameter(Literal["fp32", "bf16", "fp16"], "shape", _every("fp32")),
    # Phasic policy gradient
    "updates_per_batch": Parameter(Count, "shape", {"PPG": 8}),
    "skips": Parameter(Whole, "shape", {"PPG": 2}),
    "n_pi": Parameter(_Few, "shape", {"PPG": 16}),
    "retune_epochs": Parameter(_Few, "shape", {"PPG": 7}),
    "num_retunes": Parameter(OptionalCount, "shape", {"PPG": 15}),
    "aux_sampling": Parameter(Literal["flat", "rollouts"], "shape", {"PPG": "flat"}),
    "aux_minibatch_size": Parameter(Count, "shape", {"PPG": 1024}),
    "aux_accumulation": Parameter(_Few, "shape", {"PPG": 1}),
    "aux_precision": Parameter(_Precision, "shape", {"PPG": "fp32"}),
    "augment": Parameter(Flag, "shape", {"PPG": False}),
    "optimizers": Parameter(Literal["separate", "same_lr", "single"], "shape", {"PPG": "separate"}),
    "value_lr": Parameter(Positive, "number", {"PPG": 1e-3}, active=_SEPARATE),
    "aux_lr": Parameter(Positive, "number", {"PPG": 5e-4}, active=_SEPARATE),
    # Replay
    "actor_lr": Parameter(Positive, "number", {"SAC": 3e-5}),
    "critic_lr": Parameter(Positive, "number", {"SAC": 3e-4}),
    "alpha_lr": Parameter(Positive, "number", {"SAC": 3e-4}),
    "tau": Parameter(UnitInterval, "number", {"APPO": 1.0, "DQN": 1.0, "SAC": 0.005}),
    "n_step": Parameter(Count, "shape", {"DQN": 1, "SAC": 1}),
    "target_network_update_freq": Parameter(Whole, "shape", {"APPO": 2, "DQN": 500, "SAC": 0}),
    "num_steps_sampled_before_learning_starts": Parameter(
        Whole, "shape", {"DQN": 1000, "SAC": 1500}
    ),
    "replay_capacity": Parameter(Count, "shape", {"DQN": 50_000, "SAC": 1_000_000}),
    # Sampling and evaluation
    "num_env_runners": Parameter(_Actors, "shape", _every(0), only="rllib"),
    "num_envs_per_env_runner": Parameter(
        Annotated[Count, Field(le=2**20)], "shape", _every(1, PPG=112)
    ),
    "rollout_fragment_length": Parameter(
        OptionalCount, "shape", _every(None, APPO=50, IMPALA=50), only="rllib"
    ),
    "num_learners": Parameter(_Actors, "shape", _every(0), only="rllib"),
    "evaluation_interval": Parameter(OptionalCount, "shape", _every(None)),
    "evaluation_duration": Parameter(_Few, "shape", _every(10), active=_EVALUATED),
    "evaluation_num_envs": Parameter(OptionalCount, "shape", _fused(None), "fused", _EVALUATED),
    "evaluation_max_steps": Parameter(
        Annotated[Count, Field(le=10**9)], "shape", _fused(27_000), "fused", _EVALUATED
    ),
    "evaluation_video": Parameter(Flag, "shape", _fused(False), "fused", _EVALUATED),
    "evaluation_num_env_runners": Parameter(
        _Actors, "shape", _every(0), only="rllib", active=_EVALUATED
    ),
    # Reservations, and how the arithmetic is carried out
    "num_gpus": Parameter(ShareOrAuto, "place", _every("auto")),
    "gpu_memory": Parameter(Size | None, "place", _every(None)),
    "num_gpus_per_env_runner": Parameter(Share, "place", _every(0.0), active=_RUNNERS),
    "num_cpus_for_main_process": Parameter(_Cpus, "place", _every(1.0)),
    "num_cpus_per_env_runner": Parameter(_Cpus, "place", _every(1.0), active=_RUNNERS),
    "num_env_threads": Parameter(_Few, "place", _every(1)),
    "compile": Parameter(Literal["auto", "torch", "eager"], "place", _fused("auto"), only="fused"),
    "cuda_graphs": Parameter(Flag, "place", _fused(False), only="fused"),
}


def defaults(algorithm: str) -> dict[str, Any]:
    return {
        name: parameter.defaults[algorithm]
        for name, parameter in PARAMETERS.items()
        if algorithm in parameter.defaults
    }


def role(name: str) -> str:
    """A parameter's role. Settings passed through to the env or to RLlib set the shape."""
    return PARAMETERS[name].role if name in PARAMETERS else "shape"


def section(params: Params, prefix: str) -> dict[str, Any]:
    """The settings that are passed through under `prefix`, without it."""
    return {k.removeprefix(prefix): value for k, value in params.items() if k.startswith(prefix)}
