"""The algorithms that a spec may name."""

from collections.abc import Mapping
from typing import Any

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
from packtune.hyperparameters.trainer_kind import TrainerKind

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


def built_in_name(kind: type[AlgorithmParams]) -> str:
    """The name of an algorithm, or for a user's subclass that of the one which it extends."""
    names: dict[type, str] = {each: name for name, each in ALGORITHMS.items()}
    return next((names[each] for each in kind.__mro__ if each in names), kind.algorithm)


def own_trainer_keys(data: Mapping[str, Any]) -> list[str]:
    """The keys of OWN_TRAINERS that an unvalidated spec sets. A valid one has at most one."""
    return [key for key in OWN_TRAINERS if data.get(key) is not None]


def trainer_kind_in(data: Mapping[str, Any]) -> TrainerKind:
    """The kind of trainer that an unvalidated spec asks for."""
    return next((OWN_TRAINERS[key].trainer_kind for key in own_trainer_keys(data)), TrainerKind())


def all_parameters() -> dict[str, Parameter]:
    """The parameters of every algorithm, by name. Defaults are those of any one that has each."""
    return {name: each for kind in ALGORITHMS.values() for name, each in kind.declared.items()}


def algorithms_with(parameter: str) -> list[str]:
    return [name for name, kind in ALGORITHMS.items() if parameter in kind.declared]
