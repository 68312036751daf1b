"""Plays a stored policy in an env."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from packtune.algorithms.registry import ALGORITHMS
from packtune.engines.registry import ENGINES
from packtune.envs.spaces import facts_of, spaces_of
from packtune.envs.videos import MAX_FRAMES, frame_of, gif
from packtune.errors import BadInput, describe_error
from packtune.store.policies import StoredPolicy


def policy_for_env(policy: StoredPolicy, env: Any) -> Callable[[Any], Any]:
    """The policy as a function from one env's observation to its greedy action.

    `env` may be a vector env.
    """
    observations, actions = spaces_of(env)
    params = ALGORITHMS[policy.algorithm](policy.params)
    try:
        choose = ENGINES[policy.engine].load_policy(params, policy.weights, observations, actions)
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(
            "the policy does not fit this env and model: building its net raised "
            + describe_error(error)
        ) from error

    def act(observation: Any) -> Any:
        action = choose(np.asarray(gym.spaces.flatten(observations, observation), np.float32))
        if isinstance(actions, gym.spaces.Discrete):
            action = action + actions.start
        return _in_form_of(actions, action)

    return act


def _in_form_of(space: gym.Space[Any], action: Any) -> Any:
    """An action with the structure, shapes and dtypes of a space."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _in_form_of(part, action[key]) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(map(_in_form_of, space, action))
    if isinstance(space, gym.spaces.Discrete):
        return int(action.item())
    return np.array(action, space.dtype).reshape(space.shape or ())


def film(policy: StoredPolicy, envs: gym.vector.VectorEnv[Any, Any, Any]) -> bytes:
    """Record one greedy episode as a GIF, of at most MAX_FRAMES frames. `envs` holds one env."""
    act, facts = policy_for_env(policy, envs), facts_of(*spaces_of(envs))
    seen = envs.reset(seed=0)[0][0]
    frames, done = [frame_of(seen, facts)], False
    while not done and len(frames) < MAX_FRAMES:
        (seen,), _, (terminated,), (truncated,), _ = envs.step(np.array([act(seen)]))
        frames.append(frame_of(seen, facts))
        done = terminated or truncated
    return gif(frames)
