"""Plays a stored policy in an env."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from packtune.algorithms.registry import ALGORITHMS
from packtune.engines.registry import ENGINES
from packtune.envs.spaces import facts_of, spaces_of
from packtune.envs.videos import MAX_FRAMES, frame_of, gif
from packtune.store.policies import StoredPolicy


def policy_for_env(policy: StoredPolicy, env: Any) -> Callable[[Any], Any]:
    """The policy as a function from one env's observation to its greedy action.

    `env` may be a vector env.
    """
    observations, actions = spaces_of(env)
    params = ALGORITHMS[policy.algorithm](policy.params)
    choose = ENGINES[policy.engine].load_policy(params, policy.weights, observations, actions)

    def act(observation: Any) -> Any:
        action = choose(np.asarray(gym.spaces.flatten(observations, observation), np.float32))
        if isinstance(actions, gym.spaces.Discrete):
            return int(action.item() + actions.start)
        return action.reshape(actions.shape or ()).astype(actions.dtype)

    return act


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
