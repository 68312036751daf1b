"""Tries a user's losses on a made-up minibatch, so that a faulty one stops no sweep midway."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from packtune.engines.fused.algorithms.base import FusedAlgorithm
from packtune.engines.fused.algorithms.own_losses.calling import LossError
from packtune.engines.fused.backends.base import StackSetup
from packtune.engines.fused.members import Member
from packtune.engines.fused.numbers import as_tensors, current_numbers
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.subclassing import CriticLosses, own_losses
from packtune.search_spaces.configs import Config, Run

_CPU = torch.device("cpu")


def loss_fault(algorithm: type[FusedAlgorithm[Any]], config: Config) -> str | None:
    """What is wrong with a config's own losses, if anything. It trains nothing and needs no env.

    The nets are small MLPs, since a loss sees only their outputs.
    """
    kind = type(config.params)
    for name in own_losses(kind):
        if "critic" in name and not issubclass(kind, CriticLosses):
            instead = name.replace("critic_", "")
            return f"{name} is called only in SAC and TD3; name it {instead}"
    small = {"model": "mlp", "critic": None, "fcnet_hiddens": [16], "precision": "fp32"}
    params: Any = config.params.replace(**small, compile="eager", cuda_graphs=False)
    env = config.env.facts
    tried = algorithm([params], StackSetup(env, _action_space(env), Path(), _CPU))
    columns = current_numbers([Member(Run(config, config.env, seed=0))])
    try:
        with torch.random.fork_rng([]), torch.enable_grad():
            tried.try_own_losses(as_tensors(type(params), columns, _CPU), np.random.default_rng(0))
    except LossError as error:
        return str(error)
    return None


def _action_space(env: EnvFacts) -> spaces.Space[Any]:
    parts: list[spaces.Space[Any]] = [spaces.Discrete(options) for options in env.choices]
    parts += [spaces.Box(-1, 1, (env.axes,))] if env.axes else []
    return spaces.Tuple(parts) if env.actions == "other" else parts[0]
