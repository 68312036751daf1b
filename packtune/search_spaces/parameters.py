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
    Count,
    Flag,
    Limit,
    NonNegative,
    OptionalCount,
    Positive,
    Share,
    ShareOrAuto,
    Size,
    UnitInterval,
    Whole,
)

Params = Mapping[str, Any]
Algorithm = Literal["PPO", "APPO", "IMPALA", "DQN", "SAC"]
ALGORITHMS = ("PPO", "APPO", "IMPALA", "DQN", "SAC")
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
    - place: it decides what is reserved, not what is learnt.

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
    return dict.fromkeys(ALGORITHMS, default) | exceptions


def _on_policy(ppo: Any, asynchronous: Any) -> dict[str, Any]:
    return {"PPO": ppo, "APPO": asynchronous, "IMPALA": asynchronous}


def _is(name: str, value: Any) -> Condition:
    return Condition(f"{name} is {str(value).lower()}", lambda params: params[name] == value)


def is_scheduled(params: Params) -> bool:
    return any(params.get(switch) == "linear" for switch, _ in SCHEDULES.values())


_KL = _is("use_kl_loss", True)
_SCHEDULED = Condition("a schedule is linear", is_scheduled)
_EVALUATED = Condition("evaluation_interval is set", lambda p: p["evaluation_interval"] is not None)
_RUNNERS = Condition(
    "there are remote env runners",
    lambda p: p["num_env_runners"] + p["evaluation_num_env_runners"] > 0,
)
_Schedule = Literal["none", "linear"]
_Widths = Annotated[list[Annotated[Count, Field(le=65536)]], Field(min_length=1, max_length=64)]
_Actors = Annotated[Whole, Field(le=4096)]

# A parameter's condition reads only parameters that stand above it.
PARAMETERS: dict[str, Parameter] = {
    "lr": Parameter(Positive, "number", _on_policy(5e-5, 5e-4) | {"DQN": 5e-4}),
    "gamma": Parameter(UnitInterval, "number", _every(0.99)),
    "lambda_": Parameter(UnitInterval, "number", {"PPO": 1.0}),
    "clip_param": Parameter(Positive, "number", {"PPO": 0.3, "APPO": 0.4}),
    "vf_clip_param": Parameter(Limit, "number", {"PPO": 10.0}),
    "vf_loss_coeff": Parameter(NonNegative, "number", _on_policy(1.0, 0.5)),
    "entropy_coeff": Parameter(NonNegative, "number", _on_policy(0.0, 0.01)),
    "use_kl_loss": Parameter(Flag, "shape", {"PPO": True, "APPO": False}),
    "kl_coeff": Parameter(NonNegative, "number", {"PPO": 0.2, "APPO": 1.0}, active=_KL),
    "kl_target": Parameter(Positive, "number", {"PPO": 0.01, "APPO": 0.01}, active=_KL),
    "grad_clip": Parameter(Limit, "number", _every(40.0, PPO=None, SAC=None)),
    "train_batch_size": Parameter(Count, "shape", _every(500, PPO=4000, DQN=32, SAC=256)),
    "minibatch_size": Parameter(OptionalCount, "shape", _on_policy(128, None)),
    "num_epochs": Parameter(Annotated[Count, Field(le=1000)], "shape", _on_policy(30, 1)),
    # Schedules and normalisation
    "lr_schedule": Parameter(_Schedule, "number", _on_policy("none", "none") | {"DQN": "none"}),
    "final_lr": Parameter(
        NonNegative,
        "number",
        _on_policy(0.0, 0.0) | {"DQN": 0.0},
        active=_is("lr_schedule", "linear"),
    ),
    "clip_schedule": Parameter(_Schedule, "number", {"PPO": "none"}, only="fused"),
    "final_clip_param": Parameter(
        NonNegative, "number", {"PPO": 0.0}, only="fused", active=_is("clip_schedule", "linear")
    ),
    "entropy_schedule": Parameter(_Schedule, "number", _on_policy("none", "none")),
    "final_entropy_coeff": Parameter(
        NonNegative, "number", _on_policy(0.0, 0.0), active=_is("entropy_schedule", "linear")
    ),
    "schedule_steps": Parameter(
        OptionalCount, "number", _on_policy(None, None) | {"DQN": None}, active=_SCHEDULED
    ),
    "normalize_observations": Parameter(Flag, "shape", {"PPO": False}, only="fused"),
    "normalize_rewards": Parameter(Flag, "shape", {"PPO": False}, only="fused"),
    # Model
    "fcnet_hiddens": Parameter(_Widths, "shape", _every([256, 256])),
    "fcnet_activation": Parameter(Literal["tanh", "relu", "silu"], "shape", _every("tanh")),
    "vf_share_layers": Parameter(Flag, "shape", {"PPO": False, "APPO": False, "IMPALA": True}),
    "free_log_std": Parameter(Flag, "shape", _on_policy(False, False)),
    "precision": Parameter(
        Literal["fp32", "tf32", "bf16-mixed", "fp16-mixed"], "shape", _every("fp32")
    ),
    "inference_precision": Parameter(Literal["fp32", "bf16", "fp16"], "shape", _every("fp32")),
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
    "num_envs_per_env_runner": Parameter(Annotated[Count, Field(le=2**20)], "shape", _every(1)),
    "rollout_fragment_length": Parameter(
        OptionalCount, "shape", _every(None, APPO=50, IMPALA=50), only="rllib"
    ),
    "num_learners": Parameter(_Actors, "shape", _every(0), only="rllib"),
    "evaluation_interval": Parameter(OptionalCount, "shape", _every(None)),
    "evaluation_duration": Parameter(
        Annotated[Count, Field(le=1000)], "shape", _every(10), active=_EVALUATED
    ),
    "evaluation_num_env_runners": Parameter(
        _Actors, "shape", _every(0), only="rllib", active=_EVALUATED
    ),
    # Reservations
    "num_gpus": Parameter(ShareOrAuto, "place", _every("auto")),
    "gpu_memory": Parameter(Size | None, "place", _every(None)),
    "num_gpus_per_env_runner": Parameter(Share, "place", _every(0.0), active=_RUNNERS),
    "num_cpus_for_main_process": Parameter(
        Annotated[Positive, Field(ge=0.01)], "place", _every(1.0)
    ),
    "num_cpus_per_env_runner": Parameter(
        Annotated[Positive, Field(ge=0.01)], "place", _every(1.0), active=_RUNNERS
    ),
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
