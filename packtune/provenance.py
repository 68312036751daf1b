"""The versions, hardware and code on which a result rests."""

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
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith(field))
    return next(names, platform.machine())


def code_hash(reference: str, folder: Path) -> str | None:
    path = code_file(reference, folder)
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12] if path else None
