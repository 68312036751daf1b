import ast
import subprocess
import sys

import pytest

from packtune.search_spaces.parameters import PARAMETERS
from packtune.search_spaces.spec import KEYS, Section
from tests.helpers import EXAMPLES, ROOT

FORBIDDEN = {
    "search_spaces": ("ray", "torch", "packtune.resources", "packtune.analysis", "packtune.sweeps"),
    "resources": ("ray", "torch", "packtune.analysis", "packtune.sweeps"),
    "analysis": ("ray", "torch", "pickle", "packtune.resources", "packtune.sweeps"),
    "sweeps": (),
}
# A user's own modules may have these names, so nothing inside may import them.
FACADES = ("sweeps", "analysis")


def offences(source, forbidden):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name for name in names if f"{name}.".startswith(tuple(f"{f}." for f in forbidden))]


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_run_one_way(package):
    files = list((ROOT / "packtune" / package).rglob("*.py"))
    assert files
    for file in files:
        assert not offences(file.read_text(), FORBIDDEN[package] + FACADES), file


def test_the_import_check_can_fail():
    source = "def f():\n    from packtune import sweeps\n    import torch.nn, torchless"
    assert offences(source, FORBIDDEN["analysis"]) == ["packtune.sweeps", "torch.nn"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["plan", str(EXAMPLES / "gpu_env_runners.yaml"), "--gpus", "8", "--cpus", "64"],
        ["report", str(ROOT / "tests" / "data" / "format-1")],
    ],
)
def test_quick_commands_load_neither_ray_nor_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "packtune", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"ray", "torch"}


def test_the_spec_reference_names_every_key():
    reference = (ROOT / "docs" / "spec.md").read_text()
    nested = [name for section in Section.__subclasses__() for name in section.model_fields]
    missing = [
        n
        for n in (*KEYS, *nested, *PARAMETERS)
        if f"`{n}`" not in reference and f".{n}`" not in reference
    ]
    assert not missing
