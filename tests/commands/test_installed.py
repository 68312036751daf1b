"""packtune as users get it: installed, away from the checkout."""

import json
import shutil
import subprocess

import pytest

from tests.helpers import ROOT, bare_environment, tiny

USERS_ENV = """\
import analysis
from gymnasium.envs.classic_control import CartPoleEnv
from resources import POLE

class Mine(CartPoleEnv):
    def __init__(self):
        super().__init__()
        self.length = POLE * analysis.MINE
"""


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.long
def test_it_runs_from_a_folder_with_the_users_own_analysis_module(tmp_path, source):
    repository, venv, work = tmp_path / "repository", tmp_path / "venv", tmp_path / "work"
    outputs = shutil.ignore_patterns(".*", "results", "build", "site", "tests")
    shutil.copytree(
        ROOT, repository, ignore=lambda at, names: outputs(at, names) if at == str(ROOT) else ()
    )
    site = next(bare_environment(venv).glob("lib/*/site-packages"))
    pip, offline = [venv / "bin/python", "-m", "pip"], ["--no-deps", "--no-build-isolation"]
    if source == "wheel":
        call(*pip, "wheel", *offline, "--wheel-dir", tmp_path, repository)
        requirement = next(tmp_path.glob("packtune-*.whl"))
    else:
        git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Add everything"]):
            call(*git, *arguments)
        requirement = f"git+{repository.as_uri()}"
    call(*pip, "install", *offline, "--ignore-installed", requirement)
    shutil.rmtree(repository)

    (work / "resources").mkdir(parents=True)
    (work / "resources" / "__init__.py").write_text("POLE = 0.5\n")
    (work / "analysis.py").write_text("MINE = 2\n")
    (work / "mine.py").write_text(USERS_ENV)
    (work / "spec.yaml").write_text(json.dumps(tiny(env="mine.py:Mine")))
    assert "1 finished" in call(venv / "bin/packtune", "run", "spec.yaml", "--out", "out", cwd=work)
    script = "import sweeps; print(sweeps.__file__, len(sweeps.run('spec.yaml', 'out').runs))"
    assert call(venv / "bin/python", "-c", script, cwd=work) == f"{site}/sweeps/__init__.py 1\n"
    script = "import analysis, resources, search_spaces; print(resources.plan.__module__)"
    assert call(venv / "bin/python", "-c", script, cwd=tmp_path) == "packtune.api\n"
