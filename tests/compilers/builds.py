"""The other ways in which users' machines build the C kernels. `pytest --kernels` takes one."""

import contextlib
import os
import platform
import shutil
import sys
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest

from tests.compilers.emulation import CROSS_GCC, QEMU, Emulator

_BUILDING = "packtune.engines.fused.backends.c.building"
_PACKAGES = {
    "cc": "gcc",
    "clang": "clang",
    CROSS_GCC: "gcc-aarch64-linux-gnu and libc6-dev-arm64-cross",
    QEMU: "qemu-user",
}


class Build(NamedTuple):
    """A value of CC. For Arm, also qemu's name for a processor, and the features that it lists."""

    compiler: str
    cpu: str | None = None
    features: str = "fp asimd"

    def require_tools(self):
        if self.cpu and (sys.platform, platform.machine()) != ("linux", "x86_64"):
            pytest.skip("Arm is emulated only on Linux on x86-64")
        for program in [self.compiler.split()[0], *([CROSS_GCC, QEMU] if self.cpu else [])]:
            if not shutil.which(program):
                pytest.fail(f"there is no {program}: install {_PACKAGES[program]}", pytrace=False)

    @contextlib.contextmanager
    def compiling(self):
        """In this block, the kernels are compiled as on such a machine."""
        self.require_tools()
        arm = {
            "platform": SimpleNamespace(machine=lambda: "aarch64"),
            "processor": lambda field="": self.features if field == "flags" else self.cpu,
        }
        with (
            mock.patch.dict(os.environ, CC=self.compiler),
            mock.patch.multiple(_BUILDING, **arm) if self.cpu else contextlib.nullcontext(),
        ):
            yield

    @contextlib.contextmanager
    def in_use(self):
        """In this block, this process's stacks also compute with them."""
        with self.compiling(), contextlib.ExitStack() as emulation:
            if self.cpu:
                loader = SimpleNamespace(CDLL=emulation.enter_context(Emulator(self.cpu)).load)
                emulation.enter_context(mock.patch(f"{_BUILDING}.ctypes", loader))
            yield


_CROSS_CLANG = "clang --target=aarch64-linux-gnu"
# The Cortex-A72 has only what every aarch64 has, so any newer instruction is an error there.
BUILDS = {
    "clang": Build("clang"),
    "arm-gcc": Build(CROSS_GCC, "cortex-a72"),
    "arm-clang": Build(_CROSS_CLANG, "cortex-a72"),
    "arm-gcc-bf16": Build(CROSS_GCC, "max,sve=off", "fp asimd bf16"),
    "arm-clang-bf16": Build(_CROSS_CLANG, "max,sve=off", "fp asimd bf16"),
}
