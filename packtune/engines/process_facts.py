"""Facts about a trial's process: its node, GPU and memory. It imports no torch, to start fast."""

import os
import platform
import sys
from typing import Any

import psutil

from packtune import ray_compat

GPU_PATH = "PACKTUNE_GPU_PATH"
"""Set to 1, this variable makes a CPU run the code of a GPU. It is for tests and benchmarks."""


def takes_gpu_path(has_gpu: bool) -> bool:
    """Whether to run the code that is written for a GPU, which GPU_PATH forces on a CPU."""
    return has_gpu or os.environ.get(GPU_PATH) == "1"


def process_facts(role: str) -> dict[str, Any]:
    """Describe this process for the `actors` column. A caller on a GPU overwrites the device."""
    import ray

    ids = ray_compat.granted_gpu_ids()
    return {
        "role": role,
        "node": ray.get_runtime_context().get_node_id()
        if ray.is_initialized()
        else platform.node(),
        "host": platform.node(),
        "pid": os.getpid(),
        "gpu_ids": ids,
        "cards": ray_compat.held_gpu_positions() if ids else [],
        "device": "cpu",
        "card": None,
        "card_uuid": None,
        "peak_gpu_memory": None,
        "host_memory": psutil.Process().memory_info().rss,
    }


def is_poisoned() -> bool:
    """Whether a CUDA error, such as a failed assertion, has left this process unable to compute."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
