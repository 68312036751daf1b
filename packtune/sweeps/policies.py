"""An exported policy, loaded to act."""

import json
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import safetensors.torch
import torch

from packtune.analysis.storage import Location, Storage
from packtune.errors import BadInput
from packtune.sweeps.engines.fused import normalisers
from packtune.sweeps.engines.fused.distributions import distribution_for
from packtune.sweeps.engines.fused.mlp import plain_mlp

Tensors = dict[str, torch.Tensor]


def greedy_policy(folder: Location, env: gym.Env[Any, Any]) -> Callable[[Any], Any]:
    content = Storage(folder).read("policy.safetensors")
    if content is None:
        raise BadInput(f"{folder} holds no policy.safetensors")
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    about, tensors = json.loads(header["__metadata__"]["packtune"]), safetensors.torch.load(content)
    build = _fused if about["engine"] == "fused" else _rllib
    choose, space = build(about, tensors, env), env.action_space

    @torch.no_grad()
    def act(observation: Any) -> Any:
        flat = np.asarray(gym.spaces.flatten(env.observation_space, observation), np.float32)
        action = choose(torch.from_numpy(flat)[None]).numpy()
        if isinstance(space, gym.spaces.Discrete):
            return int(action.item() + space.start)
        return action.reshape(space.shape).astype(space.dtype)

    return act


def _fused(about: dict[str, Any], tensors: Tensors, env: gym.Env[Any, Any]) -> Any:
    moments = tensors.pop("observation_moments", None)
    net = plain_mlp(tensors, about["params"]["fcnet_activation"])
    distribution = distribution_for(env.action_space, torch.device("cpu"))

    def choose(observations: torch.Tensor) -> torch.Tensor:
        if moments is not None:
            observations = normalisers.normalised_observations(moments[None], observations[None])[0]
        outputs = net(observations)[:, :, None]
        return distribution.for_env(distribution.sample(outputs, torch.zeros(())))

    return choose


def _rllib(about: dict[str, Any], tensors: Tensors, env: gym.Env[Any, Any]) -> Any:
    from ray.rllib.utils.spaces.space_utils import unsquash_action

    from packtune.sweeps.engines.rllib.settings import algorithm_config
    from packtune.sweeps.envs.flat import flat_spaces

    config = algorithm_config(about["algorithm"], about["params"])
    spaces = flat_spaces(env.observation_space, env.action_space)
    module = config.get_rl_module_spec(spaces={"default_policy": spaces}).build()
    module.load_state_dict(tensors, strict=False)

    def choose(observations: torch.Tensor) -> torch.Tensor:
        outputs = module.forward_inference({"obs": observations})
        if "actions" not in outputs:
            distribution = module.get_inference_action_dist_cls()
            greedy = distribution.from_logits(outputs["action_dist_inputs"]).to_deterministic()
            outputs["actions"] = greedy.sample()
        action = outputs["actions"][0].numpy()
        return torch.as_tensor(
            unsquash_action(action, spaces[1]) if config.normalize_actions else action
        )

    return choose
