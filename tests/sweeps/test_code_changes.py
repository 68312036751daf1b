"""Runs of different code, or of different package versions, are never mixed in silence."""

import importlib.util
import json
import sys
import textwrap
from types import ModuleType

import gymnasium as gym
import pytest

import packtune
from packtune import user_code
from packtune.envs.inspection import packages
from packtune.provenance import versions as provenance
from packtune.provenance.code_hashes import UserCode, users_modules
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import fingerprints, probe, render, tiny, train
from tests.release.samples import copy_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_ray")]

FILES = {
    "my_env.py": """
        from gymnasium.envs.classic_control import CartPoleEnv
        from physics.rewards import BONUS, BREAKS_AT

        class Env(CartPoleEnv):
            def __init__(self):
                super().__init__()
                self.bonus, self.breaks_at, self.steps = BONUS, BREAKS_AT, 0

            def step(self, action):
                import late

                self.steps += 1
                if self.steps == self.breaks_at:
                    raise RuntimeError("it broke")
                observation, _, *rest = super().step(action)
                return observation, self.bonus, *rest
        """,
    "physics/__init__.py": "",
    "physics/rewards.py": "BONUS, BREAKS_AT = 1, None\n",
    "late.py": "",
    "unused.py": "",
    "hook.py": "import hook_helper\ndef set_up(): ...\n",
    "hook_helper.py": "",
}


class Project:
    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        for name, text in FILES.items():
            self.write(name, textwrap.dedent(text))

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)
        # As for a new process.
        user_code._loaded.clear()
        for module in ("physics", "physics.rewards", "late", "hook_helper", "my_env"):
            sys.modules.pop(module, None)

    def edit(self, name):
        self.write(name, (self.folder / name).read_text() + "\nEDITED = 1\n")

    def run(self, *overrides, env="my_env.py:Env", **options):
        spec = tiny(
            env=env, stop={"iterations": 3, "window": 5}, recovery={"checkpoint_seconds": 0}
        )
        (self.folder / "spec.json").write_text(json.dumps(spec))
        return packtune.run(self.folder / "spec.json", self.out, overrides=overrides, **options)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


def outcomes(sweep):
    return {verdict.check: verdict.outcome for verdict in packtune.check(sweep)}


@pytest.mark.parametrize(
    ("name", "env"),
    [
        ("my_env.py", "my_env.py:Env"),
        ("my_env.py", "my_env:Env"),
        ("physics/rewards.py", "my_env.py:Env"),
        ("late.py", "my_env.py:Env"),
    ],
)
def test_a_changed_file_is_named_and_nothing_is_trained(project, name, env):
    before = project.run(env=env)
    project.edit(name)
    with pytest.raises(packtune.BadInput, match=f"^{name} has changed.*\n.*--accept-code-change"):
        project.run("seeds=2", env=env)
    after = packtune.load(project.out)
    assert (after.complete, after.runs.equals(before.runs)) == (True, True)


@pytest.mark.parametrize("name", ["hook.py", "hook_helper.py"])
def test_the_setup_hook_and_its_imports_count_too(project, name):
    project.run("setup=hook.py:set_up")
    project.edit(name)
    with pytest.raises(packtune.BadInput, match=f"^{name} has changed"):
        project.run("seeds=2", "setup=hook.py:set_up")


@pytest.mark.long
def test_a_module_that_has_moved_counts_as_changed(project):
    (project.folder / "stray-1.dist-info").mkdir()
    project.run()
    (project.folder / "late.py").unlink()
    project.write("late/__init__.py", "MOVED = 1\n")
    with pytest.raises(packtune.BadInput, match=r"^late\.py has changed"):
        project.run("seeds=2")
    project.run("seeds=2", accept_code_change=True)
    assert b"version none in 2 runs" in render(project.run("seeds=3"), "table")


def test_hashing_loads_no_lazy_module(tmp_path, monkeypatch):
    (path := tmp_path / "lazy.py").write_text("raise RuntimeError('it was loaded')")
    spec = importlib.util.spec_from_file_location("lazy", path)
    importlib.util.LazyLoader(spec.loader).exec_module(
        module := importlib.util.module_from_spec(spec)
    )
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lazy", module)
        assert users_modules()["lazy"].name == "lazy.py"


KEY = "c5sspmwh7w3m6emxubuqmjfrmdrvaxmiumwzm7kw6tix6yohzuh7"


