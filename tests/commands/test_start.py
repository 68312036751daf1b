"""What a whole command starts and imports."""

import json
import os

import pytest

from packtune.cluster.embedded.groundwork import CAN_FORK
from tests.helpers import packtune, tiny

WITNESS = """
import os, sys
import psutil
from gymnasium.envs.classic_control import CartPoleEnv

os.environ["SET_BY_THE_ENV"] = "1"


class Witness(CartPoleEnv):
    def __init__(self):
        super().__init__()
        if "RAY_RAYLET_PID" not in os.environ:
            return
        me, raylet = psutil.Process(), psutil.Process(int(os.environ["RAY_RAYLET_PID"]))
        kind = "forked" if "fork_server" in " ".join(me.parent().cmdline()) else "new"
        agents = sum("Agent" in each.name() for each in raylet.children())
        unused = {"torch._dynamo", "torch._inductor", "ray.rllib", "scipy"} & set(sys.modules)
        with open(os.environ["SEEN"], "a") as seen:
            print(kind, me.parent().environ().get("SET_BY_THE_ENV"), agents, *unused, file=seen)
        print(f"a {kind} worker prints")
"""


@pytest.mark.skipif(not CAN_FORK, reason="workers are forked only on Linux")
def test_a_trial_is_forked_and_its_rerun_is_not_and_no_agent_starts(tmp_path):
    (tmp_path / "witness.py").write_text(WITNESS)
    spec, out = tmp_path / "spec.json", tmp_path / "out"
    spec.write_text(json.dumps(tiny(env="witness.py:Witness", checks={"reruns": 1})))
    # A first Ray makes its token only after the fork server has begun to import.
    variables = os.environ | {"SEEN": str(tmp_path / "seen"), "HOME": str(tmp_path)}
    variables.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    done = packtune("run", spec, "--out", out, env=variables)
    assert "PASS  reruns" in done.stdout, done.stderr
    assert "a forked worker prints" in (out / "ray.log").read_text()
    seen = (tmp_path / "seen").read_text().splitlines()
    assert list(dict.fromkeys(seen)) == ["forked 1 0", "new 1 0"]
