"""Which engine trains a point of the space, and which points nothing can train."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from packtune.search_spaces.batches import rollout_length
from packtune.search_spaces.env_facts import NATURE_SIDE, EnvFacts
from packtune.search_spaces.parameters import (
    ASYNCHRONOUS,
    FUSED_ALGORITHMS,
    PARAMETERS,
    RLLIB_ALGORITHMS,
    RLLIB_PREFIX,
    Params,
    is_scheduled,
)
from packtune.search_spaces.spec import Spec
from packtune.search_spaces.values import CNNS


@dataclass(frozen=True)
class Refusal:
    """Why a config cannot run. `keys` are the settings involved, the one to change first."""

    keys: tuple[str, ...]
    reason: str


def choose_engine(spec: Spec, params: Params, env: EnvFacts | None) -> str:
    if spec.engine != "auto":
        return spec.engine
    if spec.algorithm not in RLLIB_ALGORITHMS:
        return "fused"
    return "rllib" if any(_beyond("fused", spec.algorithm, params, env)) else "fused"


def refusals(spec: Spec, engine: str, params: Params, env: EnvFacts | None) -> list[Refusal]:
    """`env` is None where the env could not be examined; its rules are then left out."""
    found = list(_beyond(engine, spec.algorithm, params, env))
    if spec.engine == "auto" and engine == "rllib" and found:
        why = next(_beyond("fused", spec.algorithm, params, env)).reason
        found = [Refusal(each.keys, f"{each.reason}, and {why}") for each in found]
    found += _contradictions(spec.algorithm, engine, params)
    found += _phasic_contradictions(params) if spec.algorithm == "PPG" else ()
    found += _model_misfits(params, env) if "model" in params else ()
    return found + (list(_env_misfits(spec.algorithm, params, env)) if env else [])


def _beyond(engine: str, algorithm: str, params: Params, env: EnvFacts | None) -> Iterator[Refusal]:
    if algorithm not in (FUSED_ALGORITHMS if engine == "fused" else RLLIB_ALGORITHMS):
        other = "rllib" if engine == "fused" else "fused"
        yield Refusal(("algorithm",), f"{algorithm} needs the {other} engine")
        return
    if engine == "rllib" and params.get("lr_schedule") == "exponential":
        yield Refusal(("lr_schedule",), "lr_schedule=exponential needs the fused engine")
    if engine == "fused" and env and env.actions == "other":
        yield Refusal(("env",), "actions other than Discrete and Box need the rllib engine")
    for name, value in params.items():
        if name.startswith(RLLIB_PREFIX) and engine == "fused":
            yield Refusal((name,), f"{name} needs the rllib engine")
        elif name in PARAMETERS:
            only, default = PARAMETERS[name].only, PARAMETERS[name].defaults[algorithm]
            if only not in (None, engine) and value != default:
                yield Refusal((name,), f"{name}={value} needs the {only} engine")


def _contradictions(algorithm: str, engine: str, params: Params) -> Iterator[Refusal]:
    batch, minibatch = params["train_batch_size"], params.get("minibatch_size")
    envs, fragment = params["num_envs_per_env_runner"], params["rollout_fragment_length"]
    if minibatch and minibatch > batch:
        yield Refusal(
            ("minibatch_size", "train_batch_size"),
            f"minibatch_size {minibatch} is above train_batch_size {batch}",
        )
    if algorithm in FUSED_ALGORITHMS and envs > batch:
        yield Refusal(
            ("num_envs_per_env_runner", "train_batch_size"),
            f"{envs} envs take more than train_batch_size {batch} steps at once",
        )
    if algorithm == "PPO" and engine == "rllib" and fragment:
        sample = max(params["num_env_runners"], 1) * envs * fragment
        if min(batch % sample, -batch % sample) > 0.1 * batch or sample > 1.1 * batch:
            yield Refusal(
                ("rollout_fragment_length", "train_batch_size", "num_envs_per_env_runner"),
                f"runners x envs x rollout_fragment_length is {sample} steps, and no multiple of "
                f"that is within 10% of train_batch_size {batch}",
            )
    if algorithm in ASYNCHRONOUS and (not fragment or (minibatch and minibatch % fragment)):
        yield Refusal(
            ("minibatch_size", "rollout_fragment_length"),
            f"{algorithm} needs a rollout_fragment_length that divides minibatch_size",
        )
    if fragment and fragment < params.get("n_step", 1):
        yield Refusal(
            ("rollout_fragment_length", "n_step"),
            f"rollout_fragment_length {fragment} is below n_step {params['n_step']}",
        )
    if is_scheduled(params) and not params["schedule_steps"]:
        yield Refusal(
            ("lr_schedule", "clip_schedule", "entropy_schedule", "schedule_steps", "stop"),
            "a linear schedule needs a horizon: set stop.steps or schedule_steps",
        )
    if params["gpu_memory"] and params["num_gpus"] != "auto":
        yield Refusal(("gpu_memory", "num_gpus"), "give num_gpus or gpu_memory, not both")
    for name in ("num_gpus", "num_gpus_per_env_runner"):
        share = params[name]
        if share != "auto" and 0 < share < 0.0001:
            yield Refusal((name,), f"{name} {share:g} is below 0.0001, Ray's smallest share")
        elif share != "auto" and share > 1 and share % 1:
            yield Refusal(
                (name,),
                f"{name} {share:g} is {math.floor(share)} + {share % 1:.4g} cards; Ray grants "
                "a fraction of one card or whole cards, never both",
            )
    learners, share = params["num_learners"], params["num_gpus"]
    if learners > 1 and (params["gpu_memory"] or (share != "auto" and 0 < share < 1)):
        yield Refusal(
            ("num_gpus", "gpu_memory", "num_learners"),
            f"{learners} learners x {params['gpu_memory'] or share} would share a card, which "
            "NCCL forbids; give each learner a whole card",
        )


def _phasic_contradictions(params: Params) -> Iterator[Refusal]:
    batch, updates = params["train_batch_size"], params["updates_per_batch"]
    if updates > batch:
        yield Refusal(
            ("updates_per_batch", "train_batch_size"),
            f"updates_per_batch {updates} is above train_batch_size {batch}",
        )
    size, length = params["aux_minibatch_size"], rollout_length(params)
    if params["aux_sampling"] == "rollouts" and size % length:
        yield Refusal(
            ("aux_minibatch_size", "aux_sampling", "train_batch_size", "num_envs_per_env_runner"),
            f"aux_minibatch_size {size} is no whole number of rollouts, which have {length} steps",
        )


def _model_misfits(params: Params, env: EnvFacts | None) -> Iterator[Refusal]:
    model = params["model"]
    if model == "nature_cnn" and len(params["cnn_channels"]) != 3:
        yield Refusal(("cnn_channels",), "nature_cnn has three convolutions: give three channels")
    if model != "mlp" and params["normalize_observations"]:
        yield Refusal(("normalize_observations", "model"), "normalize_observations needs model mlp")
    passed = RLLIB_PREFIX + "model_config"
    settings = params.get(passed) if model != "mlp" else None
    for key in settings if isinstance(settings, dict) else ():
        if str(key).startswith(("fcnet_", "use_lstm", "lstm_", "max_seq_len")):
            yield Refusal(
                (passed, "model"), f"{key} shapes RLlib's encoder, which {model} replaces"
            )
    if env and not env.image:
        wanting = ["model"] if model in CNNS else []
        wanting += [name for name in ("augment", "evaluation_video") if params.get(name)]
        for name in wanting:
            yield Refusal(
                (name,),
                f"{name}={params[name]} needs images, a Box with three axes; the env's "
                f"observations have the shape {env.shape}",
            )
    elif env and model == "nature_cnn" and not env.fits_nature_cnn:
        yield Refusal(
            ("model",),
            f"nature_cnn needs images of at least {NATURE_SIDE} x {NATURE_SIDE}; the env's have "
            f"the shape {env.shape}, which impala_cnn takes",
        )
    if env and env.image and params.get("augment") and (model == "mlp" or not env.uint8):
        yield Refusal(("augment", "model"), "augment needs uint8 images and a model other than mlp")


def _env_misfits(algorithm: str, params: Params, env: EnvFacts) -> Iterator[Refusal]:
    if algorithm == "DQN" and env.actions != "discrete":
        yield Refusal(("algorithm",), "DQN needs an env with Discrete actions")
    if algorithm == "SAC" and env.actions == "other":
        yield Refusal(("algorithm",), "SAC needs an env with Box or Discrete actions")
    if params.get("free_log_std") and env.actions != "continuous":
        yield Refusal(("free_log_std",), "free_log_std needs an env with Box actions")
    if params.get("terminal_on_life_loss") and not env.lives:
        yield Refusal(
            ("terminal_on_life_loss",),
            "terminal_on_life_loss needs an env with 'lives' in its info",
        )
    if params["num_env_threads"] > 1 and not env.threaded:
        yield Refusal(("num_env_threads",), "only Atari and Procgen envs step on several threads")
    if not env.needs_gpu:
        return
    remote = params["num_env_runners"] or params["evaluation_num_env_runners"]
    local = not params["num_env_runners"] or (
        params["evaluation_interval"] and not params["evaluation_num_env_runners"]
    )
    if remote and not params["num_gpus_per_env_runner"]:
        yield Refusal(
            ("num_gpus_per_env_runner", "num_env_runners"),
            "the env needs a GPU, and its runners hold none: set num_gpus_per_env_runner above 0",
        )
    if local and (params["num_gpus"] == 0 or params["num_learners"]):
        yield Refusal(
            ("num_gpus", "num_learners"),
            "the env needs a GPU, and the main process that steps it holds none: set num_gpus "
            "above 0 with num_learners 0, or use remote runners with num_gpus_per_env_runner",
        )
