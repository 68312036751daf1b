"""An env as its layers: the wrappers from the outside in, and then the env itself."""

from typing import Any

import gymnasium as gym


def layers_of(env: Any) -> list[Any]:
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper | gym.vector.VectorWrapper):
        layers.append(layers[-1].env)
    return layers
