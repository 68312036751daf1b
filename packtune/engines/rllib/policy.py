"""A stored policy of the RLlib engine, loaded into RLlib's module to act."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from ray.rllib.utils.spaces.space_utils import unsquash_action

from packtune.algorithms.common import AlgorithmParams
from packtune.engines.base import PolicyWeights, require_same_weights
from packtune.engines.rllib.catalog import use_encoder
from packtune.engines.rllib.settings import algorithm_config
from packtune.envs.flat import flat_spaces
from packtune.envs.spaces import facts_of


def greedy_module(
    params: AlgorithmParams,
    weights: PolicyWeights,
    observations: gym.Space[Any],
    actions: gym.Space[Any],
) -> Callable[[np.ndarray], np.ndarray]:
    config, flat = algorithm_config(params), flat_spaces(observations, actions)
    if params.model != "mlp":
        use_encoder(config, params, facts_of(observations, actions), Path())
    module = config.get_rl_module_spec(spaces={DEFAULT_MODULE_ID: flat}).build()
    if isinstance(module, TargetNetworkAPI):
        module.make_target_networks()  # The learner had them, so the file does.
    require_same_weights(weights, module.state_dict())
    module.load_state_dict({name: torch.tensor(each) for name, each in weights.items()})

    @torch.no_grad()
    def act(observation: np.ndarray) -> np.ndarray:
        outputs = module.forward_inference({"obs": torch.from_numpy(observation)[None]})
        if "actions" not in outputs:
            distribution = module.get_inference_action_dist_cls()
            greedy = distribution.from_logits(outputs["action_dist_inputs"]).to_deterministic()
            outputs["actions"] = greedy.sample()
        action = outputs["actions"][0].numpy()
        return np.asarray(unsquash_action(action, flat[1]) if config.normalize_actions else action)

    return act
