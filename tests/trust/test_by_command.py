"""Secrets through the command, a real Ray, and each engine."""

import json
import os

import pytest

from tests.helpers import packtune, tiny
from tests.trust.test_secrets import FROM_ENV, LICENSED, SECRET, holders

pytestmark = [pytest.mark.own_ray, pytest.mark.long]
ENV = {"env": f"{LICENSED}:Licensed", "env_config": {"api_token": FROM_ENV}}


@pytest.mark.parametrize(
    "spec",
    [
        tiny(**ENV),
        tiny(**ENV, engine="rllib"),
        {"rllib_config": f"{LICENSED}:config", "params": {"env_config.api_token": FROM_ENV}},
    ],
    ids=["fused", "rllib", "rllib_config"],
)
def test_a_variable_reaches_the_trial_and_stays_out_of_the_folder(tmp_path, spec):
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    variables = os.environ | {"MADE_UP": SECRET, "HOME": str(tmp_path)}
    for iterations in (1, 2):
        arguments = "spec.json", "--out", "out", "--set", f"stop={{iterations: {iterations}}}"
        done = packtune("run", *arguments, cwd=tmp_path, env=variables)
        assert done.returncode == 0, done.stdout + done.stderr
        assert SECRET not in done.stdout
    assert "logged in with ***" in (tmp_path / "out" / "ray.log").read_text()
    assert holders(tmp_path) == []
