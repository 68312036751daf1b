"""Queries this machine's NVIDIA cards through NVML. Only reads: no device setting is changed."""

import os
from dataclasses import dataclass
from typing import Any

import psutil
import pynvml


@dataclass(frozen=True)
class Card:
    """One GPU. `memory` is in bytes, and `exclusive` refers to its compute mode."""

    name: str
    memory: int
    capability: float
    exclusive: bool


def _handle(card_id: str) -> Any:
    if card_id.isdigit():
        return pynvml.nvmlDeviceGetHandleByIndex(int(card_id))
    return pynvml.nvmlDeviceGetHandleByUUID(card_id)


def visible_cards() -> list[Card]:
    """The cards that Ray will find here; none without a driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    count, listed = pynvml.nvmlDeviceGetCount(), os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = [str(index) for index in range(count)] if listed is None else listed.split(",")
    cards = []
    for card_id in ids:
        try:
            handle = _handle(card_id.strip())
        except pynvml.NVMLError:
            break  # As in CUDA, the list ends at the first id that names no card.
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        cards.append(
            Card(
                name=pynvml.nvmlDeviceGetName(handle),
                memory=pynvml.nvmlDeviceGetMemoryInfo(handle).total,
                capability=major + minor / 10,
                exclusive=pynvml.nvmlDeviceGetComputeMode(handle) != 0,
            )
        )
    return cards


def card_load(card_id: str) -> float | None:
    """A card's utilisation: the fraction of NVML's last sample in which any process ran a kernel.

    None where the card does not report it, as under MIG.
    """
    try:
        pynvml.nvmlInit()
        return float(pynvml.nvmlDeviceGetUtilizationRates(_handle(card_id)).gpu) / 100
    except pynvml.NVMLError:
        return None


def mps_runs() -> bool:
    """Whether an NVIDIA MPS daemon is running. CUDA processes join it by themselves."""
    names = (process.info["name"] or "" for process in psutil.process_iter(["name"]))
    return any(name.startswith("nvidia-cuda-mps") for name in names)
