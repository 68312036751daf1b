"""A config's parameters under RLlib's names, as plain data. Imports no RLlib."""

import math
from typing import Any

from packtune.search_spaces.configs import Config
from packtune.search_spaces.parameters import (
    ASYNCHRONOUS,
    PARAMETERS,
    RLLIB_PREFIX,
    SCHEDULES,
    Params,
    section,
)

_SAME_NAME = """
    lr gamma lambda_ clip_param vf_clip_param vf_loss_coeff entropy_coeff use_kl_loss kl_coeff
    kl_target grad_clip minibatch_size num_epochs actor_lr critic_lr alpha_lr tau n_step
    target_network_update_freq num_steps_sampled_before_learning_starts num_env_runners
    num_envs_per_env_runner num_learners evaluation_interval evaluation_duration
    evaluation_num_env_runners num_cpus_per_env_runner num_cpus_for_main_process
""".split()  # noqa: SIM905
MODEL_PARAMETERS = ("fcnet_hiddens", "fcnet_activation", "vf_share_layers", "free_log_std")
# What the RLlib engine adds to RLlib.
_OURS = ("precision", "inference_precision", "model", "clip_rewards")
_REPLAY = {"type": "PrioritizedEpisodeReplayBuffer", "alpha": 0.6, "beta": 0.4}


def rllib_settings(algorithm: str, params: Params) -> dict[str, Any]:
    """For `AlgorithmConfig.update_from_dict`. It has no env, model, seed or GPU."""
    settings = {name: params[name] for name in _SAME_NAME if name in params}
    batch = params["train_batch_size"]
    settings["train_batch_size_per_learner"] = math.ceil(batch / max(params["num_learners"], 1))
    settings["rollout_fragment_length"] = params["rollout_fragment_length"] or "auto"
    if "vf_clip_param" in params and params["vf_clip_param"] is None:
        settings["vf_clip_param"] = math.inf
    for name in ("lr", "entropy_coeff"):
        switch, final = SCHEDULES[name]
        if params.get(switch) == "linear":
            settings[name] = [[0, params[name]], [params["schedule_steps"], params[final]]]
    # An iteration is bounded by steps alone. RLlib's own bounds on some algorithms are in seconds.
    settings["min_time_s_per_iteration"] = None
    if algorithm in ASYNCHRONOUS:
        settings["min_sample_timesteps_per_iteration"] = batch
    passed = section(params, RLLIB_PREFIX)
    passed.pop("model_config", None)
    # One env, since of several the first to finish are the short episodes.
    evaluation = {"explore": False, "num_envs_per_env_runner": 1}
    settings["evaluation_config"] = evaluation | passed.pop("evaluation_config", {})
    if "replay_capacity" in params:
        replay = _REPLAY | passed.pop("replay_buffer_config", {})
        settings["replay_buffer_config"] = replay | {"capacity": params["replay_capacity"]}
    return settings | passed


def model_config(params: Params) -> dict[str, Any]:
    ours = {name: params[name] for name in MODEL_PARAMETERS if name in params}
    return ours | dict(params.get(RLLIB_PREFIX + "model_config", {}))


def inexpressible(config: Config) -> list[str]:
    """What a plain RLlib script cannot do of this config."""
    gaps = []
    for name, value in config.params.items():
        parameter = PARAMETERS.get(name)
        if not parameter or parameter.role == "place":
            continue
        is_ours = parameter.only == "fused" or name in _OURS or value == "exponential"
        if is_ours and value != parameter.defaults[config.algorithm]:
            gaps.append(f"{name}={value!r}")
    return gaps
