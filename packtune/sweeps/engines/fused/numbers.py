"""The hyperparameters in which the runs of a stack may differ, as tensors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.search_spaces.parameters import SCHEDULES
from packtune.sweeps.engines.fused.lanes import Lane
from packtune.sweeps.engines.fused.transfers import to_device


class Numbers(NamedTuple):
    """[runs, 1] each. A limit that is switched off is infinite."""

    lr: Tensor
    value_lr: Tensor
    aux_lr: Tensor
    adam_epsilon: Tensor
    weight_decay: Tensor
    gamma: Tensor
    lambda_: Tensor
    clip_param: Tensor
    vf_clip_param: Tensor
    vf_loss_coeff: Tensor
    entropy_coeff: Tensor
    kl_target: Tensor
    grad_clip: Tensor
    normalized_reward_limit: Tensor
    reward_scale: Tensor


def value_at(lane: Lane, name: str) -> float:
    """A parameter's value for a run's next iteration."""
    params = lane.run.config.params
    if name in ("value_lr", "aux_lr") and params.get("optimizers") != "separate":
        name = "lr"
    if name == "gamma":
        return lane.experience.gamma
    value = math.inf if params[name] is None else params[name]
    schedule = params[SCHEDULES[name][0]] if name in SCHEDULES else "none"
    if schedule == "linear":
        final, progress = params[SCHEDULES[name][1]], min(lane.steps / params["schedule_steps"], 1)
        value += (final - value) * progress
    elif schedule == "exponential":
        value *= params["lr_decay"] ** lane.iterations
    return float(value)


def numbers_of(lanes: Sequence[Lane], device: torch.device) -> Numbers:
    table = [[[value_at(lane, name)] for lane in lanes] for name in Numbers._fields]
    with np.errstate(over="ignore"):
        return Numbers(*to_device(np.array(table, np.float32), device))
