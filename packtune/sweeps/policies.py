"""An exported policy, loaded to act."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import safetensors.torch
import torch

from packtune.analysis.storage import Location, Storage
from packtune.errors import BadInput
from packtune.search_spaces.env_facts import EnvFacts
from packtune.sweeps.checkpoints import EXPORTED_POLICY
from packtune.sweeps.engines.fused import normalisers
from packtune.sweeps.engines.fused.distributions import distribution_for
from packtune.sweeps.engines.fused.mlp import plain_mlp
from packtune.sweeps.engines.fused.module_model import ActorCritic
from packtune.sweeps.envs.flat import flat_spaces
from packtune.sweeps.envs.source import facts_of, spaces_of
from packtune.sweeps.videos import MAX_FRAMES, frame_of, gif

Act = Callable[[Any], Any]
Tensors = dict[str, torch.Tensor]


def exported_policy(folder: Location, env: Any) -> Act:
    content = Storage(folder).read(EXPORTED_POLICY)
    if content is None:
        raise BadInput(f"{folder} holds no {EXPORTED_POLICY}")
    return greedy_policy(content, env)


def _about(content: bytes) -> dict[str, Any]:
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return json.loads(header["__metadata__"]["packtune"])


def with_model(content: bytes, model: str) -> bytes:
    """The policy file, with its model named by another path."""
    about = _about(content)
    about["params"]["model"] = model
    return safetensors.torch.save(safetensors.torch.load(content), {"packtune": json.dumps(about)})


def greedy_policy(content: bytes, env: Any) -> Act:
    """`env` may be a vector env; the policy takes the observation of one of its envs."""
    about, (observations, space) = _about(content), spaces_of(env)
    build, facts = _fused if about["engine"] == "fused" else _rllib, facts_of(observations, space)
    choose = build(about, safetensors.torch.load(content), facts, observations, space)

    @torch.no_grad()
    def act(observation: Any) -> Any:
        flat = np.asarray(gym.spaces.flatten(observations, observation), np.float32)
        action = choose(torch.from_numpy(flat)[None]).numpy()
        if isinstance(space, gym.spaces.Discrete):
            return int(action.item() + space.start)
        return action.reshape(space.shape).astype(space.dtype)

    return act


def film(content: bytes, envs: gym.vector.VectorEnv[Any, Any, Any]) -> bytes:
    """One greedy episode of a vector of one env with images, or its first MAX_FRAMES steps."""
    act, facts = greedy_policy(content, envs), facts_of(*spaces_of(envs))
    seen = envs.reset(seed=0)[0][0]
    frames, done = [frame_of(seen, facts)], False
    while not done and len(frames) < MAX_FRAMES:
        (seen,), _, (terminated,), (truncated,), _ = envs.step(np.array([act(seen)]))
        frames.append(frame_of(seen, facts))
        done = terminated or truncated
    return gif(frames)


def _fused(about: dict[str, Any], tensors: Tensors, facts: EnvFacts, *spaces: Any) -> Any:
    params, moments = about["params"], tensors.pop("observation_moments", None)
    distribution = distribution_for(spaces[1], torch.device("cpu"))
    if params["model"] == "mlp":
        net = plain_mlp(tensors, params["fcnet_activation"])
    else:
        module = ActorCritic(params, facts, Path()).eval()
        module.load_state_dict(tensors, strict=False)

        def net(seen: torch.Tensor, /) -> torch.Tensor:
            return module(seen, value=False)[0].T

    def choose(observations: torch.Tensor) -> torch.Tensor:
        if moments is not None:
            observations = normalisers.normalised_observations(moments[None], observations[None])[0]
        outputs = net(observations)[:, :, None]
        return distribution.for_env(distribution.sample(outputs, torch.zeros(())))

    return choose


def _rllib(about: dict[str, Any], tensors: Tensors, facts: EnvFacts, *spaces: Any) -> Any:
    from ray.rllib.utils.spaces.space_utils import unsquash_action

    from packtune.sweeps.engines.rllib.catalog import use_encoder
    from packtune.sweeps.engines.rllib.settings import algorithm_config

    config, flat = algorithm_config(about["algorithm"], about["params"]), flat_spaces(*spaces)
    if about["params"].get("model", "mlp") != "mlp":
        use_encoder(config, about["params"], facts, Path())
    module = config.get_rl_module_spec(spaces={"default_policy": flat}).build()
    module.load_state_dict(tensors, strict=False)

    def choose(observations: torch.Tensor) -> torch.Tensor:
        outputs = module.forward_inference({"obs": observations})
        if "actions" not in outputs:
            distribution = module.get_inference_action_dist_cls()
            greedy = distribution.from_logits(outputs["action_dist_inputs"]).to_deterministic()
            outputs["actions"] = greedy.sample()
        action = outputs["actions"][0].numpy()
        return torch.as_tensor(
            unsquash_action(action, flat[1]) if config.normalize_actions else action
        )

    return choose
