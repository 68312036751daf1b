"""Identifies the package versions, hardware and user code that produced a result."""

import hashlib
import platform
from functools import cache
from importlib import metadata
from pathlib import Path

import packtune
from packtune.user_code import code_file


@cache
def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("ray", "torch", "gymnasium", "numpy")}
    return {"packtune": packtune.__version__, "python": platform.python_version(), **libraries}


@cache
def processor(field: str = "model name") -> str:
    """A field of /proc/cpuinfo, or the machine's architecture where there is no such field."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith(field))
    return next(names, platform.machine())


def code_hash(reference: str, folder: Path) -> str | None:
    """A short hash of the user's file that a reference names, or None if it names no file."""
    path = code_file(reference, folder)
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12] if path else None
