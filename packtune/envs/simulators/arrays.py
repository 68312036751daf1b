"""Turns a simulator's arrays into flat tensors and back, without copying any to the host."""

import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import Tensor

from packtune.envs.failures import EnvMistake
from packtune.envs.simulators.groups import (
    CRITIC,
    POLICY,
    critic_space,
    has_policy_group,
    is_on_device,
)
from packtune.envs.spaces.actions import (
    Path,
    as_keys,
    axes_of,
    by_parts,
    choices_of,
    holds_whole_numbers,
    leaves,
    part_at,
)
from packtune.errors import short_repr

LARGEST_ACTION = 1000.0
"""The limit on an unbounded axis. A diverging run could otherwise break its neighbours' physics."""


def as_tensor(array: Any) -> Tensor:
    """A tensor that shares a device array's memory. Anything else is copied."""
    if isinstance(array, Tensor):
        return array.detach()
    return torch.from_dlpack(array) if is_on_device(array) else torch.tensor(array)


def maker_of_arrays(like: Any) -> Callable[[Tensor], Any]:
    """A function that hands a tensor to the library of the array `like`, on that array's device.

    A library that has no `from_dlpack` gets the tensor itself.
    """
    device, home = as_tensor(like).device, type(like).__module__
    modules = [sys.modules.get(name) for name in (home.partition(".")[0], home)]
    if hasattr(like, "__array_namespace__"):
        modules.insert(0, like.__array_namespace__())
    found = (each.from_dlpack for each in modules if each and hasattr(each, "from_dlpack"))
    convert = None if isinstance(like, Tensor) else next(found, None)
    return lambda tensor: convert(tensor.to(device).contiguous()) if convert else tensor.to(device)


def one_for_each(values: Any, name: str, count: int) -> Tensor:
    """A step's rewards or flags, as a flat tensor."""
    if (tensor := as_tensor(values)).numel() != count:
        raise EnvMistake(
            f"step returned {tensor.numel()} values as its {name}; it should return one for each "
            f"of its {count} envs"
        )
    return tensor.reshape(count)


class Observations:
    """Flattens the observations of all envs into new rows, in the order of Gymnasium's `flatten`.

    The critic's group comes last if it is wanted, and else is left out.
    """

    def __init__(
        self, space: Any, count: int, with_critic: bool, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._count, self._dtype, self._device = count, dtype, device
        self._leaves = list(leaves(space))
        if has_policy_group(space):
            own = [each for each in self._leaves if each[0][0] != CRITIC]
            critic = critic_space(space) if with_critic else None
            self._leaves = own + ([] if critic is None else list(leaves(critic, (CRITIC,))))
        self._sizes = [gym.spaces.flatdim(leaf) for _, leaf in self._leaves]
        self._is_one_group = has_policy_group(space) and all(
            p[0] == POLICY for p, _ in self._leaves
        )

    def parts(self, observation: Any, what: str = "an observation") -> list[Tensor]:
        """Its arrays, as tensors that the simulator may yet overwrite."""
        if self._is_one_group and hasattr(observation, "__dlpack__") and len(self._leaves) == 1:
            observation = {POLICY: observation}
        return [self._part(observation, path, leaf, what) for path, leaf in self._leaves]

    def _part(self, observation: Any, path: Path, leaf: Any, what: str) -> Tensor:
        try:
            part = as_tensor(part_at(observation, path))
        except (LookupError, TypeError, ValueError, RuntimeError):
            raise EnvMistake(
                f"the env gave {what} with no array{as_keys(path)} for all its envs, as "
                f"single_observation_space declares; it was {short_repr(observation)}"
            ) from None
        shape = self._count, *leaf.shape
        if [n for n in part.shape if n != 1] != [n for n in shape if n != 1]:
            raise EnvMistake(
                f"the env gave {what}{as_keys(path)} of the shape {tuple(part.shape)}; it should "
                f"have the shape {shape}, as num_envs and single_observation_space declare"
            )
        return part

    def rows(self, parts: list[Tensor]) -> Tensor:
        pairs = zip(parts, self._leaves, strict=True)
        return torch.cat([self._flat(part, leaf) for part, (_, leaf) in pairs], dim=1)

    def _flat(self, part: Tensor, leaf: Any) -> Tensor:
        part = part.to(self._device).reshape(self._count, -1)
        if isinstance(leaf, Discrete | MultiDiscrete):
            sizes = np.ravel(leaf.n if isinstance(leaf, Discrete) else leaf.nvec).tolist()
            ranges = zip(part.split(1, 1), np.ravel(leaf.start).tolist(), sizes, strict=True)
            hot = [x == torch.arange(first, first + n, device=x.device) for x, first, n in ranges]
            part = torch.cat(hot, dim=1)
        return part.to(self._dtype)

    def last_rows(self, finals: list[Tensor], firsts: list[Tensor], before: Tensor) -> Tensor:
        """Flatten the last observations of episodes, given the next ones' first.

        An array that both share has been overwritten by the reset. Its columns come from `before`.
        """
        parts = zip(finals, firsts, self._leaves, before.split(self._sizes, 1), strict=True)
        columns = [
            earlier if final.data_ptr() == first.data_ptr() != 0 else self._flat(final, leaf)
            for final, first, (_, leaf), earlier in parts
        ]
        return torch.cat(columns, dim=1)


class Actions:
    """Turns flat actions [envs, entries] into a simulator's. See envs/spaces/actions.py."""

    def __init__(self, space: gym.Space[Any], device: torch.device, columns: bool = False) -> None:
        """With `columns`, a Discrete's actions are [envs, 1], as Isaac Lab has them."""
        self._of_discrete = (1,) if columns else ()
        self._space, self._choices, axes = space, choices_of(space), axes_of(space)
        low = [0] * len(self._choices) + [-LARGEST_ACTION if np.isinf(x) else x for x in axes.low]
        high = [n - 1.0 for n in self._choices]
        high += [LARGEST_ACTION if np.isinf(x) else x for x in axes.high]
        self._low, self._high = (
            torch.tensor(each, dtype=torch.float32, device=device) for each in (low, high)
        )

    def decoded(self, flat: Tensor, make: Callable[[Tensor], Any]) -> Any:
        """The result shares no memory with `flat`. NaN becomes 0, or the bound nearest to that."""
        within = flat.float().nan_to_num().clamp(self._low, self._high)

        def of_leaf(space: Any, entries: slice) -> Any:
            shape = self._of_discrete if isinstance(space, Discrete) else space.shape
            part = within[:, entries].reshape(len(flat), *shape)
            if isinstance(space, Box):
                return make(part.round().long() if holds_whole_numbers(space) else part)
            start = getattr(space, "start", 0)
            return make(
                part.long() + part.new_tensor(start).long() if np.any(start) else part.long()
            )

        return by_parts(self._space, of_leaf)
