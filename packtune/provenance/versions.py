"""Identifies the package versions, hardware and user code that produced a result."""

import platform
import re
import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

import packtune
from packtune.user_code import code_file, file_hash

ARITHMETIC = 4
"""The revision of packtune's own arithmetic. Raise it with any change to the bits of any run."""
_CPU_INFO, _SYSCTL = Path("/proc/cpuinfo"), "/usr/sbin/sysctl"
# What Arm, POWER and RISC-V have for x86's fields. An Arm `model name`, if any, is too vague.
_OFF_X86 = {
    "model name": ("CPU implementer", "CPU part", "CPU variant", "cpu", "uarch"),
    "flags": ("Features", "isa"),
}


@cache
def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("ray", "torch", "gymnasium", "numpy")}
    return {"packtune": packtune.__version__, "python": platform.python_version(), **libraries}


@cache
def processor(field: str = "model name") -> str:
    """Describe this machine's CPU for a run's record, by a field of x86's /proc/cpuinfo.

    On another architecture it gives that one's name and its corresponding fields, for each kind of
    core, since one chip may have several.
    """
    pairs = _facts_of_a_mac() if sys.platform == "darwin" else _facts_in_proc()
    stand_ins = sorted({f"{key} {value}" for key, value in pairs if key in _OFF_X86.get(field, ())})
    if stand_ins:
        return ", ".join([platform.machine(), *stand_ins])
    return next((value for key, value in pairs if key.startswith(field)), platform.machine())


def _facts_in_proc() -> list[tuple[str, str]]:
    lines = _CPU_INFO.read_text().splitlines() if _CPU_INFO.exists() else []
    return [(key.strip(), value.strip()) for key, _, value in (x.partition(":") for x in lines)]


def _facts_of_a_mac() -> list[tuple[str, str]]:
    """Its chip and that one's features, named as on Linux: FEAT_BF16 becomes bf16."""
    asking = [_SYSCTL, "machdep.cpu.brand_string", "hw.optional"]
    answer = subprocess.run(asking, capture_output=True, text=True).stdout
    names = re.findall(r"(?m)^machdep\.cpu\.brand_string: (.+)", answer)
    features = re.findall(r"(?m)^hw\.optional\.(?:arm\.)?(?:FEAT_)?(\w+): 1$", answer)
    return [*(("model name", name) for name in names), ("flags", " ".join(features).lower())]


def code_hash(reference: str, folder: Path) -> str | None:
    """A short hash of the user's file that a reference names, or None if it names no file."""
    path = code_file(reference, folder)
    return file_hash(path) if path else None
