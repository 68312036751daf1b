"""A stored policy of the fused engine, loaded to act."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from packtune.algorithms.common import AlgorithmParams
from packtune.algorithms.stackable import StackableParams
from packtune.engines.base import PolicyWeights, require_same_weights
from packtune.engines.fused.algorithms.base import FusedAlgorithm, StackSetup
from packtune.engines.fused.normalisers import initial_moments, normalised_observations
from packtune.engines.fused.state import MOMENTS
from packtune.envs.spaces import facts_of
from packtune.errors import BadInput


def greedy_policy(
    algorithm: type[FusedAlgorithm[Any]],
    params: AlgorithmParams,
    weights: PolicyWeights,
    observations: gym.Space[Any],
    actions: gym.Space[Any],
) -> Callable[[np.ndarray], np.ndarray]:
    """Normalises an observation as training did, and then asks the algorithm's net."""
    assert isinstance(params, StackableParams)
    env = facts_of(observations, actions)
    if env.actions == "other":
        raise BadInput(f"the policy does not fit this env: it cannot take actions in {actions}")
    require_same_weights(
        {MOMENTS: weights[MOMENTS]} if MOMENTS in weights else {},
        {MOMENTS: initial_moments(env.observation_size)} if params.normalize_observations else {},
    )
    tensors = {name: torch.tensor(each) for name, each in weights.items()}
    moments = tensors.pop(MOMENTS, None)
    setup = StackSetup(env, actions, Path(), torch.device("cpu"))
    choose = algorithm.load_policy(params, tensors, setup)

    @torch.no_grad()
    def act(observation: np.ndarray) -> np.ndarray:
        seen = torch.from_numpy(observation)[None]
        if moments is not None:
            seen = normalised_observations(moments[None], seen[None])[0]
        return choose(seen).numpy()

    return act
