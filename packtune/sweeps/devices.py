"""Makes a process compute on the GPU share that Ray granted it, and on no more."""

import os
import platform
from dataclasses import dataclass
from typing import Any

import psutil
import ray
import torch

from packtune.resources.bundles import CUDA_CONTEXT, ONE
from packtune.resources.feasibility import mode_fault
from packtune.resources.sizing import memory_cap

DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16-mixed": torch.bfloat16,
    "fp16-mixed": torch.float16,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
# Whether this process's GPUs exist in Ray's books alone. An env's constructor asks, too.
_simulated = False


class DeviceError(RuntimeError):
    """The process cannot compute where, or how, its config says."""


def granted_ids() -> list[int | str]:
    """The cards that Ray assigned to this process, as the node names them."""
    in_worker = ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE
    ids = ray.get_runtime_context().get_accelerator_ids()["GPU"] if in_worker else []
    return [int(card) if card.isdigit() else card for card in ids]


def granted_device(required: bool = False) -> torch.device:
    """Ray hides the other cards from a process, so its own is cuda:0 whatever its index."""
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


@dataclass(frozen=True)
class Claim:
    """The device of a process that has been set up to repeat itself within its share."""

    device: torch.device

    def confirm(self, tensor: torch.Tensor) -> None:
        if tensor.device != self.device:
            raise DeviceError(f"reserved {self.device}, but the weights are on {tensor.device}")

    def facts(self, role: str) -> dict[str, Any]:
        """Where this process sits. `cards` are positions in Ray's list of the node's GPUs."""
        node, cards = platform.node(), []
        if ray.is_initialized():
            context = ray.get_runtime_context()
            node = context.get_node_id()
            held = context.worker.core_worker.resource_ids() if granted_ids() else {}
            cards = sorted({i for name in held if name.startswith("GPU") for i, _ in held[name]})
        return {
            "role": role,
            "node": node,
            "host": platform.node(),
            "pid": os.getpid(),
            "gpu_ids": granted_ids(),
            "cards": cards,
            "device": str(self.device),
            "card": torch.cuda.get_device_name(self.device) if self.on_gpu else None,
            "peak_gpu_memory": torch.cuda.max_memory_reserved() if self.on_gpu else None,
            "host_memory": psutil.Process().memory_info().rss,
        }

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"


def claim(share: int, simulated: bool, *modes: str) -> Claim:
    """Set this process up for a trial. `share` is in units of 1 / ONE; `modes` are precisions."""
    global _simulated
    _simulated = simulated
    if share and not granted_ids():
        raise DeviceError(f"a share of {share / ONE:g} was reserved, but Ray granted no GPU")
    device, capability = granted_device(), None
    # One thread, because the order of a parallel sum follows the thread count.
    torch.set_num_threads(1)
    if device.type == "cuda":
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
        allow_tf32(*modes)
        card = torch.cuda.get_device_properties(device)
        capability = card.major + card.minor / 10
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(memory_fraction(share, card.total_memory))
    for mode in modes:
        if fault := mode_fault(mode, device.type == "cuda", capability):
            raise DeviceError(fault)
    return Claim(device)


def allow_tf32(*modes: str) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = "tf32" in modes


def memory_fraction(share: int, card_memory: int) -> float:
    """The part of a card that torch may allocate: the share, less the CUDA context."""
    cap = memory_cap(share, card_memory)
    if cap <= 0:
        raise torch.OutOfMemoryError(
            f"a share of {share / ONE:g} leaves nothing beside {CUDA_CONTEXT} bytes of CUDA context"
        )
    return cap / card_memory


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
