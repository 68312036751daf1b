"""Converts a config's parameters to RLlib's settings, as plain data. Imports no RLlib.

The lists below are all that the RLlib engine honours. It refuses any other parameter that is not at
its default, so a new parameter needs no change here unless RLlib should take it too.
"""

import math
from typing import Any

from packtune.hyperparameters.algorithms.ppo import ProximalParams
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.groups.learning_rate import LearningRateParams
from packtune.hyperparameters.groups.off_policy import ReplayParams

_SAME_NAME = """
    lr gamma lambda_ clip_param vf_clip_param vf_loss_coeff entropy_coeff use_kl_loss kl_coeff
    kl_target grad_clip minibatch_size num_epochs actor_lr critic_lr alpha_lr tau n_step
    target_network_update_freq num_steps_sampled_before_learning_starts num_env_runners
    num_envs_per_env_runner num_learners evaluation_interval evaluation_duration
    evaluation_num_env_runners num_cpus_per_env_runner num_cpus_for_main_process
""".split()  # noqa: SIM905
MODEL_PARAMETERS = ("fcnet_hiddens", "fcnet_activation", "vf_share_layers", "free_log_std")
SCHEDULED = ("lr", "entropy_coeff")
_CONVERTED = """
    train_batch_size rollout_fragment_length replay_capacity lr_schedule final_lr entropy_schedule
    final_entropy_coeff schedule_steps num_gpus gpu_memory num_gpus_per_env_runner
""".split()  # noqa: SIM905
_TRANSLATED = frozenset([*_SAME_NAME, *MODEL_PARAMETERS, *_CONVERTED])
"""The parameters that a plain RLlib script can express."""
_ADDED = frozenset(["precision", "inference_precision", "num_env_threads"])
_ADDED_ON_POLICY = frozenset(["model", "cnn_channels", "cnn_hidden", "clip_rewards"])
_REPLAY_BUFFER = {"type": "PrioritizedEpisodeReplayBuffer", "alpha": 0.6, "beta": 0.4}


def added_by_packtune(kind: type[AlgorithmParams]) -> frozenset[str]:
    """The parameters that the engine implements in its own runners, learners and encoders."""
    return _ADDED if issubclass(kind, ReplayParams) else _ADDED | _ADDED_ON_POLICY


def honoured_parameters(kind: type[AlgorithmParams]) -> frozenset[str]:
    """All parameters that the engine supports for this algorithm."""
    return _TRANSLATED | added_by_packtune(kind)


def untranslated(params: AlgorithmParams) -> dict[str, Any]:
    """The values of a config that a plain RLlib script cannot express."""
    return {
        name: value
        for name, value in params.changed().items()
        if (name not in _TRANSLATED or (name, value) == ("lr_schedule", "exponential"))
        and (name, value) != ("cuda_graphs", False)  # RLlib records no graphs.
    }


def rllib_settings(params: AlgorithmParams) -> dict[str, Any]:
    """Build the dict for `AlgorithmConfig.update_from_dict`, with no env, model, seed or GPU."""
    settings = {name: getattr(params, name) for name in _SAME_NAME if name in params.declared}
    batch = params.train_batch_size
    settings["train_batch_size_per_learner"] = math.ceil(batch / max(params.num_learners, 1))
    settings["rollout_fragment_length"] = params.rollout_fragment_length or "auto"
    if isinstance(params, ProximalParams) and params.vf_clip_param is None:
        settings["vf_clip_param"] = math.inf
    if isinstance(params, LearningRateParams):
        for name, schedule in params.schedules().items():
            if name in SCHEDULED and getattr(params, schedule.kind) == "linear":
                last = [params.schedule_steps, getattr(params, schedule.final_value)]
                settings[name] = [[0, settings[name]], last]
    # An iteration is bounded by steps alone. RLlib's own bounds on some algorithms are in seconds.
    settings["min_time_s_per_iteration"] = None
    if params.asynchronous:
        settings["min_sample_timesteps_per_iteration"] = batch
    passed = params.rllib
    passed.pop("model_config", None)
    # One env, since of several the first to finish are the short episodes.
    evaluation = {"explore": False, "num_envs_per_env_runner": 1}
    settings["evaluation_config"] = evaluation | passed.pop("evaluation_config", {})
    if isinstance(params, ReplayParams):
        buffer = _REPLAY_BUFFER | passed.pop("replay_buffer_config", {})
        settings["replay_buffer_config"] = buffer | {"capacity": params.replay_capacity}
    return settings | passed


def model_config(params: AlgorithmParams) -> dict[str, Any]:
    ours = {name: getattr(params, name) for name in MODEL_PARAMETERS if name in params.declared}
    return ours | dict(params.rllib.get("model_config", {}))
