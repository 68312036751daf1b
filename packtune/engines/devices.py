"""Makes a process compute on the GPU share that Ray granted it, and on no more."""

import os
import re
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from packtune.engines.precision import allow_tf32
from packtune.engines.process_facts import process_facts, takes_gpu_path
from packtune.envs import granted_gpu
from packtune.envs.granted_gpu import DeviceError
from packtune.resources.bundles import CUDA_CONTEXT, ONE, memory_cap
from packtune.resources.feasibility import mode_fault

_NOT_REPEATABLE = r"(\S+) does not have a deterministic implementation"

# The operations of the current trial for which a GPU has no repeatable kernel.
_unrepeatable: set[str] = set()
_show_warning = warnings.showwarning


@dataclass(frozen=True)
class ProcessDevice:
    """The device on which this process computes, once `set_up_device` has prepared it."""

    device: torch.device
    on_gpu_path: bool
    """Whether it runs a GPU's code. PACKTUNE_GPU_PATH=1 makes a CPU do so, for tests."""

    def confirm(self, tensor: torch.Tensor) -> None:
        """Raise DeviceError unless the tensor lies on this device."""
        if tensor.device != self.device:
            raise DeviceError(f"reserved {self.device}, but the weights are on {tensor.device}")

    def facts(self, role: str) -> dict[str, Any]:
        """This process's entry in `runs.actors`: where it runs, and the memory that it has used."""
        return (
            process_facts(role)
            | {
                "device": str(self.device),
                "card": torch.cuda.get_device_name(self.device) if self.on_gpu else None,
                "card_uuid": self._card_uuid() if self.on_gpu else None,
                "peak_gpu_memory": torch.cuda.max_memory_reserved() if self.on_gpu else None,
            }
            | ({"unrepeatable": sorted(_unrepeatable)} if _unrepeatable else {})
        )

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def _card_uuid(self) -> str:
        """The card's UUID as NVML writes it. CUDA and NVML may number the cards differently."""
        return f"GPU-{torch.cuda.get_device_properties(self.device).uuid}"


def _note_if_unrepeatable(message: Any, *place: Any, **more: Any) -> None:
    if found := re.match(_NOT_REPEATABLE, str(message)):
        _unrepeatable.add(found[1])
    else:
        _show_warning(message, *place, **more)


def set_up_device(share: int, simulated: bool, *modes: str) -> ProcessDevice:
    """Prepare this process for a trial: repeatable arithmetic, and a cap on its card's memory.

    `share` is in units of 1 / ONE. `modes` are the precisions in which it will compute.
    """
    granted_gpu.set_simulated(simulated)
    if share and not granted_gpu.granted_ids():
        raise DeviceError(f"a share of {share / ONE:g} was reserved, but Ray granted no GPU")
    device, capability = granted_gpu.granted_device(), None
    # One thread, because the order of a parallel sum follows the thread count.
    torch.set_num_threads(1)
    _unrepeatable.clear()
    if device.type == "cuda":
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        # Some ordinary layers have no such kernel. They train all the same, and that is recorded.
        torch.use_deterministic_algorithms(True, warn_only=True)
        warnings.filterwarnings("always", _NOT_REPEATABLE)
        warnings.showwarning = _note_if_unrepeatable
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
    return ProcessDevice(device, takes_gpu_path(device.type == "cuda"))


def memory_fraction(share: int, card_memory: int) -> float:
    """The part of a card that torch may allocate: the share, less the CUDA context."""
    cap = memory_cap(share, card_memory)
    if cap <= 0:
        raise torch.OutOfMemoryError(
            f"a share of {share / ONE:g} leaves nothing beside {CUDA_CONTEXT} bytes of CUDA context"
        )
    return cap / card_memory
