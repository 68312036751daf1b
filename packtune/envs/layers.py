"""An env as its layers: the wrappers from the outside in, and then the env itself."""

from typing import Any

import gymnasium as gym

from packtune.errors import place_of_definition


def layers_of(env: Any) -> list[Any]:
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper | gym.vector.VectorWrapper):
        layers.append(layers[-1].env)
    return layers


def place_of_method(env: Any, name: str) -> str:
    """Where the outermost layer that is not one of Gymnasium's wrappers defines this method."""
    *wrappers, base = layers_of(env)
    methods = (getattr(type(layer), name) for layer in wrappers)
    own = (each for each in methods if not each.__module__.startswith(("gymnasium.", "packtune.")))
    return place_of_definition(next(own, getattr(type(base), name)))
