"""Finds the GPU that Ray has granted this process. Torch envs and engines both compute on it."""

import os

import torch

from packtune import ray_compat

# Whether this process's GPUs are logical ones, which Ray reserves while the CPU computes. It is
# global because `gymnasium.make` may build an env anywhere in the process.
_simulated = False


class DeviceError(RuntimeError):
    """The process cannot compute where, or how, its config says."""


def set_simulated(simulated: bool) -> None:
    """Say whether the GPUs that Ray grants this process come from `--simulate-gpus`."""
    global _simulated
    _simulated = simulated


def granted_ids() -> list[int | str]:
    return ray_compat.granted_gpu_ids()


def granted_device(required: bool = False) -> torch.device:
    """The device to compute on. With `required`, a process that holds no share is an error.

    Ray hides the other cards from a process, so its own is cuda:0 whatever its index.
    """
    ids = granted_ids()
    if not ids and required:
        raise DeviceError(
            "this env needs a GPU, and this process holds no GPU share: set "
            "num_gpus_per_env_runner above 0 for remote env runners, or num_gpus above 0 where "
            "num_env_runners is 0"
        )
    if not ids or _simulated:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise DeviceError(
            f"Ray granted GPU {ids[0]}, but torch {torch.__version__} finds no CUDA device here; "
            "install a CUDA build of torch, or set num_gpus to 0"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if visible != [str(card) for card in ids]:
        raise DeviceError(f"Ray granted GPUs {ids}, but CUDA_VISIBLE_DEVICES is {visible}")
    return torch.device("cuda", 0)
