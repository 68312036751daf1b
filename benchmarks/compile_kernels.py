"""Compiles the Triton kernels for an A100 and an H100, and prints what they would use there.

It needs no GPU. A net's shape is an argument of the kernels, so these are all the forms that exist.
It exits 1 if one needs more shared memory than its card has, if the reference sweep's spill, or if
a form that must do without Hopper's matrix instructions has them.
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

from packtune.engines.fused.backends.triton import binding, layers, ppo, reductions, shapes
from packtune.engines.fused.nets.mlp import ACTIVATIONS

# The bytes of shared memory that a program may have, by compute capability.
SHARED_MEMORY = {80: 166_912, 90: 232_448}
# Each compute capability, and whether Triton may use Hopper's matrix instructions.
TARGETS = [(80, True), (90, True), (90, False)]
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


def usage(
    kernel: triton.JITFunction, constants: dict, floats: str, capability: int, wgmma: bool
) -> list[int]:
    """A thread's registers and spilled bytes, the program's shared bytes, and its `wgmma`s."""
    constants = constants | ({"WGMMA": wgmma} if "WGMMA" in kernel.arg_names else {})
    signature = {
        name: "i32" if name.islower() else "*i32" if name in ("Net", "Order") else f"*{floats}"
        for name in kernel.arg_names
    } | dict.fromkeys(constants, "constexpr")
    pointers = [index for index, kind in enumerate(signature.values()) if kind.startswith("*")]
    aligned = {(index,): [["tt.divisibility", 16]] for index in pointers}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    with binding.form(wgmma):
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), shapes.LAUNCH)
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name]
        text = subprocess.check_output(command, text=True)
    counts = [int(re.search(rf"{name}:(\d+)", text)[1]) for name in ("REG", "STACK")]
    return [*counts, compiled.metadata.shared, compiled.asm["ptx"].count("wgmma.mma_async")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", action="store_true", help="only the reference sweep's forms")
    only_reference, rows, faults = parser.parse_args().reference, [], []
    for (kernel, constants, floats), (capability, wgmma) in itertools.product(forms(), TARGETS):
        is_reference = all(REFERENCE.get(name, each) == each for name, each in constants.items())
        if (is_reference or not only_reference) and (wgmma or "WGMMA" in kernel.arg_names):
            name = " ".join(map(str, [kernel.__name__, *constants.values(), floats]))
            target = f"sm_{capability}{'' if wgmma else ' without wgmma'}"
            _, spilled, shared, uses = used = usage(kernel, constants, floats, capability, wgmma)
            rows.append([name, target, *map(str, used)])
            if shared > SHARED_MEMORY[capability] or (is_reference and spilled):
                faults.append(f"{name} does not fit {target}")
            if uses and not wgmma:
                faults.append(f"{name} has wgmma in {target}")
    print(f"Triton {triton.__version__}")
    print_table(["kernel", "target", "registers", "spilled bytes", "shared bytes", "wgmma"], rows)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
