"""Turns a config's parameters into an `AlgorithmConfig`, and checks a spec's RLlib settings."""

import dataclasses
import importlib
import inspect
import re
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from packtune.engines.rllib.effects import OLD_STACK
from packtune.engines.rllib.translation import (
    MODEL_PARAMETERS,
    honoured_parameters,
    model_config,
    rllib_settings,
)
from packtune.errors import describe_error, short_repr, suggestion
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.parameter import RLLIB_PREFIX, Refusal
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.search_spaces.configs import digest
from packtune.search_spaces.reading.other_tools import ALIASES

# Settings that decide a trial's bundles, its env, its seeds or its classes.
_RESERVED = re.compile(
    r"seed|env|env_config|(observation|action)_space|algo_class|env_runner_cls|framework_str"
    r"|placement_strategy|custom_resources_.*|num_cpus_per_learner|local_gpu_idx|enable_.*"
    r"|num_aggregator_actors_per_learner|gym_env_vectorize_mode|learner_config_dict"
    r"|create_local_env_runner|create_env_on_local_worker|in_evaluation|min_time_s_per_iteration"
)
# Settings that nothing reads here: the old stack's, and those for several agents or for data.
_IGNORED = re.compile(
    rf"{OLD_STACK.pattern}|polic(y|ies).*|.*offline.*|input_.*|output.*|prelearner_.*"
    r"|materialize_.*|.*_batches_kwargs|dataset_.*|torch_compile_worker.*|lambda_"
)


def blank_config(algorithm: str) -> AlgorithmConfig:
    """RLlib's default config for an algorithm."""
    module = importlib.import_module(f"ray.rllib.algorithms.{algorithm.lower()}")
    return getattr(module, f"{algorithm}Config")()


def setting_fault(algorithm: str, name: str, value: Any) -> str | None:
    """Check one entry of a spec's `rllib` section. Returns what is wrong with it, if anything.

    RLlib itself accepts any name in silence.
    """
    known = {
        key: default
        for key, default in vars(blank_config(algorithm)).items()
        if not key.startswith("_") and not (isinstance(default, int) and default == -1)
    }
    known["model_config"] = dataclasses.asdict(DefaultModelConfig())
    kind, parameter = ALGORITHMS[algorithm], ALIASES.get(name, name)
    # A parameter that only the fused engine has leaves RLlib's setting of that name valid.
    is_rllibs_own = name in known and not _IGNORED.fullmatch(name)
    is_honoured = parameter in honoured_parameters(kind)
    if parameter in kind.declared and (is_honoured or not is_rllibs_own):
        return f"is a parameter: set {parameter} under params"
    if name not in known:
        usable = [
            key for key in known if not _RESERVED.fullmatch(key) and not _IGNORED.fullmatch(key)
        ]
        return f"{algorithm} has no such RLlib setting; {suggestion(name, usable)}"
    if _RESERVED.fullmatch(name):
        return "is set by packtune, from the rest of the spec"
    if _IGNORED.fullmatch(name) or (name == "epsilon" and kind.asynchronous):
        return "has no effect on a single-agent, online run of RLlib's new API stack"
    if name == "model_config" and isinstance(value, dict):
        for key in value:
            if key in MODEL_PARAMETERS:
                return f"{key} is a parameter: set it under params"
            if key.startswith("conv_"):
                return f"{key} has no effect: choose a CNN with model and cnn_channels under params"
            if key not in known[name]:
                return f"has no key '{key}'; {suggestion(key, known[name])}"
    if name == "replay_buffer_config" and isinstance(value, dict) and "capacity" in value:
        return "the capacity is a parameter: set replay_capacity under params"
    return _type_fault(known[name], value) or _setter_fault(blank_config(algorithm), name, value)


def _setter_fault(config: AlgorithmConfig, name: str, value: Any) -> str | None:
    """Try a value on the config method that sets it, since only that checks some values."""
    for setter in ("env_runners", "training", "evaluation"):
        if name in inspect.signature(getattr(AlgorithmConfig, setter)).parameters:
            try:
                getattr(config, setter)(**{name: value})
            except (ValueError, TypeError, AssertionError) as error:
                return f"RLlib refuses it: {describe_error(error)}"
    return None


def _type_fault(default: Any, value: Any) -> str | None:
    if isinstance(default, bool) and not isinstance(value, bool):
        return f"expected true or false; found {short_repr(value)}"
    is_number = type(value) in (int, float) or value in (None, "auto")
    if type(default) in (int, float) and not is_number:
        return f"expected a number; found {short_repr(value)}"
    if isinstance(default, dict) and not isinstance(value, dict):
        return f"expected a mapping; found {short_repr(value)}"
    return None


def algorithm_config(params: AlgorithmParams) -> AlgorithmConfig:
    """The config that a plain RLlib script would build for these parameters.

    It has no env, seed or GPU yet.
    """
    config = blank_config(params.algorithm).update_from_dict(rllib_settings(params))
    return config.rl_module(model_config=model_config(params))


_validated: dict[str, Refusal | None] = {}


def validation_refusal(params: AlgorithmParams) -> Refusal | None:
    """Run RLlib's own validation on a config, and return its objection, if any.

    The answer is cached for configs that differ only in their per-run numbers.
    """
    if (shape := digest([params.algorithm, params.shared_values()])) not in _validated:
        try:
            algorithm_config(params).environment("env").validate()
            _validated[shape] = None
        except Exception as error:
            keys = (RLLIB_PREFIX + name for name in params.rllib)
            reason = f"RLlib refuses it: {describe_error(error).partition(' To suppress')[0]}"
            _validated[shape] = Refusal((*keys, "rllib"), reason)
    return _validated[shape]
