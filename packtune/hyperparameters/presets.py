"""Named sets of values that stand in for the defaults. docs/guides/algorithms.md describes them.

Config ids hash the values that a preset gives, so a stored sweep must go on getting the same.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.parameter import SELF_PLAY_PREFIX

Values = dict[str, Any]


class Task(NamedTuple):
    """The input of a preset: the env, the values that the spec sets, and its `stop.steps`.

    A preset never adapts to the model, or a search over models would compare much else too. The
    exception is `follows_model`, for folders with version 1 of the defaults: there, any model but
    `mlp` gets the settings for Atari.
    """

    env: EnvFacts
    given: Mapping[str, Any]
    steps: int | None
    follows_model: bool = False

    @property
    def has_frames(self) -> bool:
        if self.follows_model:
            return self.given.get("model", "mlp") != "mlp"
        return self.env.has_frames

    @property
    def has_box_actions(self) -> bool:
        return bool(self.env.axes) or any(agent.facts.axes for agent in self.env.agents)

    @property
    def is_self_play(self) -> bool:
        return any(name.startswith(SELF_PLAY_PREFIX) for name in self.given)

    @property
    def has_hindsight(self) -> bool:
        return bool(self.given.get("her"))

    def rewards_for_frames(self, elsewhere: Values) -> Values:
        """The reward settings for an env with images: clipping on Atari, and else `elsewhere`.

        In any other env, learning from the rewards' signs would change the task.
        """
        if self.follows_model:
            return {"clip_rewards": True, "terminal_on_life_loss": self.env.lives}
        return {"clip_rewards": True} if self.env.is_atari else elsewhere

    def envs(self, usual: int) -> int:
        return self.given.get("num_envs_per_env_runner", usual)

    def epsilon_steps(self, fraction: float) -> Values:
        return {"epsilon_steps": math.ceil(fraction * self.steps)} if self.steps else {}


def _usual_ppo(task: Task) -> Values:
    """The PPO settings that Stable-Baselines3 and CleanRL share."""
    values = {
        "lr": 3e-4,
        "adam_epsilon": 1e-5,
        "lambda_": 0.95,
        "clip_param": 0.2,
        "vf_loss_coeff": 0.5,
        "vf_clip_param": None,
        "use_kl_loss": False,
        "grad_clip": 0.5,
        "advantage_scope": "minibatch",
        "weight_init": "orthogonal",
        "fcnet_hiddens": [64, 64],
        "vf_share_layers": task.has_frames,
    }
    return values | ({"free_log_std": True, "scale_actions": False} if task.has_box_actions else {})


def _sb3_ppo(task: Task) -> Values:
    shapes = {"train_batch_size": 2048 * task.envs(1), "minibatch_size": 64, "num_epochs": 10}
    return _usual_ppo(task) | shapes


def _cleanrl_ppo(task: Task) -> Values:
    """The settings of CleanRL's ppo_atari.py, ppo_continuous_action.py or ppo.py, by the env."""
    envs, steps, minibatches = 4, 128, 4
    own: Values = {"lr": 2.5e-4, "num_epochs": 4, "entropy_coeff": 0.01}
    if task.has_frames:
        envs = 8
        own |= {"clip_param": 0.1} | task.rewards_for_frames({"normalize_rewards": True})
    elif task.has_box_actions:
        envs, steps, minibatches = 1, 2048, 32
        own = {"num_epochs": 10, "normalize_observations": True, "normalize_rewards": True}
    batch = task.given.get("train_batch_size", steps * task.envs(envs))
    values = _usual_ppo(task) | own
    return values | {
        "num_envs_per_env_runner": envs,
        "train_batch_size": batch,
        "minibatch_size": max(batch // minibatches, 1),
        "lr_schedule": "linear",
        # Its value loss is half the squared error.
        "vf_loss_coeff": 0.25,
        "vf_change_limit": task.given.get("clip_param", values["clip_param"]),
        "bootstrap_truncated": False,
    }


def _fast_ppo(task: Task) -> Values:
    """The settings that won benchmarks/fast_preset.py. It had no images, which get CleanRL's."""
    if task.has_frames:
        return _cleanrl_ppo(task) | {"bootstrap_truncated": True}
    values = _usual_ppo(task) | {
        "num_envs_per_env_runner": 8,
        "train_batch_size": 2048,
        "minibatch_size": min(256, task.given.get("train_batch_size", 256)),
        "num_epochs": 5,
        "lr": 4e-3,
        "advantage_scope": "batch",
        "scale_actions": True,
        "normalize_observations": True,
        "normalize_rewards": True,
    }
    if task.env.is_jax:
        return values | _for_jax(task)
    return values | (_for_agents(task) if task.env.agents else {})


def _for_jax(task: Task) -> Values:
    """More envs, since one call steps them all. Games on a grid also get an entropy bonus."""
    envs, batch, minibatch = (64, 4096, 512) if task.env.has_grids else (32, 2048, 256)
    batch = task.given.get("train_batch_size", batch)
    sizes = {"num_envs_per_env_runner": min(envs, batch), "minibatch_size": min(minibatch, batch)}
    game = {"entropy_coeff": 0.01, "num_epochs": 3, "normalize_observations": False}
    return sizes | {"train_batch_size": batch} | (game if task.env.has_grids else {})


def _for_agents(task: Task) -> Values:
    """More envs, since a step of several agents costs much the same for few envs as for many.

    In self-play an entropy bonus keeps a run meeting positions that it would not choose itself.
    A team gets a short horizon, over which less of its return is the other agents' noise.
    """
    envs, batch, minibatch = (128, 4096, 512) if task.env.is_vector else (32, 2048, 256)
    batch = task.given.get("train_batch_size", batch)
    sizes = {"num_envs_per_env_runner": min(envs, batch), "minibatch_size": min(minibatch, batch)}
    team: Values = {"lr": 1.5e-3} | ({} if task.env.is_vector else {"gamma": 0.95})
    game: Values = {"entropy_coeff": 0.12, "fcnet_hiddens": [128, 128], "fcnet_activation": "relu"}
    own = game if task.is_self_play else team
    return sizes | own | {"train_batch_size": batch}


_PLAIN_DQN = {"double_q": False, "dueling": False, "fcnet_activation": "relu"}


def _sb3_dqn(task: Task) -> Values:
    return (
        _PLAIN_DQN
        | task.epsilon_steps(0.1)
        | {
            "lr": 1e-4,
            "replay_capacity": 1_000_000,
            "num_steps_sampled_before_learning_starts": 100,
            "train_frequency": 4,
            "target_network_update_freq": 10_000,
            "grad_clip": 10.0,
            "fcnet_hiddens": [64, 64],
        }
    )


def _cleanrl_dqn(task: Task) -> Values:
    """The settings of CleanRL's dqn_atari.py for images, and else of its dqn.py."""
    shared = _PLAIN_DQN | {"td_error_loss_fn": "mse", "grad_clip": None}
    if task.has_frames:
        return (
            shared
            | task.epsilon_steps(0.1)
            | task.rewards_for_frames({})
            | {
                "lr": 1e-4,
                "replay_capacity": 1_000_000,
                "num_steps_sampled_before_learning_starts": 80_000,
                "train_frequency": 4,
                "target_network_update_freq": 1000,
                "final_epsilon": 0.01,
            }
        )
    return (
        shared
        | task.epsilon_steps(0.5)
        | {
            "lr": 2.5e-4,
            "replay_capacity": 10_000,
            "num_steps_sampled_before_learning_starts": 10_000,
            "train_frequency": 10,
            "train_batch_size": 128,
            "fcnet_hiddens": [120, 84],
        }
    )


def _fast_dqn(task: Task) -> Values:
    """The settings that won benchmarks/fast_preset.py. It had no images, which get CleanRL's."""
    if task.has_frames:
        return _cleanrl_dqn(task)
    return task.epsilon_steps(0.1) | {
        "fcnet_activation": "relu",
        "replay_capacity": 100_000,
        "final_epsilon": 0.02,
        "grad_clip": 10.0,
        "lr": 2e-3,
        "n_step": 1 if task.has_hindsight else 5,
        "fcnet_hiddens": [64, 64],
        "train_batch_size": 128,
        "num_envs_per_env_runner": 4,
        "train_frequency": 8,
        "gradient_steps": 8,
        "target_network_update_freq": 128,
    }


_FAST_TWIN_CRITICS: Values = {
    "actor_lr": 1e-3,
    "critic_lr": 3e-3,
    "tau": 0.04,
    "fcnet_hiddens": [64, 64],
    "train_batch_size": 64,
    "num_envs_per_env_runner": 2,
    "steps_per_iteration": 500,
}


def _fixed(learning_starts: int, **values: Any) -> Callable[[Task], Values]:
    start = {"num_steps_sampled_before_learning_starts": learning_starts}
    return lambda task: {"fcnet_activation": "relu"} | start | values


# Without `layer_norm`, reaching takes far longer: goals in metres differ little beside their size.
_FOR_HINDSIGHT: Values = {
    "gamma": 0.95,
    "layer_norm": True,
    "train_batch_size": 128,
    "num_envs_per_env_runner": 1,
}


def _fast_twin_critics(usual: Values, with_hindsight: Values) -> Callable[[Task], Values]:
    plain = _fixed(1000, **_FAST_TWIN_CRITICS, **usual)
    return lambda task: (
        plain(task) | (_FOR_HINDSIGHT | with_hindsight if task.has_hindsight else {})
    )


PRESETS: dict[str, dict[str, Callable[[Task], Values]]] = {
    "fast": {
        "PPO": _fast_ppo,
        "DQN": _fast_dqn,
        "SAC": _fast_twin_critics(
            {"initial_alpha": 0.2, "alpha_lr": 1e-3}, {"initial_alpha": 0.02}
        ),
        "TD3": _fast_twin_critics({"exploration_noise": 0.1}, {"exploration_noise": 0.3}),
    },
    "sb3": {
        "PPO": _sb3_ppo,
        "DQN": _sb3_dqn,
        "SAC": _fixed(100, actor_lr=3e-4),
        "TD3": _fixed(
            100, actor_lr=1e-3, critic_lr=1e-3, fcnet_hiddens=[400, 300], exploration_noise=0.0
        ),
    },
    "cleanrl": {
        "PPO": _cleanrl_ppo,
        "DQN": _cleanrl_dqn,
        "SAC": _fixed(5000, actor_lr=3e-4, critic_lr=1e-3, alpha_lr=1e-3),
        "TD3": _fixed(25_000),
    },
}
"""The function that gives a preset's values, by the preset's name and then the algorithm's."""
