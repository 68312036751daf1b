"""Moves data between host and device, and times phases, without making the host wait."""

import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device without waiting. On the CPU, the tensor shares its memory."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor if device.type == "cpu" else tensor.to(device)


def upload(array: np.ndarray, into: Tensor) -> Tensor:
    """Copy an array into a tensor of the device's, without waiting. Returns that tensor."""
    tensor = torch.from_numpy(array)
    return into.copy_(tensor.pin_memory() if into.is_cuda else tensor, non_blocking=True)


class Download:
    """Starts copying tensors to the host. `wait` waits for that copy, and not for later work."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._done = torch.cuda.Event() if tensors[0].is_cuda else None
        if self._done is not None:
            self._done.record()

    def wait(self) -> list[np.ndarray]:
        if self._done is not None:
            self._done.synchronize()
        return [copy.numpy() for copy in self._copies]


def to_host(*tensors: Tensor) -> list[np.ndarray]:
    """Copy tensors into numpy arrays, waiting for the device only once for all of them."""
    return Download(*tensors).wait()


class PhaseClock:
    """Times the phases of an iteration.

    A GPU lags behind the host, so there the marks are CUDA events in its stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[tuple[str, Any]] = []
        self._measured: dict[str, float] = defaultdict(float)
        self.ended("")

    def ended(self, phase: str) -> None:
        """Mark the end of `phase`, which began at the previous mark."""
        mark = torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter()
        if not isinstance(mark, float):
            mark.record()
        self._marks.append((phase, mark))

    def add(self, phase: str, seconds: float) -> None:
        """Count time that the host has measured itself, within another phase."""
        self._measured[phase] += seconds

    def seconds(self) -> dict[str, float]:
        """The history's `PHASE_seconds`. Call this once the device has finished the iteration."""
        spans: dict[str, float] = defaultdict(float)
        for (_, start), (phase, end) in pairwise(self._marks):
            spans[phase] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
        return {f"{phase}_seconds": span for phase, span in (spans | self._measured).items()}
