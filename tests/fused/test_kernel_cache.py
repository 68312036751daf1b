"""Nodes that share a home folder never load a kernel that was built for another processor."""

import platform
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from packtune.engines import compilers
from packtune.engines.compilers import Compiler, NoCompiler
from packtune.engines.fused.backends.c import building
from packtune.provenance import versions as provenance

XEON = """\
processor\t: 0
vendor_id\t: GenuineIntel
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


@pytest.mark.parametrize(
    ("machine", "bfloat16", "flags"),
    [
        (("x86_64", XEON), False, ["-march=native"]),
        (("x86_64", XEON), True, ["-march=native", "-U__AVX512BF16__"]),
        (("x86_64", XEON.replace("GenuineIntel", "AuthenticAMD")), True, ["-march=native"]),
        (("aarch64", arm("0x033", implementer="0x61", features="fp asimd bf16")), True, []),
        (("aarch64", arm("0xd0c")), True, []),
        (("aarch64", arm("0xd4f", features="fp asimd svebf16 bf16")), False, []),
        (("aarch64", arm("0xd4f", features="fp asimd bf16")), True, ["-march=armv8.2-a+bf16"]),
        (("ppc64le", "cpu\t\t: POWER9\n"), True, []),
    ],
)
def test_a_compiler_gets_only_flags_that_it_takes_for_the_target(become, machine, bfloat16, flags):
    become(*machine)
    assert building.processor_flags(bfloat16) == flags


def write_program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(("chip", "has_bf16"), [("Apple M1", 0), ("Apple M3 Pro", 1)])
def test_a_mac_goes_by_what_sysctl_says(become, tmp_path, monkeypatch, chip, has_bf16):
    answer = f"machdep.cpu.brand_string: {chip}\nhw.optional.arm.FEAT_BF16: {has_bf16}\n"
    answer += "hw.optional.neon: 1\nhw.optional.watchpoint: 14"
    monkeypatch.setattr(provenance, "_SYSCTL", write_program(tmp_path / "s", f"echo '{answer}'"))
    monkeypatch.setattr(sys, "platform", "darwin")
    become("arm64", "")
    assert provenance.processor() == chip
    assert provenance.processor("flags") == ("bf16 neon" if has_bf16 else "neon")
    assert building.processor_flags(bfloat16=True) == []


def test_a_mac_without_developer_tools_never_calls_the_stub_that_offers_them(tmp_path, monkeypatch):
    stub = write_program(tmp_path / "cc", f": >{tmp_path}/called; echo Apple clang")
    monkeypatch.setenv("CC", str(stub))
    monkeypatch.setattr(compilers, "_APPLES_STUBS", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "darwin")
    write_program(tmp_path / "xcode-select", "exit 2")
    with pytest.raises(NoCompiler, match="xcode-select --install"):
        compilers.c_compiler()
    assert not (tmp_path / "called").exists()
    write_program(tmp_path / "xcode-select", "exit 0")
    assert compilers.c_compiler().version == "Apple clang"
