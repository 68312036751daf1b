"""The form that gymnax's and Brax's envs are both given."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
from jax import Array


class Transition(NamedTuple):
    """One env's step. `final` is the observation that it led to, before any reset."""

    state: Any
    observation: Any
    final: Any
    reward: Array
    terminated: Array
    truncated: Array
    info: Mapping[str, Any]


class JaxEnv(ABC):
    """One env as two pure functions. Its state is any pytree of arrays."""

    resets_itself: ClassVar[bool]
    """Whether `step` begins the next episode. If not, its caller does that with `reset`."""
    has_own_step = False
    """Whether a user's code lies between the library's `final` observation and `observation`."""
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    time_limit: int | None

    @abstractmethod
    def reset(self, key: Array) -> tuple[Any, Any]:
        """Returns a new episode's state and observation."""

    @abstractmethod
    def step(self, key: Array, state: Any, action: Any) -> Transition: ...
