"""Reads an env's action mask, from whichever of the three usual places has it.

A mask has a flag for each option of each choice, one choice after another. Non-zero is legal.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from packtune.envs.failures import EnvMistake
from packtune.envs.wrappers import layers_of
from packtune.hyperparameters.env_facts import MaskSource

MASK = "action_mask"
"""The key in an observation or in `info`, and the name under which a policy gets the mask."""
MaskReader = Callable[[Any, Mapping[str, Any]], Any]
"""(observation, info) -> the mask as the env gives it, or None."""


def mask_reader(env: Any, source: MaskSource | None) -> MaskReader:
    """A function that fetches this env's action mask from `source` after each step."""
    if source == "observation":
        return lambda observation, info: (
            observation.get(MASK) if isinstance(observation, dict) else None
        )
    if source == "action_masks()":
        methods = (getattr(layer, "action_masks", None) for layer in layers_of(env))
        method: Any = next(filter(callable, methods), lambda: None)
        return lambda observation, info: method()
    return lambda observation, info: info.get(MASK)


def write_mask(mask: Any, out: np.ndarray) -> None:
    """Write a mask into `out`, [..., options]. It may also come as a part for each choice."""
    if mask is None:
        out.fill(True)
        return
    if type(mask) is not np.ndarray or mask.shape != out.shape:
        parts = mask if isinstance(mask, tuple | list) and out.ndim == 1 else [mask]
        mask = np.concatenate([np.ravel(part) for part in parts])
        if mask.size != out.size:
            raise EnvMistake(
                f"the env gave an action mask of {mask.size} flags; it should have {out.size}, "
                "one for each option of each choice"
            )
        mask = mask.reshape(out.shape)
    out[...] = mask
