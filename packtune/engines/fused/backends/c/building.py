"""Compiles the kernel once for each machine and kind of net, and keeps it on disk."""

import ctypes
import hashlib
import os
import platform
import subprocess
import tempfile
from pathlib import Path

from packtune.engines.compilers import Compiler, NoCompiler
from packtune.engines.fused.backends.c.structs import SOURCE, declare_functions
from packtune.process_state import cache_folder
from packtune.provenance.versions import processor

_HERE = Path(__file__).parent
FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC"]


def processor_flags(bfloat16: bool) -> list[str]:
    """The flags that let a kernel use this processor's vector instructions.

    Every 64-bit Arm has NEON, and compilers there differ on how to say `native`, if they can.
    Intel's and Apple's products of bfloat16 have half of float32's rate, and so are not used.
    """
    if platform.machine() == "x86_64":
        is_intels = processor("vendor_id") == "GenuineIntel"
        return ["-march=native", *(["-U__AVX512BF16__"] if bfloat16 and is_intels else [])]
    has_bfdot = platform.machine() == "aarch64" and "bf16" in processor("flags").split()
    is_apples = "CPU implementer 0x61" in processor()
    return ["-march=armv8.2-a+bf16"] if bfloat16 and has_bfdot and not is_apples else []


def build_command(compiler: Compiler, bfloat16: bool, sparse: bool) -> list[str]:
    switches = [f"-DBFLOAT16={bfloat16:d}", f"-DSPARSE={sparse:d}"]
    return [*compiler.command, *processor_flags(bfloat16), *FLAGS, *switches]


def load_kernel(
    name: str, compiler: Compiler, bfloat16: bool = False, sparse: bool = False
) -> ctypes.CDLL:
    """Load NAME.c, and build it first if the cache lacks it. Raises NoCompiler if it cannot."""
    command = build_command(compiler, bfloat16, sparse)
    # Nodes with different processors may share a home folder.
    identity = command, compiler.version, processor(), processor("flags"), SOURCE
    library = (
        cache_folder() / f"{name}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.so"
    )
    try:
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
                draft = Path(scratch, library.name)
                command += [str(_HERE / f"{name}.c"), "-o", str(draft), "-lm"]
                subprocess.run(command, check=True, capture_output=True, text=True)
                os.replace(draft, library)
        kernel = ctypes.CDLL(str(library))
    except subprocess.CalledProcessError as error:
        raise NoCompiler(f"the C compiler failed: {error.stderr.strip()[:200]}") from error
    except OSError as error:
        raise NoCompiler(f"the kernel cannot be kept in {library.parent}: {error}") from error
    declare_functions(kernel)
    return kernel
