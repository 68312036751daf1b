"""The command takes and prints any text, whatever the locale."""

import os

import pytest

from tests.helpers import packtune as command

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
SPEC = """
name: "Réglage\\u3000調整\\u200d\\e"
script: {command: [python, train.py, "{params}"], score: qualité}
params: {word: {grid: [été, à]}}
"""
SCRIPT = """
import json, sys
print(json.dumps({"steps": 1, "qualité": len(sys.argv[1])}))
"""


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT, "utf-8")
    (tmp_path / "réglage.yaml").write_text(SPEC, "utf-8")
    return tmp_path / "réglage.yaml"


@pytest.mark.slow
@pytest.mark.parametrize("variables", [ASCII, {"PYTHONIOENCODING": "latin-1"}])
def test_plan_prints_names_that_the_locale_lacks(spec, variables):
    done = command("plan", spec, env=os.environ | variables, encoding="utf-8")
    assert done.stdout.startswith("Réglage\u3000調整\u200d\\x1b: 2 configs"), done.stderr


@pytest.mark.long
@pytest.mark.own_ray
def test_a_sweep_runs_and_reports_under_an_ascii_locale(spec):
    out, options = spec.parent / "out", {"env": os.environ | ASCII, "encoding": "utf-8"}
    refused = command("run", spec, "--out", spec.parent / "résultats", **options)
    assert (refused.returncode, "not text in this locale" in refused.stderr) == (2, True)
    done = command("run", spec, "--out", out, **options)
    assert done.returncode == 0, done.stderr
    table = command("report", out, "--format", "csv", **options).stdout
    assert ",été," in table.splitlines()[1]
