"""The C kernels under Clang, on Arm and with AVX-512: their results, warnings and inner loops."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from packtune.engines.compilers import c_compiler
from packtune.engines.fused.backends.c import building
from tests.compilers.builds import BUILDS, Build
from tests.fused.test_backends import BUSY, assert_like_eager
from tests.fused.test_kernel_nets import CASES, assert_products_are_right
from tests.helpers import ROOT, tiny, train, trainer_for

SOURCES = Path(building.__file__).parent
ON_ARM = [name for name in BUILDS if name.startswith("arm")]
WITH_AVX512 = [name for name in BUILDS if name.startswith("avx512")]
SUITE = [f"tests/fused/test_{name}.py" for name in ("backends", "kernel_nets", "stacks")]
SUITE += ["tests/goals/test_hindsight_runs.py"]
# These are of other back ends, or use GCC's own tools.
NOT_OF_THE_BUILD = ["triton", "torch-", "sanitizer"]
# These set the width of the vectors.
NOT_EMULATED = ["narrower_vectors", "other_processors"]
TOO_SLOW_IN_BOCHS = ["(same_bits and (wide or convolving))"]
# Where a processor has BF16, only the kernels for that precision are built differently.
OF_BFLOAT16 = "bfloat16 or products"


def chosen_for(name):
    left_out = NOT_OF_THE_BUILD + (NOT_EMULATED if BUILDS[name].emulated else [])
    others = " or ".join(left_out + (TOO_SLOW_IN_BOCHS if name in WITH_AVX512 else []))
    return f"not ({others})" + (f" and ({OF_BFLOAT16})" if name.endswith("bf16") else "")


@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.very_long
def test_a_build_passes_the_conformance_suite(name):
    BUILDS[name].require_tools()
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "--kernels", name]
    command += [*SUITE, "-m", "not very_long", "-k", chosen_for(name)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]


@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.long
def test_a_build_is_what_computes_and_the_record_names_it(name):
    with BUILDS[name].in_use():
        assert_like_eager(tiny(BUSY), "kernel")
        compiler = trainer_for(tiny()).computed_in()["compiler"]
    assert ("clang" in compiler, "aarch64" in compiler) == ("clang" in name, name in ON_ARM)


@pytest.mark.parametrize(
    ("build", "resumed"),
    [
        (BUILDS["clang"], "exactly"),
        (Build("clang -fno-vectorize"), "inexactly"),
        (BUILDS["arm-gcc"], "inexactly"),
    ],
    ids=["the same", "another option", "another compiler"],
)
@pytest.mark.long
def test_a_run_goes_on_exactly_only_under_the_same_compiler(tmp_path, build, resumed):
    with BUILDS["clang"].in_use():
        train(tiny(), tmp_path)
    with build.in_use():
        runs = train(tiny(), tmp_path, ["stop.iterations=4"]).runs
    assert (runs["compiled"].item(), runs["resumed"].item()) == ("kernel", resumed)


def check_an_mlp():
    assert_like_eager(tiny(BUSY), "kernel")


def check_zeros():
    assert_like_eager(CASES["small_cnn, PPO, shared"], "kernel")


def check_bfloat16():
    assert_products_are_right([33], 40, torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "file", "right", "wrong", "check"),
    [
        ("clang", "vectors.h", "shufflevector(a, b,", "shufflevector(b, a,", check_an_mlp),
        ("arm-gcc", "neon.h", '"fmla ', '"fmls ', check_an_mlp),
        ("arm-clang", "vectors.h", "return vminq_f32", "return vmaxq_f32", check_an_mlp),
        ("avx512-gcc", "vectors.h", "LANES(f, 12, odd)", "LANES(f, 8, odd)", check_an_mlp),
        ("avx512-clang", "vectors.h", "vptestmd", "vptestnmd", check_zeros),
        ("avx512-gcc-bf16", "products.h", "bf16ps %2, %1", "bf16ps %1, %1", check_bfloat16),
    ],
)
@pytest.mark.long
def test_a_fault_in_code_that_only_it_compiles_is_found(
    tmp_path, monkeypatch, name, file, right, wrong, check
):
    copy = shutil.copytree(SOURCES, tmp_path / "sources")
    (copy / file).write_text((copy / file).read_text().replace(right, wrong))
    monkeypatch.setattr(building, "_HERE", copy)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    mismatch = "< 2e-05" if check is check_bfloat16 else r"approx|not close"
    with BUILDS[name].in_use(), pytest.raises(AssertionError, match=mismatch):
        check()


def compiled(build, kernel, bfloat16, sparse, *flags):
    """The assembly, and whatever the compiler had to say."""
    with build.compiling():
        command = building.build_command(c_compiler(), bfloat16, sparse)
    command.remove("-shared")
    command += [*flags, "-S", os.fspath(SOURCES / f"{kernel}.c"), "-o", "-"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


@pytest.mark.parametrize("build", [Build("cc"), *BUILDS.values()], ids=["cc", *BUILDS])
@pytest.mark.long
def test_it_compiles_without_a_warning(build):
    warnings = "-Wall", "-Wextra", "-Wno-missing-field-initializers"
    assert compiled(build, "ppo", False, False, *warnings)[1] == ""
    assert compiled(build, "replay", True, True, *warnings)[1] == ""


def innermost_loops(assembly, function):
    """The instructions of each block that jumps back to its own label."""
    body = re.search(rf"(?ms)^{function}[.\w]*:.*?\.cfi_endproc", assembly)[0]
    blocks = re.findall(r"(?m)^(\.L\w+):.*\n((?:[^.].*\n)*)", body)
    loops = (re.match(rf"(?s).*\s{re.escape(label)}\n", code) for label, code in blocks)
    return [loop[0] for loop in loops if loop]


@pytest.mark.parametrize("name", ON_ARM)
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.long
def test_on_arm_the_24_sums_of_a_tile_stay_in_registers(name, sparse):
    has_bfdot = name.endswith("bf16")
    loops = innermost_loops(compiled(BUILDS[name], "ppo", has_bfdot, sparse)[0], "tiles_6_4")
    products = {tuple(re.findall(r"(fmla|bfdot)\s+v\d+\.4s", loop)) for loop in loops}
    assert products == {(each,) * 24 for each in ["fmla", "bfdot"][: 1 + has_bfdot]}
    assert not any(re.search(r"\b(sp|x29|st[rp1])\b|mov\s+v", loop) for loop in loops)


@pytest.mark.parametrize("name", [name for name in WITH_AVX512 if name.endswith("bf16")])
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.long
def test_with_avx512_the_24_sums_of_a_tile_stay_in_registers(name, sparse):
    loops = innermost_loops(compiled(BUILDS[name], "ppo", True, sparse)[0], "tiles_6_4")
    products = {tuple(re.findall(r"(vfmadd231ps|vdpbf16ps)\s+%zmm", loop)) for loop in loops}
    assert products == {("vfmadd231ps",) * 24, ("vdpbf16ps",) * 24}
    assert not any(re.search(r"vmov\w+\s+%zmm|\(%rsp\), %zmm", loop) for loop in loops)


@pytest.mark.parametrize("name", [name for name in WITH_AVX512 if name.endswith("bf16")])
@pytest.mark.long
def test_the_flag_that_intels_processors_get_leaves_the_slow_instruction_out(name):
    assert "vdpbf16ps" not in compiled(BUILDS[name], "ppo", True, False, "-U__AVX512BF16__")[0]


@pytest.mark.parametrize("build", [Build("cc"), *BUILDS.values()], ids=["cc", *BUILDS])
@pytest.mark.long
def test_an_update_takes_denormal_moments_as_zero(build):
    with build.in_use():
        trainer = trainer_for(tiny())
        trainer.state["square"].fill_(1e-40)
        trainer.iterate()
    # The padding between layers has no gradient.
    assert trainer.state["square"].min() == 0
    assert torch.tensor(1e-40) * 0.5 > 0