@pytest.mark.parametrize(
    ("name", "file", "counts"),
    [
        (f"{KEY}.kernel", f"5s/{KEY}.main.so", False),
        ("cuda_utils", "cuda_utils.cpython-311-x86_64-linux-gnu.so", False),
        ("cuda_utils", "cuda_utils.py", True),
        ("physics", "physics.cpython-311-x86_64-linux-gnu.so", True),
    ],
)
def test_what_a_compiler_has_cached_is_not_the_users(tmp_path, monkeypatch, name, file, counts):
    (path := tmp_path / file).parent.mkdir(exist_ok=True)
    path.touch()
    monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
    module.__file__ = str(path)
    assert (name in users_modules()) == counts


def test_a_stored_run_that_lists_a_cached_kernel_goes_on_exactly(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(UserCode, "imported", lambda _: {f"5s/{KEY}.main.so": "65bb5e835deb"})
        assert len(packtune.run(tiny(), tmp_path).runs["code"].item()) == 1
    longer = packtune.run(tiny(stop={"iterations": 4}), tmp_path)
    assert longer.runs["resumed"].item() == "exactly"


def test_a_file_that_no_run_imported_may_change_and_the_project_may_move(project, tmp_path):
    code = project.run().runs["code"][0]
    assert {"my_env.py", "physics/__init__.py", "physics/rewards.py", "late.py"} <= code.keys()
    of_this_process = "tests/", "benchmarks/"
    assert all(n.startswith(of_this_process) or n in FILES for n in code if "test" not in n)
    project.folder = project.folder.rename(tmp_path / "moved")
    project.out = project.folder / "out"
    project.edit("unused.py")
    assert outcomes(project.run("seeds=2")) == {"runs": "pass"}


@pytest.mark.long
def test_an_accepted_change_stays_in_every_report_and_the_next_is_refused_again(project):
    (old,) = project.run().runs.itertuples()
    project.edit("late.py")
    project.run("seeds=2", accept_code_change=True)
    sweep = project.run("seeds=3")
    assert outcomes(sweep) == {"runs": "pass", "code": "pass"}
    versions = [code["late.py"] for code in sweep.runs["code"]]
    assert versions[0] != versions[1] == versions[2]
    for format in ("table", "markdown", "json", "html"):
        report = render(sweep, format).decode()
        assert f"late.py: version {versions[0][0]} in 1 run ({old.run_id})" in report
        assert f"version {versions[1][0]} in 2 runs" in report
    for text in ("# another change", ""):
        project.write("late.py", text)
        with pytest.raises(packtune.BadInput, match=r"late\.py has changed"):
            project.run("seeds=4")


@pytest.mark.long
def test_a_change_while_the_sweep_ran_fails_its_check_until_it_is_accepted(project):
    project.run()
    project.edit("late.py")
    mixed = train(project.folder / "spec.json", project.out, ["seeds=2"])
    assert outcomes(mixed) == {"runs": "pass", "code": "fail"}
    assert "code: late.py changed" in packtune.export(project.out, project.folder / "best")[-1]
    assert outcomes(project.run("seeds=2", accept_code_change=True))["code"] == "pass"


def test_a_run_that_goes_on_after_a_change_gets_the_new_env_and_says_so(project):
    project.run()
    project.write("physics/rewards.py", "BONUS, BREAKS_AT = -100, None\n")
    (run,) = project.run("stop.iterations=6", accept_code_change=True).runs.itertuples()
    assert (run.resumed, run.iterations, len(run.code["physics/rewards.py"])) == ("inexactly", 6, 2)
    assert run.score < -100
    assert "physics/rewards.py had changed" in run.notes[0]


@pytest.mark.parametrize("mended_in", ["code", "data"])
def test_a_retry_after_mending_the_env_does_not_restore_the_old_one(project, mended_in):
    limit = project.folder / "limit.txt"
    project.write("limit.txt", "80")
    project.write("physics/rewards.py", f"BONUS, BREAKS_AT = 1, int(open({str(limit)!r}).read())\n")
    (failed,) = project.run().runs.itertuples()
    assert (failed.status, failed.iterations) == ("failed", 2)
    if mended_in == "code":
        project.write("physics/rewards.py", "BONUS, BREAKS_AT = 1, None\n")
    else:
        project.write("limit.txt", "0")
    sweep = project.run("stop.iterations=8", retry_failed=True)
    assert sweep.runs[["status", "resumed"]].iloc[0].tolist() == ["finished", "inexactly"]
    assert sweep.history["fingerprint"][1] == failed.fingerprint
    assert set(outcomes(sweep).values()) == {"pass"}


def test_a_folder_of_the_first_release_is_held_to_the_one_hash_that_it_has(tmp_path):
    out = copy_of("format-1-own-env", tmp_path)
    assert outcomes(packtune.run(out / "spec.json", out, overrides=["seeds=3"])) == {"runs": "pass"}
    out = copy_of("format-1-own-env", tmp_path / "edited")
    (out / "code" / "walk.py").write_text((out / "code" / "walk.py").read_text() + "EDITED = 1\n")
    with pytest.raises(packtune.BadInput, match=r"code/walk\.py has changed"):
        packtune.run(out / "spec.json", out, overrides=["seeds=3"])


@pytest.mark.parametrize("maker", ["Mine", "lambda: Mine()", "functools.partial(Mine)"])
def test_an_env_that_the_running_script_defines_counts_and_no_more(tmp_path, monkeypatch, maker):
    def run(gravity, seeds):
        script = tmp_path / f"script_{seeds}.py"
        script.write_text(
            "from gymnasium.envs.classic_control import CartPoleEnv\n"
            f"SEEDS = {seeds}\nclass Mine(CartPoleEnv):\n    GRAVITY = {gravity}\n"
            f"import functools\nmaker = {maker}\n"
        )
        monkeypatch.setitem(sys.modules, "__main__", program := ModuleType("__main__"))
        program.__file__ = str(script)
        exec(compile(script.read_text(), script, "exec"), vars(program))
        monkeypatch.setitem(
            gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", program.maker)
        )
        return packtune.run(tiny(env="Mine-v0", seeds=seeds), tmp_path / "out")

    assert fingerprints(run(9.8, 1)).items() < fingerprints(run(9.8, 2)).items()
    with pytest.raises(packtune.BadInput, match=r"__main__:\S+ has changed"):
        run(1.6, 3)


@pytest.mark.parametrize(
    ("package", "revised", "resumed"),
    [("packtune", 0, "exactly"), ("packtune", 1, "inexactly"), ("gymnasium", 0, "inexactly")],
)
def test_a_resume_under_another_version_is_reported_and_inexact_if_it_computes_otherwise(
    tmp_path, monkeypatch, package, revised, resumed
):
    packtune.run(tiny(), tmp_path)
    monkeypatch.setitem(provenance.versions(), package, "99")
    monkeypatch.setattr("packtune.worker.conditions.ARITHMETIC", provenance.ARITHMETIC + revised)
    added = packtune.run(tiny(seeds=2), tmp_path)
    assert f"The runs differ in {package}: " in render(added, "table").decode()
    longer = packtune.run(tiny(seeds=2, stop={"iterations": 4}), tmp_path)
    assert list(longer.runs["resumed"]) == [resumed, "exactly"]


@pytest.mark.parametrize("env", ["simulator:Env", "my_env.py:Env"])
@pytest.mark.long
def test_a_resume_under_another_version_of_the_envs_package_is_inexact(project, monkeypatch, env):
    """The package is installed under another name than it is imported by."""
    site = project.folder.parent / "installed"

    def install(version):
        (site / "my_sim-1.dist-info").mkdir(parents=True, exist_ok=True)
        (site / "my_sim-1.dist-info" / "METADATA").write_text(f"Name: my-sim\nVersion: {version}\n")
        packages._version.cache_clear()

    install("1.0")
    source = "from gymnasium.envs.classic_control import CartPoleEnv\nclass Env(CartPoleEnv): ...\n"
    (site / "simulator.py").write_text(source)
    project.write("my_env.py", "from simulator import Env\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(packages, "_distributions", lambda: {"simulator": ["my-sim"]})
    first = project.run(env=env).runs.iloc[0]
    assert (first["replay"]["env_packages"]["simulator"], "simulator.py" in first["code"]) == (
        "1.0",
        False,
    )
    assert project.run("stop.iterations=4", env=env).runs["resumed"].item() == "exactly"
    install("1.1")
    assert project.run("stop.iterations=5", env=env).runs["resumed"].item() == "inexactly"


def test_a_games_package_is_its_emulator_and_a_plain_env_needs_none(monkeypatch):
    monkeypatch.setattr(packages, "users_modules", dict)

    def found(env):
        return list(packages.env_packages(prepare({"env": env, "stop": {"steps": 1}}).runs[0].env))

    assert "mujoco" in found("Hopper-v5")
    assert (found("ALE/Pong-v5"), found("CartPole-v1"), found(probe("Slow"))) == (
        ["ale_py"],
        [],
        [],
    )
