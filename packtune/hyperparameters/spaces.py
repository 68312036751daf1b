"""The ranges that `search.space: builtin` searches, written as a spec would have them.

They are wide, since `method: auto` begins at `preset: fast` and moves out from there. Each holds
that preset's value. A sweep folder stores the ranges that it got, and refuses others.
"""

import math
from collections.abc import Callable

from packtune.hyperparameters.presets import Task, Values

# A run ends with a whole iteration, so a larger batch would give its config many extra steps.
_FEWEST_ITERATIONS = 5
_GAMMA = {"one_minus_loguniform": [0.8, 0.9997]}
_ENTROPY = {"choice": [0.0, 0.001, 0.003, 0.01, 0.03, 0.1]}
_ENTROPY_FOR_GAMES = {"loguniform": [0.01, 0.4]}
_GAMMA_FOR_FRAMES = {"one_minus_loguniform": [0.95, 0.999]}


def _batch_sizes(task: Task, smallest: int, usual: int, largest: int) -> Values:
    """The sizes for which a run has enough steps. None are searched if the usual is too large."""
    while task.steps and largest * _FEWEST_ITERATIONS > task.steps and largest >= usual:
        largest //= 2
    return {"train_batch_size": {"pow2": [smallest, largest]}} if largest >= usual else {}


def _ppo(task: Task) -> Values:
    if task.has_frames:
        return {
            "lr": {"loguniform": [3e-5, 2e-3]},
            "gamma": _GAMMA_FOR_FRAMES,
            "lambda_": {"one_minus_loguniform": [0.8, 0.99]},
            "clip_param": {"loguniform": [0.05, 0.4]},
            "entropy_coeff": {"loguniform": [1e-3, 5e-2]},
            "num_epochs": {"choice": [2, 3, 4, 8]},
        }
    is_batched = bool(task.env.agents) and task.env.is_vector
    batches = (2048, 4096, 16384) if is_batched else (512, 2048, 4096)
    return {
        "lr": {"loguniform": [1e-4, 2e-2]},
        "gamma": _GAMMA,
        "lambda_": {"one_minus_loguniform": [0.6, 0.998]},
        "clip_param": {"loguniform": [0.05, 0.6]},
        "entropy_coeff": _ENTROPY_FOR_GAMES if task.is_self_play else _ENTROPY,
        "num_epochs": {"choice": [3, 5, 10, 20]},
    } | _batch_sizes(task, *batches)


def _ppg(task: Task) -> Values:
    rates = {"loguniform": [5e-5, 2e-3 if task.has_frames else 1e-2]}
    return {
        "lr": rates,
        "aux_lr": rates,
        "gamma": _GAMMA_FOR_FRAMES if task.has_frames else _GAMMA,
        "lambda_": {"one_minus_loguniform": [0.8, 0.99]},
        "clip_param": {"loguniform": [0.05, 0.4]},
        "entropy_coeff": {"loguniform": [1e-3, 5e-2]},
    }


def _dqn(task: Task) -> Values:
    shared: Values = {"final_epsilon": {"loguniform": [0.005, 0.2]}}
    if not task.has_hindsight:
        shared["n_step"] = {"choice": [1, 3, 5, 10]}
    if task.steps:
        shared["epsilon_steps"] = {"logint": [math.ceil(task.steps / n) for n in (50, 2)]}
    if task.has_frames:
        return shared | {
            "lr": {"loguniform": [2e-5, 1e-3]},
            "gamma": _GAMMA_FOR_FRAMES,
            "target_network_update_freq": {"choice": [250, 1000, 4000, 8000]},
        }
    return shared | {
        "lr": {"loguniform": [1e-4, 1e-2]},
        "gamma": _GAMMA,
        "target_network_update_freq": {"choice": [32, 128, 512, 2048]},
        "gradient_steps": {"pow2": [2, 16]},
    }


_TWIN_CRITICS = {
    "actor_lr": {"loguniform": [1e-4, 1e-2]},
    "critic_lr": {"loguniform": [2e-4, 2e-2]},
    "gamma": _GAMMA,
    "tau": {"loguniform": [0.002, 0.3]},
    "train_batch_size": {"pow2": [32, 256]},
}


def _sac(task: Task) -> Values:
    return _TWIN_CRITICS | {"initial_alpha": {"loguniform": [0.005, 2]}}


def _td3(task: Task) -> Values:
    return _TWIN_CRITICS | {"exploration_noise": {"loguniform": [0.03, 0.6]}}


SPACES: dict[str, Callable[[Task], Values]] = {
    "PPO": _ppo,
    "PPG": _ppg,
    "DQN": _dqn,
    "SAC": _sac,
    "TD3": _td3,
}
"""The function that gives an algorithm's ranges, by its name. SAC and TD3 have no CNN, so they
search the same ranges on images."""
