"""Loads a stored policy as a function from observation to action, for `load_policy`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from packtune.analysis.display import printable
from packtune.engines.base import LoadedPolicy
from packtune.engines.registry import ENGINES
from packtune.envs.failures import EnvMistake
from packtune.envs.spaces.actions import ActionDecoder
from packtune.envs.spaces.masks import MASK, mask_reader, write_mask
from packtune.errors import BadInput, describe_error
from packtune.hyperparameters.parameter import MODEL_PREFIX
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.store.runs.policies import StoredPolicy
from packtune.sweeps.resume.consent import code_in_settings
from packtune.user_code import reference_to


def loaded_policy(
    policy: StoredPolicy, observations: gym.Space[Any], actions: gym.Space[Any]
) -> LoadedPolicy:
    """Build a stored policy's net. Of the code that it names, only `own_model` is imported."""
    # RLlib imports the classes that some settings name. None of those bears on the actions.
    settings = {
        name: value
        for name, value in policy.params.items()
        if name == "model" or name.startswith(MODEL_PREFIX) or not code_in_settings(value)
    }
    params = ALGORITHMS[policy.algorithm](settings)
    try:
        return ENGINES[policy.engine].load_policy(params, policy.weights, observations, actions)
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(
            "the policy does not fit this env and model: building its net raised "
            + describe_error(error)
        ) from error


def with_named_model(policy: StoredPolicy, model: str | Callable[..., Any] | None) -> StoredPolicy:
    """Put the caller's `model` in place of the untrusted code that a policy file names."""
    if not policy.own_model:
        if model is not None:
            raise BadInput("this policy has a built-in model, so it takes no model=")
        return policy
    if model is None:
        raise BadInput(
            f"the policy's model is code, {printable(policy.own_model)}, which runs only if you "
            f"name it. Pass its class as model=, or if you trust it, model={policy.own_model!r}"
        )
    reference = model if isinstance(model, str) else reference_to(model)
    return replace(policy, params=policy.params | {"model": reference})


class Policy:
    """A trained policy. Call it with one env's observation to get its greedy action."""

    def __init__(
        self, stored: StoredPolicy, observations: gym.Space[Any], actions: gym.Space[Any]
    ) -> None:
        self._policy = loaded_policy(stored, observations, actions)
        self._observations, self._decoder = observations, ActionDecoder(actions)
        self._is_discrete = isinstance(actions, gym.spaces.Discrete)

    def reset(self) -> None:
        """Call this as an episode begins. A policy with an LSTM then forgets the last one."""
        self._policy.reset()

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """The greedy action. If it trained with masks, pass one here or in a Dict observation."""
        info = {name: each.copy() for name, each in self._policy.info_defaults.items()}
        if MASK in info:
            own = mask_reader(None, "observation")(observation, {})
            if (mask := own if action_mask is None else action_mask) is None:
                raise BadInput("this policy was trained with masks: call it with action_mask=...")
            try:
                write_mask(mask, info[MASK])
            except EnvMistake as mistake:
                raise BadInput(str(mistake)) from None
        elif action_mask is not None:
            raise BadInput("this policy was trained without action_mask, so it takes no mask")
        flat = np.array(gym.spaces.flatten(self._observations, observation), np.float32)
        (action,) = self._decoder.each(self._policy.act(flat, info)[None])
        return int(action) if self._is_discrete else action
