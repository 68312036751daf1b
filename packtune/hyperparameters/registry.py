"""The algorithms that a spec may name."""

from packtune.hyperparameters.algorithms.appo import APPOParams
from packtune.hyperparameters.algorithms.dqn import DQNParams
from packtune.hyperparameters.algorithms.impala import IMPALAParams
from packtune.hyperparameters.algorithms.ppg import PPGParams
from packtune.hyperparameters.algorithms.ppo import PPOParams
from packtune.hyperparameters.algorithms.sac import SACParams
from packtune.hyperparameters.algorithms.td3 import TD3Params
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.own_trainers import FunctionParams, RLlibConfigParams, ScriptParams
from packtune.hyperparameters.parameter import Parameter

ALGORITHMS: dict[str, type[AlgorithmParams]] = {
    "PPO": PPOParams,
    "PPG": PPGParams,
    "APPO": APPOParams,
    "IMPALA": IMPALAParams,
    "DQN": DQNParams,
    "SAC": SACParams,
    "TD3": TD3Params,
}

OWN_TRAINERS: dict[str, type[AlgorithmParams]] = {
    "script": ScriptParams,
    "trainer": FunctionParams,
    "rllib_config": RLlibConfigParams,
}
"""The spec keys that name a trainer of the user's. Such a key takes the algorithm's place."""


def params_class(algorithm: str) -> type[AlgorithmParams]:
    return OWN_TRAINERS.get(algorithm) or ALGORITHMS[algorithm]


def all_parameters() -> dict[str, Parameter]:
    """The parameters of every algorithm, by name. Defaults are those of any one that has each."""
    return {name: each for kind in ALGORITHMS.values() for name, each in kind.declared.items()}


def algorithms_with(parameter: str) -> list[str]:
    return [name for name, kind in ALGORITHMS.items() if parameter in kind.declared]
