"""A Gymnasium env that uses JAX inside, for gpu_check.py."""

from pathlib import Path

import jax
import jax.numpy as jnp
import ray
from gymnasium.envs.classic_control import CartPoleEnv

from packtune.resources.machines.cards import visible_cards, weakest

_hoards = []


class JaxHoarder(CartPoleEnv):
    """Where JAX has a card, it takes `part` of it at the first step, once in each process.

    With a `marker` it has JAX run out of host memory instead, in the first trial: that file then
    records it.
    """

    def __init__(self, part: float, marker: str | None) -> None:
        super().__init__()
        self.part, self.marker = part, marker and Path(marker)

    def step(self, action):
        if jax.default_backend() == "gpu" and not _hoards:
            size = int(self.part * weakest(visible_cards()).memory)
            _hoards.append(jnp.zeros((size >> 20, 2**20), jnp.uint8).block_until_ready())
        elif self.marker and ray.is_initialized() and not self.marker.exists():
            self.marker.touch()
            jnp.zeros((2**30, 2**28)).block_until_ready()
        return super().step(int(jnp.asarray(action)))
