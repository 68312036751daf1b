"""The kernel's structs and function signatures. A test compares the fields with the C source."""

import ctypes
from ctypes import POINTER, c_float, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

MAX_LAYERS = 65


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class NetStruct(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "layers towers outputs free_outputs tower_size free_at"),
        *_fields(c_int64, "choices axes masked"),
        ("options", POINTER(c_int64)),
        ("width", c_int64 * (MAX_LAYERS + 1)),
        *_fields(c_int64 * MAX_LAYERS, "weight_at bias_at"),
    )


class NumbersStruct(ctypes.Structure):
    """Each field is the parameter of that name."""

    _fields_ = (
        *_fields(c_float, "lr adam_epsilon weight_decay grad_clip"),
        *_fields(c_float, "clip_param vf_clip_param vf_change_limit vf_loss_coeff"),
        *_fields(c_float, "entropy_coeff kl_coeff"),
    )


class BatchStruct(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "observations table"), ("columns", c_int64))


class AdamStruct(ctypes.Structure):
    _fields_ = _fields(c_void_p, "mean square weight1 weight2")


class ActingStruct(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "runs envs steps"),
        *_fields(c_void_p, "weights noise bounds seen mask moments"),
        *_fields(c_void_p, "observations outputs actions env_actions"),
    )


class TrainedStruct(ctypes.Structure):
    """Each field is the entry of the state with that name, after a net's prefix."""

    _fields_ = _fields(c_void_p, "weights target mean square weight1 weight2")


class ReplayNumbersStruct(ctypes.Structure):
    """Each field is the parameter of that name, where the algorithm has it."""

    _fields_ = (
        *_fields(c_float, "lr actor_lr critic_lr alpha_lr adam_epsilon grad_clip tau"),
        *_fields(c_float, "target_entropy target_noise target_noise_clip"),
    )


class RoundStruct(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "algorithm tune_alpha double_q dueling huber moves_targets"),
        *_fields(c_int64, "runs updates size columns noises"),
        *_fields(POINTER(NetStruct), "policy_net critic_net"),
        *_fields(TrainedStruct, "policy critics alpha"),
        *_fields(c_void_p, "observations table noise spans drawn learning moves_actor numbers"),
        *_fields(c_void_p, "scratch gradient statistics"),
    )


class CollectingStruct(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "algorithm clip_rewards runs envs steps noises capacity rows columns"),
        ("net", POINTER(NetStruct)),
        *_fields(c_void_p, "weights bounds gamma reward_scale seen final mask outcomes slots"),
        *_fields(c_void_p, "noise stored done acted_on actions env_actions"),
        *_fields(c_void_p, "observations table scratch"),
    )


def address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    assert tensor.is_contiguous()
    assert tensor.dtype == dtype
    return tensor.data_ptr()


def _declare_ppo(kernel: ctypes.CDLL) -> None:
    net, array, count = POINTER(NetStruct), c_void_p, c_int64
    kernel.scratch_bytes.argtypes, kernel.scratch_bytes.restype = [net], c_int64
    kernel.evaluate.argtypes = [net, array, array, count, count, count, count, array, count, array]
    kernel.descend.argtypes = [
        *(net, array, array, POINTER(BatchStruct), array, count, POINTER(NumbersStruct)),
        *(array, array, count, POINTER(AdamStruct)),
    ]
    kernel.act.argtypes = [net, array, POINTER(ActingStruct), count]
    kernel.accumulate.argtypes = [array, array, array, count, count, count, count]
    for function in (kernel.evaluate, kernel.descend, kernel.act, kernel.accumulate):
        function.restype = None


def _declare_replay(kernel: ctypes.CDLL) -> None:
    kernel.round_scratch_bytes.argtypes = kernel.take_round.argtypes = [POINTER(RoundStruct)]
    kernel.work_bytes.argtypes = [POINTER(NetStruct)]
    kernel.explore.argtypes = [POINTER(CollectingStruct), c_int64]
    kernel.store.argtypes = [POINTER(CollectingStruct)]
    kernel.round_scratch_bytes.restype = kernel.work_bytes.restype = c_int64
    kernel.take_round.restype = kernel.explore.restype = kernel.store.restype = None


DECLARATIONS = {"ppo": _declare_ppo, "replay": _declare_replay}
"""What gives each kernel's functions their types."""
