"""Makes a process compute on the GPU share that Ray granted it, and on no more."""

import os
import re
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.deterministic

from packtune.engines.precision import allow_tf32
from packtune.engines.process_facts import process_facts, takes_gpu_path
from packtune.envs import granted_gpu
from packtune.envs.granted_gpu import DeviceError
from packtune.hyperparameters.values import format_size
from packtune.jax_process import started_jax
from packtune.resources.bundles import CUDA_CONTEXT, ONE, memory_cap
from packtune.resources.feasibility import mode_fault
from packtune.resources.jax_share import jax_is_limited, jax_memory, jax_repeats, limit_jax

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
    share: int = 0

    def confirm(self, tensor: torch.Tensor) -> None:
        """Raise DeviceError unless the tensor lies on this device. Called once envs are built."""
        if tensor.device != self.device:
            raise DeviceError(f"reserved {self.device}, but the weights are on {tensor.device}")
        if self.on_gpu:
            self.cap_torch()

    def cap_torch(self) -> None:
        """Let torch allocate the share, less what JAX may if it has started on the card by now."""
        card_memory = torch.cuda.get_device_properties(self.device).total_memory
        for_jax = (jax_memory() or {}).get("bytes_limit", 0)
        fraction = memory_fraction(self.share, card_memory, for_jax)
        torch.cuda.set_per_process_memory_fraction(fraction)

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
            | (self._jax_facts() if self.on_gpu and started_jax() else {})
            | ({"unrepeatable": sorted(_unrepeatable)} if _unrepeatable else {})
        )

    def _jax_facts(self) -> dict[str, Any]:
        if (memory := jax_memory()) is None:
            return {"jax": "cpu"}
        self.cap_torch()  # An env may first use JAX at any step.
        if not jax_repeats():
            _unrepeatable.add("JAX under these XLA_FLAGS")
        peak = memory.get("peak_pool_bytes", 0)
        both = torch.cuda.max_memory_reserved() + peak
        return {"jax": "gpu", "peak_jax_memory": peak, "peak_gpu_memory": both}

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
    process = ProcessDevice(device, takes_gpu_path(device.type == "cuda"), share)
    if not jax_is_limited():  # A trial's main process has done that earlier.
        limit_jax(share if process.on_gpu else 0)
    # One thread, because the order of a parallel sum follows the thread count.
    torch.set_num_threads(1)
    # Deterministic mode would fill each new tensor with NaN, at the price of a kernel. RLlib turns
    # that mode on for a CPU too.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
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
        process.cap_torch()
    for mode in modes:
        if fault := mode_fault(mode, device.type == "cuda", capability):
            raise DeviceError(fault)
    return process


def memory_fraction(share: int, card_memory: int, for_jax: int = 0) -> float:
    """The part of a card that torch may allocate: the share, less the CUDA context and JAX's."""
    cap = memory_cap(share, card_memory)
    if cap <= 0:
        raise torch.OutOfMemoryError(
            f"a share of {share / ONE:g} leaves nothing beside {CUDA_CONTEXT} bytes of CUDA context"
        )
    if for_jax >= cap:
        raise DeviceError(
            f"JAX may take {format_size(for_jax)} of the card, and the whole share has "
            f"{format_size(cap)}: the env's code must not set XLA's memory fraction, and on "
            "RLlib's remote runners it must not compute with JAX as it is imported"
        )
    return (cap - for_jax) / card_memory
