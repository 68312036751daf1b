"""A stored policy of the fused engine, loaded to act."""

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
from packtune.engines.fused.sampling.steps import PolicyInput
from packtune.engines.fused.state import MOMENTS
from packtune.engines.precision import DTYPES
from packtune.envs.spaces import facts_of


class GreedyPolicy:
    """A `LoadedPolicy`. It acts as an evaluation does, in a stack of one run with one env."""

    def __init__(
        self,
        algorithm: type[FusedAlgorithm[Any]],
        params: AlgorithmParams,
        weights: PolicyWeights,
        observations: gym.Space[Any],
        actions: gym.Space[Any],
    ) -> None:
        assert isinstance(params, StackableParams)
        env = facts_of(observations, actions)
        require_same_weights(
            {MOMENTS: weights[MOMENTS]} if MOMENTS in weights else {},
            {MOMENTS: initial_moments(env.observation_size)}
            if params.normalize_observations
            else {},
        )
        named = {name: torch.tensor(each) for name, each in weights.items()}
        self._moments = named.pop(MOMENTS, None)
        plain = params.replace(compile="eager", cuda_graphs=False)
        self._algorithm = algorithm([plain], StackSetup(env, actions, Path(), torch.device("cpu")))
        flat = self._algorithm.initial_state(plain, np.random.default_rng(0))["weights"]
        row = torch.from_numpy(flat)[None]
        require_same_weights(named, self._algorithm.policy_weights(row))
        self._algorithm.set_policy_weights(row, named)
        self._net = self._algorithm.acting_net(row.to(DTYPES[params.inference_precision]))
        self.info_defaults = self._algorithm.info_defaults
        self.reset()

    def reset(self) -> None:
        memory = self._algorithm.initial_memory(1)
        self._memory = {name: torch.from_numpy(each)[None] for name, each in memory.items()}

    @torch.no_grad()
    def act(self, observation: np.ndarray, info: dict[str, np.ndarray]) -> np.ndarray:
        seen = torch.from_numpy(observation)[None, None]
        if self._moments is not None:
            seen = normalised_observations(self._moments[None], seen)
        signals = {
            n: torch.tensor(each)[None, None] for n, each in (info | {"done": False}).items()
        }
        decision = self._algorithm.act(self._net, PolicyInput(seen, signals), self._memory, None)
        return decision.env_actions.numpy().ravel()
