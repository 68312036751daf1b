"""Compiles the kernel once for each machine and kind of net, and keeps it on disk."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from packtune.engines.compilers import Compiler, NoCompiler
from packtune.engines.fused.backends.c.structs import SOURCE, declare_functions
from packtune.process_state import cache_folder
from packtune.provenance.versions import processor

_HERE = Path(__file__).parent
FLAGS = ["-O3", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC"]


def load_kernel(
    name: str, compiler: Compiler, bfloat16: bool = False, sparse: bool = False
) -> ctypes.CDLL:
    """Load NAME.c, and build it first if the cache lacks it. Raises NoCompiler if it cannot."""
    command = [*compiler.command, *FLAGS, f"-DBFLOAT16={bfloat16:d}", f"-DSPARSE={sparse:d}"]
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
