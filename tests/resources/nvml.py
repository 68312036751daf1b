"""A stand-in for the NVIDIA driver, under the calls of nvidia-ml-py."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

from packtune.hyperparameters.values import GIB


@dataclass
class Device:
    """A card or a MIG instance. `fails` maps calls, without `nvmlDevice`, to their errors."""

    uuid: str
    name: str = "NVIDIA A100-SXM4-80GB"
    memory: int = 80 * GIB
    capability: tuple = (8, 0)
    mode: int = pynvml.NVML_COMPUTEMODE_DEFAULT
    load: int = 50
    instances: list = field(default_factory=list)
    fails: dict = field(default_factory=dict)


def instance(uuid, memory):
    """A MIG instance leaves most questions to its card."""
    refused = ("GetCudaComputeCapability", "GetComputeMode", "GetUtilizationRates")
    return Device(
        uuid, memory=memory, fails=dict.fromkeys(refused, pynvml.NVML_ERROR_INVALID_ARGUMENT)
    )


def _mig_mode(device):
    if not device.instances:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return [pynvml.NVML_DEVICE_MIG_ENABLE] * 2


def _found(devices):
    if not devices:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return devices[0]


QUESTIONS = {
    "GetName": lambda device: device.name,
    "GetUUID": lambda device: device.uuid,
    "GetMemoryInfo": lambda device: SimpleNamespace(total=device.memory),
    "GetCudaComputeCapability": lambda device: device.capability,
    "GetComputeMode": lambda device: device.mode,
    "GetUtilizationRates": lambda device: SimpleNamespace(gpu=device.load),
    "GetMigMode": _mig_mode,
    "GetMaxMigDeviceCount": lambda device: 7,
    "GetMigDeviceHandleByIndex": lambda device, index: _found(device.instances[index:]),
}


def install(monkeypatch, devices, library=pynvml):
    """Make `library` answer for these cards, which are in NVML's order."""

    def checked(call, device):
        if isinstance(failure := device.fails.get(call), int):
            raise pynvml.NVMLError(failure)
        if failure:
            raise failure
        return device

    calls = {
        call: lambda device, *more, call=call: QUESTIONS[call](checked(call, device), *more)
        for call in QUESTIONS
    }
    everything = [each for device in devices for each in (device, *device.instances)]
    calls |= {
        "GetCount": lambda: len(devices),
        "GetHandleByIndex": lambda index: checked("GetHandleByIndex", _found(devices[index:])),
        "GetHandleByUUID": lambda uuid: _found([each for each in everything if each.uuid == uuid]),
    }
    for call, answer in calls.items():
        monkeypatch.setattr(library, f"nvmlDevice{call}", answer)
    for call in ("nvmlInit", "nvmlShutdown"):
        monkeypatch.setattr(library, call, lambda: None)
