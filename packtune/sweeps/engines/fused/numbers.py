"""The hyperparameters in which the runs of a stack may differ, as tensors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from packtune.search_spaces.parameters import SCHEDULES, Params


class Numbers(NamedTuple):
    """[runs, 1] each. A limit that is switched off is infinite."""

    lr: Tensor
    gamma: Tensor
    lambda_: Tensor
    clip_param: Tensor
    vf_clip_param: Tensor
    vf_loss_coeff: Tensor
    entropy_coeff: Tensor
    kl_target: Tensor
    grad_clip: Tensor

    def of(self, runs: slice) -> "Numbers":
        return Numbers(*(column[runs] for column in self))


def value_at(params: Params, name: str, steps: int) -> float:
    """A parameter's value once a run has taken `steps` steps."""
    value = math.inf if params[name] is None else params[name]
    if name in SCHEDULES and params[SCHEDULES[name][0]] == "linear":
        final, progress = params[SCHEDULES[name][1]], min(steps / params["schedule_steps"], 1)
        value += (final - value) * progress
    return float(value)


def numbers_at(runs: Sequence[tuple[Params, int]], device: torch.device) -> Numbers:
    """From each run's parameters and step count."""
    table = [
        [[value_at(params, name, steps)] for params, steps in runs] for name in Numbers._fields
    ]
    return Numbers(*torch.tensor(table, dtype=torch.float32, device=device))
