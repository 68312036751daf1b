"""Imports run one way, and each package keeps to what docs/internals/architecture.md says of it."""

import ast
import graphlib
import importlib.metadata
import itertools
import re
import subprocess
import sys
import tomllib
from collections import Counter

import pytest

from tests.helpers import DATA, EXAMPLES, ROOT

PACKAGE = ROOT / "packtune"
# Each may import only those after it.
LAYERS = [
    *("__main__", "api", "cli", "interop", "sweeps", "cluster", "worker", "engines", "envs"),
    *("analysis", "store", "resources", "search_spaces", "hyperparameters"),
    *("provenance", "user_code", "jax_process", "output", "child_processes", "process_state"),
    *("ray_compat", "secret_values", "errors"),
]
WITHOUT_RAY_OR_TORCH = ("analysis", "store", "resources", "search_spaces", "hyperparameters")
# A user's own modules may have these names, so nothing inside may import them.
FACADES = ("sweeps", "search_spaces", "resources", "analysis")
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path.read_text()
    for path in sorted(PACKAGE.rglob("*.py"))
}


def imports_of(source):
    """Every module that is imported, also within a function or only for type checking."""
    modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            below = (f"{node.module}.{alias.name}" for alias in node.names)
            modules |= {each if each in SOURCES else node.module for each in below}
    return modules


IMPORTS = {module: imports_of(source) for module, source in SOURCES.items() if module != "packtune"}


def layer(module):
    return LAYERS.index(module.split(".")[1])


def upward_imports(imports):
    return [
        (module, imported)
        for module, each in imports.items()
        for imported in sorted(each)
        if imported.startswith("packtune.") and layer(imported) < layer(module)
    ]


def test_a_package_imports_only_those_below_it():
    assert upward_imports(IMPORTS) == []


def test_no_modules_import_each_other_in_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) > IMPORTS.keys()


def test_both_checks_can_fail():
    late_import = imports_of("def f():\n    from packtune.worker import training")
    changed = IMPORTS | {"packtune.store.folder": late_import}
    assert upward_imports(changed) == [("packtune.store.folder", "packtune.worker.training")]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(changed).prepare()


def test_no_folder_is_crowded():
    folders = Counter(path.parent for path in PACKAGE.rglob("[a-z]*.py"))
    assert {folder.name: count for folder, count in folders.items() if count > 14} == {}


def reaching_in(sources):
    """Where a module reads a private field or method that only another of our modules has."""
    owned = {
        module: set(re.findall(r"(?:self\.|def )(_[a-z]\w*)", source))
        for module, source in sources.items()
    }
    # A NamedTuple and a tensor have these names too.
    ours = set().union(*owned.values()) - {"_replace", "_version"}
    return [
        (module, name)
        for module, source in sources.items()
        for name in re.findall(r"[\w)\]]\.(_[a-z]\w*)", source)
        if name in ours - owned[module]
    ]


def test_no_module_reads_the_private_fields_of_another():
    assert reaching_in(SOURCES) == []
    assert reaching_in({"a": "self._spec = 1", "b": "sweep._spec"}) == [("b", "_spec")]


def missing_from_the_source(page):
    """The modules, files and registries that a page of the internals names, and that are gone."""
    text = "".join(SOURCES.values())
    modules = re.findall(rf"`((?:{'|'.join(LAYERS)})(?:\.[a-z_]+)+)(?<!\.py)`", page)
    files = re.findall(r"`([\w/]+\.(?:py|c))`", page)
    registries = re.findall(r"`([A-Z_]+S)`", page)
    return [
        *(each for each in modules if f"packtune.{each}" not in SOURCES),
        *(each for each in files if "/" in each and not _is_a_file(each)),
        *(each for each in registries if not re.search(rf"(?m)^{each}\b", text)),
    ]


def _is_a_file(name):
    return (ROOT / name).exists() or any(PACKAGE.rglob(name))


def test_the_internals_pages_name_only_what_exists():
    for page in ("architecture.md", "extending.md"):
        assert missing_from_the_source((ROOT / "docs/internals" / page).read_text()) == []
    made_up = "`envs.gone`, `store/gone.py`, `GONES`, `envs.kinds`, `store/log.py`, `HOOKS`"
    assert missing_from_the_source(made_up) == ["envs.gone", "store/gone.py", "GONES"]


def test_the_lowest_packages_import_neither_ray_nor_torch_and_none_imports_a_facade():
    for module, imported in IMPORTS.items():
        libraries = {name.partition(".")[0] for name in imported}
        assert not libraries & set(FACADES), module
        if module.split(".")[1] in WITHOUT_RAY_OR_TORCH:
            assert not libraries & {"ray", "torch"}, module


def test_analysis_loads_no_pickle():
    for module in [name for name in IMPORTS if name.startswith("packtune.analysis")]:
        assert not IMPORTS[module] & {"pickle", "packtune.store.runs.checkpoints"}, module


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]

    def plain(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    declared = {plain(each) for each in itertools.chain(project["dependencies"], *extras)}
    libraries = {name.partition(".")[0] for each in IMPORTS.values() for name in each}
    providers = importlib.metadata.packages_distributions()
    for library in libraries - sys.stdlib_module_names - {"packtune"}:
        assert declared & set(map(plain, providers[library])), library


@pytest.mark.parametrize(
    ("where", "pattern", "allowed"),
    [
        # The stack and its sampling know no algorithm.
        (r"engines\.fused\.(stack|members|numbers|sampling)", r"(?i)ppo\b|ppg|kl_|clip_param", ""),
        # The driver and the worker know no engine by name. `rllib` is also a key of the spec.
        (
            r"sweeps|worker|cluster|resources|cli",
            r"[\"'](fused|rllib)[\"']|engines\.(fused|rllib)",
            r'^    "rllib",$',
        ),
        # A trial and the spec's schema know no search method.
        (r"worker|search_spaces\.schema", r"(?i)pbt|population|halving", ""),
        # Parameters are read as typed fields. A spec's `params` holds axes, and a record's is JSON.
        # An importer writes a spec's text, so it has no typed fields.
        (
            r"(?!interop\.importing)",
            r"params(\[|\.get\()[\"']",
            r"spec\.params|self\.params|record\.params|policy\.params",
        ),
    ],
)
def test_a_seam_hides_what_it_should(where, pattern, allowed):
    lines = [
        f"{module}: {line}"
        for module, source in SOURCES.items()
        if re.match(rf"packtune\.({where})", module)
        for line in source.splitlines()
        if re.search(pattern, line) and not (allowed and re.search(allowed, line))
    ]
    assert lines == []


def modules_loaded_by(*arguments):
    command = [sys.executable, "-X", "importtime", *map(str, arguments)]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in imports.splitlines()}


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["plan", EXAMPLES / "gpu_env_runners.yaml", "--gpus", "8", "--cpus", "64"],
        pytest.param(["report", DATA / "format-1"], marks=pytest.mark.slow),
    ],
)
def test_quick_commands_load_neither_ray_nor_torch(arguments):
    loaded = modules_loaded_by("-m", "packtune", *arguments)
    assert "typer" in loaded
    assert not loaded & {"ray", "torch", "optuna", "pathspec"}


def test_planning_from_python_loads_neither_ray_nor_torch():
    script = "import resources, search_spaces, sys; search_spaces.expand(sys.argv[1])"
    script += "; resources.plan(sys.argv[1], gpus=1, cpus=8)"
    loaded = modules_loaded_by("-c", script, EXAMPLES / "gpu_env_runners.yaml")
    assert "pandas" in loaded
    assert not loaded & {"ray", "torch"}
