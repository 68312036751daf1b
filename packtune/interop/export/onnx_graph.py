"""Writes a policy as an ONNX graph, traced from the code with which `load_policy` acts."""

import contextlib
import logging
import math
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from packtune.engines.base import LoadedPolicy
from packtune.envs.spaces.actions import choices_of, holds_whole_numbers, leaves

_OPSET = 18


class _Graph(torch.nn.Module):
    """A policy as the module that is traced: (observation, masks, memory) to (action, memory)."""

    def __init__(self, policy: LoadedPolicy, actions: gym.Space[Any]) -> None:
        super().__init__()
        self._policy, self._leaves = policy, [leaf for _, leaf in leaves(actions)]
        self._choices, self.memory = len(choices_of(actions)), policy.carried_memory()
        self._ends = [_ends_of(leaf) for leaf in self._leaves]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        observation, *others = inputs
        names = list(self._policy.info_defaults)
        info = dict(zip(names, others, strict=False))
        given = zip(self.memory, others[len(names) :], strict=True)
        memory = {name: each.clone() for name, each in given}
        flat = self._policy.act_on_tensors(observation.reshape(1, -1).float(), info, memory)
        return *self._decoded(flat.reshape(1, -1)), *memory.values()

    def _decoded(self, flat: Tensor) -> Iterator[Tensor]:
        """Split a flat action into the space's parts as `ActionDecoder` does: int64 or float32."""
        first = {False: 0, True: self._choices}
        for leaf, (low, high) in zip(self._leaves, self._ends, strict=True):
            is_box, size = isinstance(leaf, gym.spaces.Box), math.prod(leaf.shape)
            part = flat[:, first[is_box] : first[is_box] + size].reshape(1, *leaf.shape)
            first[is_box] += size
            if not is_box:
                yield part.long() + low.long()
            else:
                part = part.clamp(low, high)
                yield part.round().long() if holds_whole_numbers(leaf) else part


def _ends_of(leaf: Any) -> tuple[Tensor, Tensor]:
    is_box = isinstance(leaf, gym.spaces.Box)
    ends = (leaf.low, leaf.high) if is_box else (getattr(leaf, "start", 0),) * 2
    low, high = (torch.tensor(np.array(each, np.float32)) for each in ends)
    return low, high


def _blank_observation(space: gym.Space[Any]) -> Tensor:
    if not isinstance(space, gym.spaces.Box):
        return torch.zeros(1, gym.spaces.flatdim(space))
    return torch.zeros(1, *space.shape, dtype=torch.uint8 if space.dtype == np.uint8 else None)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence torch's exporter, which warns of optional libraries and of its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def as_onnx(policy: LoadedPolicy, observations: gym.Space[Any], actions: gym.Space[Any]) -> bytes:
    """Trace a policy into an ONNX file. docs/reference/commands.md names its inputs and outputs."""
    graph = _Graph(policy, actions).eval()
    memories = [f"memory.{name}" for name in graph.memory] if len(graph.memory) > 1 else ["memory"]
    inputs = {"observation": _blank_observation(observations)}
    inputs |= {name: torch.tensor(each)[None] for name, each in policy.info_defaults.items()}
    inputs |= dict(zip(memories, map(torch.tensor, graph.memory.values()), strict=False))
    outputs = [".".join(map(str, ("action", *path))) for path, _ in leaves(actions)]
    outputs += [f"next_{name}" for name in memories if name in inputs]
    with _quietly(), torch.no_grad():
        program = torch.onnx.export(
            graph,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model: Any = program.model_proto
    # These hold stack traces, with the paths of this machine.
    for part in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.input):
        del part.metadata_props[:]
    return bytes(model.SerializeToString())
