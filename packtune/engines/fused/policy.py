"""A stored policy of the fused engine, loaded to act."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from packtune.algorithms.common import AlgorithmParams
from packtune.engines.base import PolicyWeights
from packtune.engines.fused.algorithms.base import FusedAlgorithm, StackSetup
from packtune.engines.fused.normalisers import normalised_observations
from packtune.engines.fused.state import MOMENTS
from packtune.envs.spaces import facts_of


def greedy_policy(
    algorithm: type[FusedAlgorithm[Any]],
    params: AlgorithmParams,
    weights: PolicyWeights,
    observations: gym.Space[Any],
    actions: gym.Space[Any],
) -> Callable[[np.ndarray], np.ndarray]:
    """Normalises an observation as training did, and then asks the algorithm's net."""
    tensors = {name: torch.tensor(each) for name, each in weights.items()}
    moments = tensors.pop(MOMENTS, None)
    setup = StackSetup(facts_of(observations, actions), actions, Path(), torch.device("cpu"))
    choose = algorithm.load_policy(params, tensors, setup)

    @torch.no_grad()
    def act(observation: np.ndarray) -> np.ndarray:
        seen = torch.from_numpy(observation)[None]
        if moments is not None:
            seen = normalised_observations(moments[None], seen[None])[0]
        return choose(seen).numpy()

    return act
