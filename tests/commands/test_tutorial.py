"""docs/index.md, followed as it is written."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.helpers import EXAMPLES, ROOT, packtune


@pytest.mark.very_long
def test_the_tutorial_ends_with_a_boat_at_the_dock(tmp_path):
    page, printed = (ROOT / "docs" / "index.md").read_text(), []
    _install, env, spec, *steps = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)
    for name, (_, text) in {"dock.py": env, "dock.yaml": spec}.items():
        assert text.removeprefix(f"# {name}\n") in (EXAMPLES / "tutorial" / name).read_text()
        (tmp_path / name).write_text(text)
    for language, text in steps:
        if language == "yaml":
            (tmp_path / "dock.yaml").write_text(spec[1] + text)
            continue
        if language == "python":
            command = [sys.executable, "-c", text]
            done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        else:
            done = packtune(*shlex.split(text.splitlines()[0].lstrip("$"))[1:], cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        printed.append(done.stdout)
    assert "33 of 33 reruns match" in printed[2]
    assert abs(float(printed[-1])) < 0.1
