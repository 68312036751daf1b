"""Acts for a whole stack in one call of the kernel a step. acting.h is the other side."""

import ctypes
import functools

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.backends.base import ActingBatch, ActingInputs
from packtune.engines.fused.backends.c.structs import ActingStruct, NetStruct, address


def acting_batch(
    kernel: ctypes.CDLL, net: NetStruct, scratch: Tensor, inputs: ActingInputs
) -> ActingBatch:
    (runs, envs, features), steps = inputs.seen.shape, inputs.noise.shape[1]
    entries = net.choices + net.axes
    written = {
        "observations": torch.empty(runs, steps + 1, envs, features),
        "outputs": torch.empty(runs, net.outputs + net.free_outputs, steps, envs),
        "actions": torch.empty(runs, entries, steps, envs),
        "env_actions": torch.empty(runs, envs, entries),
    }
    floats = written | {
        "weights": inputs.weights,
        "noise": inputs.noise.contiguous(),
        "bounds": torch.tensor(np.array(inputs.axes), dtype=torch.float32),
        "seen": inputs.seen,
    }
    struct = ActingStruct(
        runs,
        envs,
        steps,
        mask=None if inputs.mask is None else address(inputs.mask, torch.bool),
        moments=None if inputs.moments is None else address(inputs.moments, torch.float64),
        **{name: address(each) for name, each in floats.items()},
    )
    struct.kept_alive = floats, inputs
    act = functools.partial(kernel.act, ctypes.byref(net), address(scratch), ctypes.byref(struct))
    return ActingBatch(act, **written)
