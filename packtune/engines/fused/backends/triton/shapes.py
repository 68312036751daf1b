"""Which nets the kernels take, and how one is described to them. Imports no Triton."""

import torch

from packtune.engines.fused.nets.mlp import StackedMlp

CHUNK = 128
"""The samples that go through the net at a time."""
# A program is one multiprocessor of the card. Beyond this, the matrix libraries are the better use.
MAX_WIDTH, MAX_FEATURES = 256, 1024
BLOCKS = (16, 64)
"""The samples that a forward pass alone takes at a time: for acting, and for a whole batch."""
LAUNCH = {
    "num_warps": 4,
    "num_stages": 1,
    # Left to itself, the assembler would rather spill than use all registers, or fewer.
    "maxnreg": 255,
    "ptx_options": "--register-usage-level=2",
}
"""Fixed, since a choice by timing could change a run's bits from one launch to the next."""
NO_WGMMA = "DISABLE_MMA_V3"
"""Set to 1, this variable has Triton compile for Hopper with Ampere's matrix instructions."""
PRODUCTS = {"fp32": "tf32x3", "tf32": "tf32", "bf16-mixed": "bf16", "bf16": "bf16"}
"""How each precision multiplies. 'tf32x3' has float32's accuracy, from three TF32 products."""


def net_table(net: StackedMlp) -> list[int]:
    """A net's layout, with the entries that layers.py names, and then five for each layer."""
    layers, free = net.split(torch.empty(1, net.size), 0)
    entries, row = [], 0
    for weight, bias in layers:
        _, units, inputs = weight.shape
        entries += [inputs, units, weight.storage_offset(), bias.storage_offset(), row]
        row += inputs
    sizes = [len(layers), net.towers, net.outputs, net.free_outputs, net.size // net.towers]
    return [int(each) for each in (*sizes, free.storage_offset(), scratch_rows(net), *entries)]


def scratch_rows(net: StackedMlp) -> int:
    """One for each input and each unit of a tower."""
    layers = net.split(torch.empty(1, net.size), 0)[0]
    return layers[0][0].shape[2] + sum(weight.shape[1] for weight, _ in layers)
