"""Queries this machine's NVIDIA cards through NVML. Only reads: no device setting is changed.

Any NVML call can fail, as under MIG, vGPU or WSL. That leaves one fact unknown.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import pynvml

from packtune.resources.machines.cuda_numbering import uuids_by_number


@dataclass(frozen=True)
class Card:
    """One GPU or MIG instance. `memory` is in bytes, and `exclusive` refers to its compute mode.

    A fact that the driver does not give is None.
    """

    memory: int | None
    capability: float | None
    exclusive: bool


class _Handles(NamedTuple):
    """NVML's handle of a card, and that of the MIG instance on it which CUDA would use."""

    card: Any
    instance: Any = None


def visible_cards() -> list[Card]:
    """The cards that CUDA will find here; none without a driver."""
    on_bus, listed = _on_bus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [_describe(_with_first_instance(card)) for card in on_bus]
    cards = []
    for card_id in listed.split(","):
        if not (candidates := _candidates(card_id.strip(), on_bus)):
            break  # As in CUDA, the list ends at the first id that names no card.
        cards.append(weakest([_describe(each) for each in candidates]))
    return cards


def weakest(cards: Sequence[Card]) -> Card:
    """What can be relied on, whichever of these cards a process gets."""
    return Card(
        memory=min((card.memory for card in cards if card.memory), default=None),
        capability=min((card.capability for card in cards if card.capability), default=None),
        exclusive=any(card.exclusive for card in cards),
    )


def first_product_name() -> str | None:
    """The name of the first card on the bus, whether or not it is visible."""
    on_bus = _on_bus()
    return _ask(pynvml.nvmlDeviceGetName, on_bus[0]) if on_bus else None


def card_load(card_id: str) -> float | None:
    """A card's utilisation: the fraction of NVML's last sample in which any process ran a kernel.

    `card_id` is a UUID or CUDA's number. None where the card does not report it, as under MIG, or
    is not in this machine.
    """
    candidates = _candidates(card_id, _on_bus())
    if len(candidates) != 1 or candidates[0].instance is not None:
        return None
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, candidates[0].card)
    return None if rates is None else rates.gpu / 100


def mps_runs() -> bool:
    """Whether an NVIDIA MPS daemon is running. CUDA processes join it by themselves."""
    names = (process.info["name"] or "" for process in psutil.process_iter(["name"]))
    return any(name.startswith("nvidia-cuda-mps") for name in names)


def _ask(query: Callable[..., Any], *arguments: Any, unsupported: Any = None) -> Any:
    """NVML's answer; `unsupported` if the card has no such fact, and None on any other failure."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        return unsupported if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED else None
    except UnicodeDecodeError:  # nvidia-ml-py decodes whatever bytes the driver gives as a name.
        return None


def _on_bus() -> list[Any]:
    """The handles of the cards that can be used, in NVML's order, which is that of the PCI bus."""
    try:
        pynvml.nvmlInit()
        indices = range(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return []
    handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in indices]
    return [handle for handle in handles if handle is not None and not _is_lost(handle)]


def _is_lost(card: Any) -> bool:
    try:
        pynvml.nvmlDeviceGetMemoryInfo(card)
    except pynvml.NVMLError as error:
        return bool(error.value == pynvml.NVML_ERROR_GPU_IS_LOST)
    return False


def _instances(card: Any) -> list[Any]:
    """The handles of a card's MIG instances; none where MIG is off."""
    modes = _ask(pynvml.nvmlDeviceGetMigMode, card)
    if not modes or modes[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return []
    slots = range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0)
    handles = [_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot) for slot in slots]
    return [handle for handle in handles if handle is not None]


def _with_first_instance(card: Any) -> _Handles:
    return _Handles(card, next(iter(_instances(card)), None))


def _candidates(card_id: str, on_bus: list[Any]) -> list[_Handles]:
    """What an entry of CUDA_VISIBLE_DEVICES names: one device, none, or all that it may mean."""
    if not card_id.isdecimal():
        return _by_uuid(card_id, on_bus)
    if (number := int(card_id)) >= len(on_bus):
        return []
    # By default CUDA puts the fastest card first, and only equal cards keep the bus's order.
    products = {_ask(pynvml.nvmlDeviceGetName, card) for card in on_bus}
    if len(products) == 1 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return [_with_first_instance(on_bus[number])]
    uuids = uuids_by_number()
    meant = _by_uuid(uuids[number], on_bus) if number < len(uuids) else []
    return meant or [_with_first_instance(card) for card in on_bus]


def _by_uuid(start: str, on_bus: list[Any]) -> list[_Handles]:
    """CUDA takes any start of a UUID that fits one device alone."""

    def fits(handle: Any) -> bool:
        return (_ask(pynvml.nvmlDeviceGetUUID, handle) or "").startswith(start)

    if start.startswith("MIG-GPU-"):
        # The older form, MIG-GPU-<card>/<GPU instance>/<compute instance>, which NVML resolves.
        instance = _ask(pynvml.nvmlDeviceGetHandleByUUID, start)
        cards = _by_uuid(start.removeprefix("MIG-").partition("/")[0], on_bus)
        found = [_Handles(each.card, instance) for each in cards if instance is not None]
    elif start.startswith("MIG-"):
        found = [_Handles(card, each) for card in on_bus for each in _instances(card) if fits(each)]
    else:
        found = [_with_first_instance(card) for card in on_bus if start and fits(card)]
    return found if len(found) == 1 else []


def _describe(handles: _Handles) -> Card:
    # A card with unified memory reports none of its own, and computes in the host's.
    memory = _ask(
        pynvml.nvmlDeviceGetMemoryInfo,
        handles.card if handles.instance is None else handles.instance,
        unsupported=psutil.virtual_memory(),
    )
    version = _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handles.card)
    mode = _ask(pynvml.nvmlDeviceGetComputeMode, handles.card)
    return Card(
        memory=None if memory is None else memory.total,
        capability=None if version is None else version[0] + version[1] / 10,
        exclusive=mode not in (None, pynvml.NVML_COMPUTEMODE_DEFAULT),
    )
