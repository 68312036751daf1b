"""Tensors at fixed addresses, through which CUDA graphs get their inputs and hand on results."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from packtune.engines.fused.device.transfers import upload

Tree = TypeVar("Tree")


class Held:
    """Keeps a tree of tensors for each name. They are made once, and then only overwritten.

    A recorded function may `put` too, since its first call is not recorded.
    """

    def __init__(self) -> None:
        self.trees: dict[Hashable, Any] = {}

    def __getitem__(self, name: Hashable) -> Any:
        return self.trees[name]

    def put(self, name: Hashable, tensors: Tree) -> Tree:
        """Copy tensors to their place, and return those that lie there."""
        if name in self.trees:
            copy_all(tensors, into=self.trees[name])
        else:
            self.trees[name] = cloned(tensors)
        return self.trees[name]

    def upload(self, name: Hashable, array: np.ndarray, device: torch.device) -> Tensor:
        """As `put`, for an array of the host's. It does not wait for the device."""
        if name not in self.trees:
            self.trees[name] = torch.empty_like(torch.from_numpy(array), device=device)
        return upload(array, into=self.trees[name])


def cloned(tensors: Tree) -> Tree:
    return tree_map_only(Tensor, torch.clone, tensors)


def copy_all(tensors: Any, into: Any) -> None:
    """Copy one tree of tensors into another. Those of one dtype take one kernel together."""
    groups: dict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for target, source in zip(tree_leaves(into), tree_leaves(tensors), strict=True):
        # One tensor of another layout would make torch copy its whole group one by one.
        groups[source.dtype, source.stride() == target.stride()].append((target, source))
    for (target, source), *others in groups.values():
        if others:
            targets, sources = zip((target, source), *others, strict=True)
            torch._foreach_copy_(targets, sources)
        else:
            target.copy_(source)
