"""A stored policy of the fused engine, loaded to act."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from packtune.engines.base import require_same_weights
from packtune.engines.fused.algorithms.base import FusedAlgorithm
from packtune.engines.fused.backends.base import StackSetup
from packtune.engines.fused.envs.steps import PolicyInput
from packtune.engines.fused.normalisers import initial_moments, normalised_observations
from packtune.engines.fused.state import MOMENTS
from packtune.engines.precision import DTYPES
from packtune.engines.trainer import PolicyWeights
from packtune.envs.spaces.facts import facts_of
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.groups.stackable import StackableParams


class GreedyPolicy:
    """The `LoadedPolicy` of a fused run. It acts greedily, as a stack of one run with one env."""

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
        plain = params.replace(compile="eager", cuda_graphs=False, critic=None)
        self._algorithm = algorithm([plain], StackSetup(env, actions, Path(), torch.device("cpu")))
        flat = self._algorithm.initial_state(plain, np.random.default_rng(0))["weights"]
        row = torch.from_numpy(flat)[None]
        require_same_weights(named, self._algorithm.backend.net.named_policy(row))
        self._algorithm.backend.net.set_named_policy(row, named)
        self._net = self._algorithm.acting_net(row.to(DTYPES[params.inference_precision]))
        self.info_defaults, self._features = self._algorithm.info_defaults, env.observation_size
        self.reset()

    def reset(self) -> None:
        memory = self._algorithm.initial_memory(1)
        self._memory = {name: torch.from_numpy(each) for name, each in memory.items()}

    def carried_memory(self) -> dict[str, np.ndarray]:
        """Found by acting once: an algorithm's memory may hold more than `act` changes."""
        first = self._algorithm.initial_memory(1)
        memory = {name: torch.tensor(each) for name, each in first.items()}
        info = {name: torch.tensor(each)[None] for name, each in self.info_defaults.items()}
        self.act_on_tensors(torch.zeros(1, self._features), info, memory)
        return {name: first[name] for name, each in memory.items() if each._version}

    def act(self, observation: np.ndarray, info: dict[str, np.ndarray]) -> np.ndarray:
        signals = {name: torch.tensor(each)[None] for name, each in info.items()}
        action = self.act_on_tensors(torch.from_numpy(observation)[None], signals, self._memory)
        return action.numpy().ravel()

    @torch.no_grad()
    def act_on_tensors(
        self, observation: Tensor, info: dict[str, Tensor], memory: dict[str, Tensor]
    ) -> Tensor:
        seen = observation[None]
        if self._moments is not None:
            seen = normalised_observations(self._moments[None], seen)
        info = info | {"done": torch.zeros(observation.shape[0], dtype=torch.bool)}
        signals, stacked = ({n: each[None] for n, each in part.items()} for part in (info, memory))
        return self._algorithm.act(self._net, PolicyInput(seen, signals), stacked, None).env_actions
