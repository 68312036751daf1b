"""Envs, a model and a trainer that provoke a card's faults, for gpu_check.py."""

from pathlib import Path

import torch
from torch import nn

from packtune.envs.builtin.classic_control import GpuCartPole


class Hoarder(GpuCartPole):
    """From its step `at` on, it holds `part` of the card. It takes that once, in one piece.

    With no card it only raises as torch would, the first time: the file `marker` records that.
    """

    def __init__(self, part: float, at: int, marker: str) -> None:
        super().__init__()
        self.part, self.steps_left, self.marker = part, at, Path(marker)

    def step(self, state, action, noise):
        self.steps_left -= 1
        if not self.steps_left and state.is_cuda:
            size = torch.cuda.get_device_properties(state.device).total_memory
            self.hoard = state.new_empty(int(self.part * size), dtype=torch.uint8)
        elif not self.steps_left and not self.marker.exists():
            self.marker.touch()
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().step(state, action, noise)


class OutOfBounds(GpuCartPole):
    """With `is_broken` it fails an assertion on the card, after which its process is useless."""

    def __init__(self, is_broken: bool) -> None:
        super().__init__()
        self.is_broken = is_broken

    def step(self, state, action, noise):
        rows = torch.arange(len(state), device=state.device) + self.is_broken
        return super().step(state[rows], action, noise)


class Unfilled(GpuCartPole):
    """Fails if torch fills the tensors that it has only been asked to allocate."""

    def step(self, state, action, noise):
        is_on = torch.are_deterministic_algorithms_enabled()
        assert not (is_on and torch.utils.deterministic.fill_uninitialized_memory), "it fills them"
        return super().step(state, action, noise)


def pooling(shape: tuple[int, ...]) -> nn.Module:
    """CUDA has no repeatable backward pass for this pooling."""
    return nn.Sequential(nn.Conv2d(shape[0], 4, 2), nn.AdaptiveAvgPool2d(3), nn.Flatten())


def hoard(params: dict, run) -> None:
    """A trainer that takes `part` of the card. With no card it raises as `Hoarder` does."""
    if run.device == "cuda":
        size = torch.cuda.get_device_properties(0).total_memory
        torch.empty(int(params["part"] * size), dtype=torch.uint8, device=run.device)
    elif not Path(params["marker"]).exists():
        Path(params["marker"]).touch()
        raise torch.OutOfMemoryError("CUDA out of memory")
    for steps in (1, 2):
        run.report(steps=steps, score=steps)
