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

from tests.compilers import bochs
from tests.compilers.qemu import CROSS_GCC, QEMU, Emulator

_BUILDING = "packtune.engines.fused.backends.c.building"
_PACKAGES = {
    "cc": "gcc",
    "gcc": "gcc",
    "clang": "clang",
    CROSS_GCC: "gcc-aarch64-linux-gnu and libc6-dev-arm64-cross",
    QEMU: "qemu-user",
}


class Arm(NamedTuple):
    """qemu's name for a processor, and the features that it lists."""

    cpu: str
    features: str = "fp asimd"
    tools = CROSS_GCC, QEMU

    def pretences(self):
        return {
            "platform": SimpleNamespace(machine=lambda: "aarch64"),
            "processor": lambda field="": self.features if field == "flags" else self.cpu,
        }

    def loader(self, emulation):
        return emulation.enter_context(Emulator(self.cpu)).load


class Avx512(NamedTuple):
    """The compilers' name for a processor, which stands for `native`."""

    cpu: str
    tools = ("cc",)

    def pretences(self):
        return {"processor_flags": lambda bfloat16: [f"-march={self.cpu}"]}

    def loader(self, emulation):
        return bochs.load


class Build(NamedTuple):
    """A value of CC, and any processor that is emulated."""

    compiler: str
    emulated: Arm | Avx512 | None = None

    def require_tools(self):
        if self.emulated and (sys.platform, platform.machine()) != ("linux", "x86_64"):
            pytest.skip("other processors are emulated only on Linux on x86-64")
        for program in [self.compiler.split()[0], *(self.emulated.tools if self.emulated else [])]:
            if not shutil.which(program):
                pytest.fail(f"there is no {program}: install {_PACKAGES[program]}", pytrace=False)

    @contextlib.contextmanager
    def compiling(self):
        """In this block, the kernels are compiled as on such a machine."""
        self.require_tools()
        with mock.patch.dict(os.environ, CC=self.compiler), contextlib.ExitStack() as pretence:
            if self.emulated:
                pretence.enter_context(mock.patch.multiple(_BUILDING, **self.emulated.pretences()))
            yield

    @contextlib.contextmanager
    def in_use(self):
        """In this block, this process's stacks also compute with them."""
        with self.compiling(), contextlib.ExitStack() as emulation:
            if self.emulated:
                loader = SimpleNamespace(CDLL=self.emulated.loader(emulation))
                emulation.enter_context(mock.patch(f"{_BUILDING}.ctypes", loader))
            yield


_CROSS_CLANG = "clang --target=aarch64-linux-gnu"
# The Cortex-A72 has only what every aarch64 has, so any newer instruction is an error there.
_ARM, _ARM_BF16 = Arm("cortex-a72"), Arm("max,sve=off", "fp asimd bf16")
_AVX512, _AVX512_BF16 = Avx512("skylake-avx512"), Avx512("sapphirerapids")
BUILDS = {
    "clang": Build("clang"),
    "arm-gcc": Build(CROSS_GCC, _ARM),
    "arm-clang": Build(_CROSS_CLANG, _ARM),
    "arm-gcc-bf16": Build(CROSS_GCC, _ARM_BF16),
    "arm-clang-bf16": Build(_CROSS_CLANG, _ARM_BF16),
    "avx512-gcc": Build("gcc", _AVX512),
    "avx512-clang": Build("clang", _AVX512),
    "avx512-gcc-bf16": Build("gcc", _AVX512_BF16),
    "avx512-clang-bf16": Build("clang", _AVX512_BF16),
}
