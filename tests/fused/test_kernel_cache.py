"""Nodes that share a home folder never load a kernel that was built for another processor."""

import platform
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from packtune.engines.compilers import Compiler
from packtune.engines.fused.backends.c import building
from packtune.provenance import versions as provenance

XEON = """\
processor\t: 0
cpu family\t: 6
model\t\t: 85
model name\t: Intel(R) Xeon(R) CPU @ 2.00GHz
cpu MHz\t\t: 2000.142
flags\t\t: fpu sse2 avx2 avx512f
vmx flags\t: vnmi
"""


def arm(*parts, implementer="0x41", features="fp asimd", more=""):
    return "\n".join(
        f"processor\t: {core}\n{more}Features\t: {features}\nCPU implementer\t: {implementer}\n"
        f"CPU architecture: 8\nCPU variant\t: 0x1\nCPU part\t: {part}\nCPU revision\t: 1\n"
        for core, part in enumerate(parts)
    )


@pytest.fixture
def become(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "_CPU_INFO", tmp_path / "cpuinfo")

    def become(architecture, cpu_info):
        monkeypatch.setattr(platform, "machine", lambda: architecture)
        (tmp_path / "cpuinfo").write_text(cpu_info)
        provenance.processor.cache_clear()

    yield become
    provenance.processor.cache_clear()


@pytest.fixture
def library_on(become, tmp_path, monkeypatch):
    """The file that a node loads. The compiler only creates it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(subprocess, "run", lambda c, **_: Path(c[c.index("-o") + 1]).touch())
    monkeypatch.setattr(building.ctypes, "CDLL", lambda path: mock.Mock(path=path))

    def library_on(*machine):
        become(*machine)
        return building.load_kernel("ppo", Compiler(["cc"], "12")).path

    return library_on


def test_unlike_processors_get_kernels_of_their_own(library_on):
    vague = "model name\t: ARMv8 Processor rev 1 (v8l)\n"
    machines = [
        ("aarch64", arm("0xd0c")),
        ("aarch64", arm("0xd40")),
        ("aarch64", arm("0xd40", features="fp asimd sve")),
        ("aarch64", arm("0xd40", implementer="0x48")),
        ("aarch64", arm("0xd05", "0xd0b", more=vague)),
        ("aarch64", arm("0xd05", "0xd41", more=vague)),
        ("ppc64le", "processor\t: 0\ncpu\t\t: POWER9, altivec supported\n"),
        ("ppc64le", "processor\t: 0\ncpu\t\t: POWER10, altivec supported\n"),
        ("riscv64", "processor\t: 0\nisa\t\t: rv64imafdc\n"),
        ("riscv64", "processor\t: 0\nisa\t\t: rv64imafdcv\n"),
        ("x86_64", XEON),
        ("x86_64", XEON.replace(" avx512f", "")),
    ]
    assert len({library_on(*machine) for machine in machines}) == len(machines)


def test_the_number_of_cores_does_not_matter(library_on):
    assert library_on("aarch64", arm("0xd40")) == library_on("aarch64", arm(*["0xd40"] * 64))


def test_an_x86_processor_goes_by_its_own_fields(become):
    become("x86_64", XEON)
    assert provenance.processor() == "Intel(R) Xeon(R) CPU @ 2.00GHz"
    assert provenance.processor("flags") == "fpu sse2 avx2 avx512f"
    assert provenance.processor("no such field") == "x86_64"
