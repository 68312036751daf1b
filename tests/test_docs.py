"""The manual names all that there is, its links lead somewhere, and its examples work.

Every fenced block of the manual and the README is checked by its language:

- YAML is a whole spec, which must plan and skip no run. One for Isaac Lab or ManiSkill must have no
  fault but that library's absence.
- Python is executed, with a tiny budget for any sweep that it starts.
- In `sh` and `console`, each `packtune` command must parse. A `console` block's `packtune plan` is
  run too, and must print the lines that the block shows.
- Python under docs/internals/ is an excerpt, and must be text of the source or of tests/extending/.

A block that begins `# NAME.py` or `# NAME.yaml` is a file, which later blocks find in their working
folder. `# Add to NAME.yaml` appends to one. They also find the scripts of examples/own_trainers/,
and the first sweep's `results/dock` and `best` if they name them.
"""

import functools
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import typer

import packtune
from packtune.cli.first_spec import first_spec
from packtune.cli.main import app
from packtune.cluster.launchers.registry import LAUNCHERS
from packtune.search_spaces.schema.sections import Section
from packtune.search_spaces.schema.spec import KEYS
from packtune.sweeps.searches.registry import SEARCH_METHODS
from tests.helpers import EXAMPLES, ROOT

pytestmark = pytest.mark.xdist_group("docs")  # so that the first sweep is trained once

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", DOCS / "index.md", *sorted(DOCS.glob("*/*.md"))]
COMMANDS = typer.main.get_command(app).commands
TINY_BUDGET = ["stop.steps=1024"]
NEEDS_RESULTS = r'results/dock|"best|: best'


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    text: str

    def save(self, folder):
        """Write the file that the first line names, if it names one. Returns its path."""
        if named := re.match(r"# (Add to )?([\w-]+\.(py|yaml))\n", self.text):
            with open(folder / named[2], "a" if named[1] else "w") as file:
                file.write(self.text)
        return named and folder / named[2]


def blocks_of(page):
    text = page.read_text()
    for found in re.finditer(r"^ *```(\w*)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE):
        line = text.count("\n", 0, found.start()) + 1
        yield Block(page, line, found[1], textwrap.dedent(found[2]))


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def case(block):
    marks = []
    if "onnx" in block.text:
        marks = [pytest.mark.long]
    elif re.search(f"rllib|ALE/|packtune.run|{NEEDS_RESULTS}", block.text):
        marks = [pytest.mark.slow]
    return pytest.param(block, id=f"{block.page.name}:{block.line}", marks=marks)


def check_spec(block):
    path = block.save(Path.cwd())
    if not path:
        (path := Path("spec.yaml")).write_text(block.text)
    if re.search("^env: (isaaclab|maniskill)/", block.text, re.MULTILINE):
        with pytest.raises(packtune.BadInput, match=r"^[^\n]* is not installed[^\n]*$"):
            packtune.plan(path, gpus=2, cpus=8)
        return
    plan = packtune.plan(path, gpus=2, cpus=8)
    assert plan.runs
    assert not plan.skipped


def check_python(block):
    if block.page.parent.name == "internals":
        for excerpt in block.text.split("\n\n\n"):
            assert any(unindented(excerpt) in each for each in quotable_sources()), excerpt
        return
    with mock.patch("packtune.run", functools.partial(packtune.run, overrides=TINY_BUDGET)):
        exec(compile(block.text, f"{block.page.name}:{block.line}", "exec"), {"__name__": "block"})


def unindented(text):
    return "\n".join(line.strip() for line in text.strip().splitlines())


@functools.cache
def quotable_sources():
    folders = ROOT / "packtune", ROOT / "tests" / "extending"
    return [unindented(path.read_text()) for each in folders for path in each.rglob("*.py")]


def check_shell(block):
    text = block.text.replace("\\\n", "")
    exported = dict(re.findall(r"^export (\w+)=(\S+)", text, re.MULTILINE))
    for line in re.findall(r"(?:^|^\$ |\$\()packtune ([^>)\n]*)", text, re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        with mock.patch.dict("os.environ", exported):
            context = COMMANDS[name].make_context(name, arguments)
        if name == "plan" and block.language == "console":
            with mock.patch("builtins.print") as printed:
                COMMANDS[name].invoke(context)
            for shown in text.partition(f"{line}\n")[2].split("...\n"):
                assert shown in f"{printed.call_args.args[0]}\n"


CHECKS = {"yaml": check_spec, "python": check_python, "sh": check_shell, "console": check_shell}


@pytest.fixture(scope="module")
def first_sweep(tmp_path_factory):
    """Gives a function that trains and exports the first sweep, once, and returns its folder."""
    folder = tmp_path_factory.mktemp("first_sweep")

    @functools.cache
    def trained():
        for block in blocks_of(DOCS / "index.md"):
            block.save(folder)
        results = folder / "results" / "dock"
        packtune.run(folder / "dock.yaml", results, overrides=TINY_BUDGET)
        best = packtune.load(results).configs["config_id"][0]
        packtune.export(results, folder / "best", config_id=best, onnx=False)
        return folder

    return trained


@pytest.fixture
def working_folder(tmp_path, monkeypatch, without_ray):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for script in (EXAMPLES / "own_trainers").glob("*.py"):
        shutil.copy(script, tmp_path)
    (tmp_path / "train.py").write_text("import wandb\n")
    return tmp_path


@pytest.mark.parametrize("block", [case(each) for each in BLOCKS if each.language])
def test_a_block_works(block, working_folder, first_sweep):
    if re.search(NEEDS_RESULTS, block.text) and block.language in ("yaml", "python"):
        shutil.copytree(first_sweep(), working_folder, dirs_exist_ok=True)
    for earlier in BLOCKS[: BLOCKS.index(block)]:
        earlier.save(working_folder)
    if "policy.onnx" in block.text:  # which takes seconds to write
        shutil.rmtree("best")
        best = packtune.load("results/dock").configs["config_id"][0]
        packtune.export("results/dock", "best", config_id=best)
    CHECKS[block.language](block)


@pytest.mark.parametrize(
    ("page", "language", "text", "error"),
    [
        ("guides", "yaml", "seeds: 3", "env"),
        ("guides", "yaml", "env: CartPole-v1\nparams: {lrr: 1}\nstop: {steps: 9}", "lrr"),
        ("guides", "python", "import packtune\npacktune.lode('results')", "lode"),
        ("guides", "sh", "id=$(packtune run a.yaml \\\n --output x)", "--output"),
        ("guides", "sh", "packtune extend results --top 3", "steps"),
        ("guides", "console", f"$ packtune plan {EXAMPLES}/pbt.yaml --cpus 2\n9 runs", "9 runs"),
        ("internals", "python", "class Nowhere: ...", "Nowhere"),
    ],
)
def test_a_faulty_block_fails(page, language, text, error, working_folder):
    with pytest.raises(Exception, match=error):
        CHECKS[language](Block(DOCS / page / "page.md", 1, language, text))


def test_only_the_internals_have_blocks_without_a_language():
    assert {each.page.parent.name for each in BLOCKS if not each.language} <= {"internals"}


def test_the_commands_in_the_text_exist_with_their_options():
    text = "".join(page.read_text() for page in PAGES if page.name != "CHANGELOG.md")
    named = re.findall(r"`packtune ([a-z]+)([^`]*)`", text)
    assert {name for name, _ in named} == set(COMMANDS)
    for name, rest in named:
        options = {option for parameter in COMMANDS[name].params for option in parameter.opts}
        for launcher, kind in LAUNCHERS.items() if name == "submit" else ():
            options |= {f"--{launcher}", *kind.flags}
        assert set(re.findall(r"--[\w-]+", rest)) <= options, name


def test_the_parameter_reference_is_what_the_declarations_say():
    page = runpy.run_path(DOCS / "write_parameters.py")["page"]()
    assert (DOCS / "reference" / "parameters.md").read_text() == page, "run `make docs`"


def test_the_spec_reference_names_every_key():
    reference = (DOCS / "reference" / "spec.md").read_text()
    sections = [*Section.__subclasses__(), *(each.keys for each in SEARCH_METHODS.values())]
    nested = [name for section in sections for name in section.model_fields]
    assert [name for name in (*KEYS, *nested) if f"`{name}`" not in reference] == []


def test_the_command_reference_names_every_public_name():
    reference = (DOCS / "reference" / "commands.md").read_text()
    assert [name for name in packtune.__all__ if not re.search(f"`{name}[`(]", reference)] == []


def test_the_readme_shows_what_init_prints():
    spec, machine, _ = first_spec("Acrobot-v1", "PPO").partition("# On this machine's ")
    assert machine
    assert spec + machine in (ROOT / "README.md").read_text()


def leads_somewhere(target, anchor):
    if not (target.exists() and anchor):
        return target.exists()
    text = re.sub(r"```.*?```", "", target.read_text().lower(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_and_the_examples_that_it_names_exist(page):
    text = page.read_text()
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
        assert leads_somewhere(page.parent / name if name else page, anchor), (name, anchor)
    for name in re.findall(r"\b(?:examples|benchmarks)/[a-z0-9_./-]*[a-z/]", text):
        assert (ROOT / name).exists(), name


def test_every_page_that_the_code_names_exists():
    files = [ROOT / "Makefile", ROOT / "pyproject.toml"]
    for folder in ("packtune", "tests", "examples", "benchmarks"):
        suffixes = {".py", ".yaml", ".yml", ".c", ".h", ".js", ".html"}
        files += [path for path in (ROOT / folder).rglob("*") if path.suffix in suffixes]
    named = [
        (path, name, anchor)
        for path in files
        for name, anchor in re.findall(r"(docs/[\w/-]+\.md)#?([\w-]*)", path.read_text("latin-1"))
    ]
    assert named
    assert [each for each in named if not leads_somewhere(ROOT / each[1], each[2])] == []


@pytest.mark.slow
def test_the_site_builds_and_loads_nothing_from_the_network(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(build, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not re.search(r'<(script|link)[^>]*"(https?:)?//', (tmp_path / "index.html").read_text())
