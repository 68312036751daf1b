"""Compiles the Triton kernels for an A100 and an H100, and prints what they would use there.

It needs no GPU. A net's shape is an argument of the kernels, so these are all the forms that exist.
It exits 1 if one needs more shared memory than its card has, or if the reference sweep's spill.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator

os.environ["TRITON_INTERPRET"] = "0"

import triton
from timing import print_table
from triton.backends.compiler import GPUTarget

from packtune.engines.fused.backends.triton import layers, ppo, reductions, shapes
from packtune.engines.fused.nets.mlp import ACTIVATIONS

# The bytes of shared memory that a program may have, by compute capability.
SHARED_MEMORY = {80: 166_912, 90: 232_448}
REFERENCE = {"ACTIVATION": "tanh", "PRECISION": "tf32x3", "IS_GAUSSIAN": False}


def forms() -> Iterator[tuple[triton.JITFunction, dict, str]]:
    """Each kernel with its constants, and the type of its floats."""
    for activation, precision in itertools.product(ACTIVATIONS, ["tf32x3", "tf32", "bf16"]):
        net = {"ACTIVATION": activation, "PRECISION": precision}
        yield from ((ppo.descend, net | {"IS_GAUSSIAN": each}, "fp32") for each in (False, True))
        yield from ((layers.evaluate, net | {"SAMPLES": each}, "fp32") for each in shapes.BLOCKS)
    for floats in ("fp32", "fp64"):
        yield reductions.sum_rows, {}, floats
        yield from ((reductions.accumulate, {"BACKWARDS": each}, floats) for each in (False, True))


def usage(kernel: triton.JITFunction, constants: dict, floats: str, capability: int) -> list[int]:
    """A thread's registers and spilled bytes, and the program's shared bytes."""
    signature = {
        name: "i32" if name.islower() else "*i32" if name in ("Net", "Order") else f"*{floats}"
        for name in kernel.arg_names
    } | dict.fromkeys(constants, "constexpr")
    pointers = [index for index, kind in enumerate(signature.values()) if kind.startswith("*")]
    aligned = {(index,): [["tt.divisibility", 16]] for index in pointers}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), shapes.LAUNCH)
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name]
        text = subprocess.check_output(command, text=True)
    counts = [int(re.search(rf"{name}:(\d+)", text)[1]) for name in ("REG", "STACK")]
    return [*counts, compiled.metadata.shared]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", action="store_true", help="only the reference sweep's forms")
    only_reference, rows, faults = parser.parse_args().reference, [], []
    for (kernel, constants, floats), capability in itertools.product(forms(), SHARED_MEMORY):
        is_reference = all(REFERENCE.get(name, each) == each for name, each in constants.items())
        if is_reference or not only_reference:
            name = " ".join(map(str, [kernel.__name__, *constants.values(), floats]))
            registers, spilled, shared = usage(kernel, constants, floats, capability)
            rows.append([name, f"sm_{capability}", str(registers), str(spilled), str(shared)])
            if shared > SHARED_MEMORY[capability] or (is_reference and spilled):
                faults.append(f"{name} does not fit sm_{capability}")
    print(f"Triton {triton.__version__}")
    print_table(["kernel", "target", "registers", "spilled bytes", "shared bytes"], rows)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
