"""Other tools' names for our parameters and keys, and how to recognise those tools' files.

The tools are Stable-Baselines3 and its Zoo, CleanRL, RLlib's old API and W&B's sweeps. One table
serves both the hint for an unknown name in a spec and `packtune import`.

Each row has our name, with any remark after a comma, a colon or a space, and then their names. A
prefix says who may copy a value over unchanged: `zoo:` and `rllib:` are those two importers, and
an `alias:` is also accepted in any spec.
"""

from collections.abc import Collection, Mapping
from typing import Any

WANDB, ZOO, RLLIB = "a W&B sweep file", "an RL Zoo file", "an RLlib experiment file"

_PARAMETERS = {
    "lr": "learning_rate",
    "lr_schedule: linear": "anneal_lr",
    "train_batch_size": "alias:train_batch_size_per_learner",
    "train_batch_size, which counts the steps of all envs together": "n_steps num_steps "
    "timesteps_per_batch",
    "minibatch_size for the samples of an optimiser's step, and train_batch_size for those of "
    "an iteration": "batch_size",
    "minibatch_size": "rllib:sgd_minibatch_size rllib:mini_batch_size_per_learner mini_batch_size",
    "minibatch_size, which is the batch divided by this": "num_minibatches nminibatches",
    "num_envs_per_env_runner": "zoo:n_envs rllib:num_envs_per_worker num_envs",
    "num_env_runners": "rllib:num_workers rllib:num_rollout_workers",
    "num_env_processes": "vec_env_cls remote_worker_envs",
    "num_cpus_per_env_runner": "rllib:num_cpus_per_worker",
    "num_gpus_per_env_runner": "rllib:num_gpus_per_worker",
    "num_cpus_for_main_process": "rllib:num_cpus_for_driver num_cpus_for_local_worker",
    "num_learners": "rllib:num_learner_workers",
    "num_gpus": "alias:num_gpus_per_learner rllib:num_gpus_per_learner_worker device cuda",
    "num_epochs": "zoo:n_epochs rllib:num_sgd_iter update_epochs noptepochs epochs",
    "grad_clip": "zoo:max_grad_norm",
    "gamma": "zoo:gamma discount discount_factor",
    "tau": "zoo:tau",
    "lambda_": "alias:lambda zoo:gae_lambda lam",
    "clip_param": "clip_range clip_coef cliprange",
    "vf_change_limit": "zoo:clip_range_vf clip_vloss",
    "weight_init: orthogonal": "ortho_init",
    "entropy_coeff": "ent_coef entropy_coef",
    "entropy_schedule": "entropy_coeff_schedule",
    "vf_loss_coeff": "zoo:vf_coef",
    "kl_target, which steers a penalty and stops no update early": "target_kl",
    "normalize_advantages": "zoo:normalize_advantage norm_adv",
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
    "evaluation_duration": "rllib:evaluation_num_episodes n_eval_episodes eval_episodes",
    "evaluation_num_env_runners": "rllib:evaluation_num_workers",
    "replay_capacity": "zoo:rllib:buffer_size rllib:replay_buffer_config.capacity",
    "num_steps_sampled_before_learning_starts": "zoo:rllib:learning_starts "
    "rllib:replay_buffer_config.learning_starts",
    "target_network_update_freq": "target_update_interval target_network_frequency",
    "actor_lr": "rllib:optimization.actor_learning_rate policy_lr",
    "critic_lr": "rllib:optimization.critic_learning_rate q_lr",
    "alpha_lr": "rllib:optimization.entropy_learning_rate",
    "train_frequency": "train_freq",
    "initial_epsilon": "zoo:exploration_initial_eps start_e",
    "final_epsilon": "zoo:exploration_final_eps end_e",
    "epsilon_steps, in steps": "exploration_fraction",
    "tune_alpha": "autotune",
    "initial_alpha": "alpha",
    "policy_delay": "zoo:policy_delay policy_frequency",
    "exploration_noise": "noise_std action_noise",
    "target_noise": "zoo:target_policy_noise policy_noise",
    "target_noise_clip": "zoo:target_noise_clip noise_clip",
}
_KEYS = {
    "seeds, a count or a list": "seed",
    "env": "env_id env_name gym_id",
    "env_config": "env_kwargs",
    "wrappers": "env_wrapper",
    "algorithm": "algo run",
    "params": "parameters config hyperparams param_space",
    "stop.steps": "total_timesteps n_timesteps rllib:timesteps_total rllib:num_env_steps_sampled "
    "rllib:num_env_steps_sampled_lifetime",
    "stop.iterations": "rllib:training_iteration num_iterations",
    "stop.seconds": "rllib:time_total_s",
    "stop.reward": "rllib:episode_reward_mean rllib:episode_return_mean",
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


def _by_their_names(table: Mapping[str, str], prefix: str = "") -> dict[str, str]:
    """Invert a table: the rows with this prefix, or else all names that differ from ours."""
    rows = ((each.split(":"), ours) for ours, theirs in table.items() for each in theirs.split())
    return {
        name: ours
        for (*prefixes, name), ours in rows
        if (prefix in prefixes if prefix else name != ours)
    }


OUR_PARAMETERS, OUR_KEYS = _by_their_names(_PARAMETERS), _by_their_names(_KEYS)
ALIASES = _by_their_names(_PARAMETERS, "alias")
ZOO_PARAMETERS = _by_their_names(_PARAMETERS, "zoo")
RLLIB_PARAMETERS = ALIASES | _by_their_names(_PARAMETERS, "rllib")
RLLIB_STOPS = _by_their_names(_KEYS, "rllib")


def parameter_in(advice: str) -> str:
    """Our bare name in a row of the table, without its remark."""
    return advice.split()[0].rstrip(",:")


def our_name(name: str, parameters: Collection[str], section: str) -> str | None:
    """The hint for an unknown name in a spec, if another tool uses that name.

    `section` is where the name stands: 'params', another top-level key, or '' for the top level.
    Only a parameter among `parameters` is suggested.
    """
    name, is_loose = name.lower().replace("-", "_"), section in ("", "params")
    if (ours := OUR_PARAMETERS.get(name)) and parameter_in(ours) in parameters:
        if is_loose:
            return f"packtune calls it {ours}" + ("" if section else "; that goes under params")
    elif (ours := OUR_KEYS.get(name)) and (is_loose or ours.startswith(f"{section}.")):
        return f"packtune calls it {ours}" + (", outside params" if section == "params" else "")
    return None


def our_form(entry: Mapping[str, Any]) -> str | None:
    """The hint for a parameter whose range or options are written in W&B's or Tune's syntax."""
    return next((f"packtune writes it as {_FORMS[key]}" for key in entry if key in _FORMS), None)


def is_zoo_entry(entry: Any) -> bool:
    return isinstance(entry, Mapping) and bool({"n_timesteps", "policy"} & entry.keys())


def is_rllib_experiment(entry: Any) -> bool:
    return isinstance(entry, Mapping) and "run" in entry and bool({"env", "config"} & entry.keys())


def kind_of_file(data: Mapping[str, Any]) -> str | None:
    """Say which other tool's sweep file this is: WANDB, ZOO or RLLIB.

    Returns None for a spec, also for one in which some keys have another tool's names.
    """
    if data.keys() & {"params", "script", "trainer", "rllib_config", "algorithm", "search"}:
        return None
    if "parameters" in data and data.keys() & {"program", "command", "method", "metric"}:
        return None if data.keys() & {"env", "stop"} else WANDB
    if is_rllib_experiment(data) or any(map(is_rllib_experiment, data.values())):
        return RLLIB
    is_zoo = is_zoo_entry(data) or any(map(is_zoo_entry, data.values()))
    return ZOO if is_zoo and not data.keys() & {"env", "stop"} else None
