"""What other tools call our keys and parameters, for the error message of a spec that uses one.

The names are those of Stable-Baselines3 and its Zoo, CleanRL, RLlib's old API and W&B's sweeps.
None is accepted as an alias, since several differ from ours in meaning too.
"""

from collections.abc import Collection, Mapping
from typing import Any

_ROLLOUT = "train_batch_size, which counts the steps of all envs together"
# Ours first, with any remark after a comma, a colon or a space. Then theirs.
_PARAMETERS = {
    "lr": "learning_rate",
    "lr_schedule: linear": "anneal_lr",
    _ROLLOUT: "n_steps num_steps timesteps_per_batch",
    "minibatch_size for the samples of an optimiser's step, and train_batch_size for those of "
    "an iteration": "batch_size",
    "minibatch_size": "sgd_minibatch_size mini_batch_size",
    "minibatch_size, which is the batch divided by this": "num_minibatches nminibatches",
    "num_envs_per_env_runner": "n_envs num_envs num_envs_per_worker",
    "num_env_runners": "num_workers num_rollout_workers",
    "num_env_processes": "vec_env_cls remote_worker_envs",
    "num_cpus_per_env_runner": "num_cpus_per_worker",
    "num_gpus_per_env_runner": "num_gpus_per_worker",
    "num_cpus_for_main_process": "num_cpus_for_driver num_cpus_for_local_worker",
    "num_learners": "num_learner_workers",
    "num_gpus": "device cuda num_gpus_per_learner_worker",
    "num_epochs": "n_epochs update_epochs num_sgd_iter noptepochs epochs",
    "grad_clip": "max_grad_norm",
    "gamma": "discount discount_factor",
    "lambda_": "gae_lambda lam",
    "clip_param": "clip_range clip_coef cliprange",
    "vf_change_limit": "clip_range_vf clip_vloss",
    "weight_init: orthogonal": "ortho_init",
    "entropy_coeff": "ent_coef entropy_coef",
    "entropy_schedule": "entropy_coeff_schedule",
    "vf_loss_coeff": "vf_coef",
    "kl_target, which steers a penalty and stops no update early": "target_kl",
    "normalize_advantages": "normalize_advantage norm_adv",
    "normalize_observations": "observation_filter norm_obs",
    "normalize_rewards": "norm_reward",
    "normalize_observations and normalize_rewards": "normalize",
    "fcnet_hiddens": "net_arch hidden_sizes",
    "fcnet_hiddens, fcnet_activation and log_std_init": "policy_kwargs",
    "fcnet_activation": "activation_fn activation",
    "model": "policy custom_model",
    "lstm_cell_size": "lstm_hidden_size",
    "adam_epsilon": "eps adam_eps",
    "evaluation_interval, in iterations": "eval_freq",
    "evaluation_duration": "n_eval_episodes eval_episodes evaluation_num_episodes",
    "evaluation_num_env_runners": "evaluation_num_workers",
    "replay_capacity": "buffer_size",
    "num_steps_sampled_before_learning_starts": "learning_starts",
    "target_network_update_freq": "target_update_interval target_network_frequency",
    "actor_lr": "policy_lr",
    "critic_lr": "q_lr",
    "train_frequency": "train_freq",
    "initial_epsilon": "exploration_initial_eps start_e",
    "final_epsilon": "exploration_final_eps end_e",
    "epsilon_steps, in steps": "exploration_fraction",
    "tune_alpha": "autotune",
    "initial_alpha": "alpha",
    "policy_delay": "policy_frequency",
    "exploration_noise": "noise_std action_noise",
    "target_noise": "target_policy_noise policy_noise",
    "target_noise_clip": "noise_clip",
}
_KEYS = {
    "seeds, a count or a list": "seed",
    "env": "env_id env_name gym_id",
    "env_config": "env_kwargs",
    "wrappers": "env_wrapper",
    "algorithm": "algo run",
    "params": "parameters config hyperparams param_space",
    "stop.steps": "total_timesteps n_timesteps timesteps_total",
    "stop.iterations": "training_iteration num_iterations",
    "stop.reward": "episode_reward_mean",
    "search.method": "method",
    "search.objective": "metric",
    "search.samples": "num_samples run_cap n_trials",
    "search.halving": "early_terminate",
    "name": "exp_name",
    "loggers": "track tensorboard_log",
}
_FORMS = {"values": "{grid: [...]} or {choice: [...]}", "grid_search": "{grid: [...]}"}
_FORMS |= dict.fromkeys(
    ("min", "max", "distribution"), "{uniform: [low, high]}, or loguniform or int in its place"
)


def _by_their_names(table: Mapping[str, str]) -> dict[str, str]:
    return {name: ours for ours, theirs in table.items() for name in theirs.split()}


OUR_PARAMETERS, OUR_KEYS = _by_their_names(_PARAMETERS), _by_their_names(_KEYS)


def parameter_in(advice: str) -> str:
    return advice.split()[0].rstrip(",:")


def our_name(name: str, parameters: Collection[str], where: str) -> str | None:
    """Advice for a name from another tool, found under `where`: 'params', a section, or ''.

    A parameter that is not among `parameters` is not advised.
    """
    name = name.lower().replace("-", "_")
    if (ours := OUR_PARAMETERS.get(name)) and parameter_in(ours) in parameters:
        if where in ("", "params"):
            return f"packtune calls it {ours}" + ("" if where else "; that goes under params")
    elif (ours := OUR_KEYS.get(name)) and (where in ("", "params") or ours.startswith(f"{where}.")):
        return f"packtune calls it {ours}" + (", outside params" if where == "params" else "")
    return None


def our_form(entry: Mapping[str, Any]) -> str | None:
    """Advice for a parameter whose values are written as W&B or Tune has them."""
    return next((f"packtune writes it as {_FORMS[key]}" for key in entry if key in _FORMS), None)


WANDB, ZOO, RLLIB = "a W&B sweep file", "an RL Zoo file", "an RLlib experiment file"


def is_zoo_entry(entry: Any) -> bool:
    return isinstance(entry, Mapping) and bool({"n_timesteps", "policy"} & entry.keys())


def is_rllib_experiment(entry: Any) -> bool:
    return isinstance(entry, Mapping) and "run" in entry and bool({"env", "config"} & entry.keys())


def kind_of_file(data: Mapping[str, Any]) -> str | None:
    """None for a spec, also for one in which some keys have another tool's names."""
    if data.keys() & {"params", "script", "trainer", "rllib_config", "algorithm", "search"}:
        return None
    if "parameters" in data and data.keys() & {"program", "command", "method", "metric"}:
        return None if data.keys() & {"env", "stop"} else WANDB
    if is_rllib_experiment(data) or any(map(is_rllib_experiment, data.values())):
        return RLLIB
    is_zoo = is_zoo_entry(data) or any(map(is_zoo_entry, data.values()))
    return ZOO if is_zoo and not data.keys() & {"env", "stop"} else None
