"""Stands in for `ctypes.CDLL` on a library that was built for aarch64: qemu runs its functions."""

import contextlib
import os
import struct
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from tests.compilers.libraries import EmulatedLibrary

CROSS_GCC, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
_ARM_LIBRARIES = "/usr/aarch64-linux-gnu"
_CALL, _RESULT = struct.Struct("32s8q"), struct.Struct("q")
# This process's memory may grow by so much before it meets an address that qemu uses.
_ROOM = 16 * 2**30


def _mapped(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    # No argument points into a stack or what the system keeps beside it.
    return [each for each, line in zip(ranges, lines, strict=True) if not _is_systems(line)]


def _is_systems(line):
    return line.endswith("]") and not line.endswith("[heap]")


def _is_apart(pid):
    ours, theirs = _mapped("self"), _mapped(pid)
    return all(b + _ROOM < c or d + _ROOM < a for a, b in ours for c, d in theirs)


class Emulator(contextlib.ExitStack):
    """An Arm processor of qemu's, with a process for each library that it has loaded."""

    def __init__(self, cpu):
        super().__init__()
        folder = self.enter_context(tempfile.TemporaryDirectory())
        caller, source = Path(folder, "caller"), Path(__file__).with_name("caller.c")
        subprocess.run([CROSS_GCC, "-O2", "-rdynamic", source, "-o", caller], check=True)
        self._command, self._processes = [QEMU, "-cpu", cpu, "-L", _ARM_LIBRARIES, caller], {}
        self._memory = os.open("/proc/self/mem", os.O_RDWR)
        self.callback(os.close, self._memory)

    def load(self, library):
        if library not in self._processes:
            self._processes[library] = self.enter_context(self._start(library))
        return EmulatedLibrary(partial(_call, self._processes[library]))

    def _start(self, library):
        """Each start gets other addresses, and most lie far from this process's."""
        for _ in range(50):
            process = subprocess.Popen(
                [*self._command, library, str(self._memory)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[self._memory],
                bufsize=0,
            )
            _answer(process)
            if _is_apart(process.pid):
                return process
            process.communicate()
        raise RuntimeError("qemu always gets this process's addresses: are they not randomised?")


def _answer(process):
    answer = process.stdout.read(_RESULT.size)
    assert answer, f"the emulated kernel ended with {process.wait()}"
    return _RESULT.unpack(answer)[0]


def _call(process, name, words):
    process.stdin.write(_CALL.pack(name.encode(), *words, *[0] * (8 - len(words))))
    return _answer(process)
