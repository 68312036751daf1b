"""A config's parameters as an RLlib `AlgorithmConfig`, and which other settings may be passed."""

import dataclasses
import importlib
import inspect
import re
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from packtune.errors import brief, cause, nearest
from packtune.search_spaces.configs import Config
from packtune.search_spaces.parameters import (
    ALIASES,
    ASYNCHRONOUS,
    RLLIB_PREFIX,
    Params,
    defaults,
)
from packtune.search_spaces.rules import Refusal
from packtune.sweeps.engines.rllib.translation import MODEL_PARAMETERS, model_config, rllib_settings

# Settings that decide a trial's bundles, its env, its seeds or its classes.
_RESERVED = re.compile(
    r"seed|env|env_config|(observation|action)_space|algo_class|env_runner_cls|framework_str"
    r"|placement_strategy|custom_resources_.*|num_cpus_per_learner|local_gpu_idx|enable_.*"
    r"|num_aggregator_actors_per_learner|gym_env_vectorize_mode|learner_config_dict"
    r"|create_local_env_runner|create_env_on_local_worker|in_evaluation|min_time_s_per_iteration"
)
# Settings that the new API stack accepts and then ignores, or that need several agents or data.
_IGNORED = re.compile(
    r"model|optimizer|exploration_config|observation_(filter|fn)|preprocessor_pref|.*tf.*_args"
    r"|eager_.*|remote_(worker_envs|env_batch_wait_ms)|sample_collector|sampler_.*|.*filter_stats"
    r"|compress_observations|fake_sampler|render_env|polic(y|ies).*|.*offline.*|input_.*|output.*"
    r"|prelearner_.*|materialize_.*|.*_batches_kwargs|dataset_.*|torch_compile_worker.*|use_gae|lambda_"
    r"|q_model_config|optimization|hiddens|noisy|adam_epsilon|opt_type|decay|momentum"
    r"|replay_proportion|replay_buffer_num_slots|num_multi_gpu_tower_stacks|minibatch_buffer_size"
)


def blank_config(algorithm: str) -> AlgorithmConfig:
    module = importlib.import_module(f"ray.rllib.algorithms.{algorithm.lower()}")
    return getattr(module, f"{algorithm}Config")()


def setting_fault(algorithm: str, name: str, value: Any) -> str | None:
    """Why `name: value` may not stand under `rllib`. RLlib itself accepts any name in silence."""
    known = {
        key: default
        for key, default in vars(blank_config(algorithm)).items()
        if not key.startswith("_") and not (isinstance(default, int) and default == -1)
    }
    known["model_config"] = dataclasses.asdict(DefaultModelConfig())
    if ALIASES.get(name, name) in defaults(algorithm):
        return f"is a parameter: set {ALIASES.get(name, name)} under params"
    if name not in known:
        usable = [
            key for key in known if not _RESERVED.fullmatch(key) and not _IGNORED.fullmatch(key)
        ]
        return f"{algorithm} has no such RLlib setting; {nearest(name, usable)}"
    if _RESERVED.fullmatch(name):
        return "is set by packtune, from the rest of the spec"
    if _IGNORED.fullmatch(name) or (name == "epsilon" and algorithm in ASYNCHRONOUS):
        return "has no effect on a single-agent, online run of RLlib's new API stack"
    if name == "model_config" and isinstance(value, dict):
        for key in value:
            if key in MODEL_PARAMETERS:
                return f"{key} is a parameter: set it under params"
            if key.startswith("conv_"):
                return f"{key} has no effect: choose a CNN with model and cnn_channels under params"
            if key not in known[name]:
                return f"has no key '{key}'; {nearest(key, known[name])}"
    if name == "replay_buffer_config" and isinstance(value, dict) and "capacity" in value:
        return "the capacity is a parameter: set replay_capacity under params"
    return _type_fault(known[name], value) or _setter_fault(blank_config(algorithm), name, value)


def _setter_fault(config: AlgorithmConfig, name: str, value: Any) -> str | None:
    """Some values are checked only by the method that sets them."""
    for setter in ("env_runners", "training", "evaluation"):
        if name in inspect.signature(getattr(AlgorithmConfig, setter)).parameters:
            try:
                getattr(config, setter)(**{name: value})
            except (ValueError, TypeError, AssertionError) as error:
                return f"RLlib refuses it: {cause(error)}"
    return None


def _type_fault(default: Any, value: Any) -> str | None:
    if isinstance(default, bool) and not isinstance(value, bool):
        return f"expected true or false; found {brief(value)}"
    is_number = type(value) in (int, float) or value in (None, "auto")
    if type(default) in (int, float) and not is_number:
        return f"expected a number; found {brief(value)}"
    if isinstance(default, dict) and not isinstance(value, dict):
        return f"expected a mapping; found {brief(value)}"
    return None


def algorithm_config(algorithm: str, params: Params) -> AlgorithmConfig:
    """What a plain RLlib script would set to learn the same. It has no env, seed or GPU yet."""
    config = blank_config(algorithm).update_from_dict(rllib_settings(algorithm, params))
    return config.rl_module(model_config=model_config(params))


def refused_by_rllib(configs: list[Config]) -> list[Config]:
    """The configs, with what RLlib's own validation says against one of each shape."""
    verdicts: dict[str, tuple[Refusal, ...]] = {}
    for config in configs:
        if config.shape in verdicts or config.refusals or config.engine != "rllib":
            continue
        try:
            algorithm_config(config.algorithm, config.params).environment("env").validate()
            verdicts[config.shape] = ()
        except Exception as error:
            keys = tuple(name for name in config.params if name.startswith(RLLIB_PREFIX))
            reason = f"RLlib refuses it: {cause(error).partition(' To suppress')[0]}"
            verdicts[config.shape] = (Refusal((*keys, "rllib"), reason),)
    return [
        dataclasses.replace(config, refusals=config.refusals or verdicts.get(config.shape, ()))
        for config in configs
    ]
