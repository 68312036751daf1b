"""A simulator that a process can build only once, and whose app must not start in the driver."""

import contextlib
import os
import subprocess
import time

import psutil
import pytest
from ruamel.yaml import YAML

from packtune.analysis.sweep import load
from packtune.envs.failures import EnvFailure
from packtune.envs.simulators.process import SimulatorProcess
from packtune.errors import BadInput
from packtune.search_spaces.configs import RunEnv
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import ROOT, packtune, tiny
from tests.simulators.stand_ins import LOG

TASK = """
import os, sys
with open(__file__ + ".launched", "a") as log:  # As Isaac Lab's scripts launch its app.
    log.write(f"{os.getpid()} {sys.argv[0]}\\n")
import torch
sys.path.append(ROOT)
from tests.simulators import stand_ins

def make(num_envs, device, task="reach"):
    return getattr(stand_ins, NAME)(num_envs, task=task, **KEYWORDS)
"""


def task_in(folder, name="IsaacLike", keywords="{'device': device, 'once': True}"):
    text = TASK.replace("ROOT", repr(str(ROOT))).replace("NAME", repr(name))
    (folder / "task.py").write_text(text.replace("KEYWORDS", keywords))
    return f"{folder}/task.py:make"


def lines_of(file):
    return [line.split() for line in file.read_text().splitlines()]


@pytest.mark.slow
def test_the_driver_examines_it_once_and_never_imports_it(tmp_path):
    spec = tiny(env=task_in(tmp_path), metrics=["Metrics/distance"])
    assert prepare(spec).configs[0].env.facts.simulation.critic_size == 1
    with pytest.raises(BadInput, match="did you mean 'Metrics/distance'"):
        prepare(spec | {"metrics": ["Metrics/distanse"]})
    ((pid, _),) = lines_of(tmp_path / "task.py.launched")
    assert int(pid) != os.getpid()
    assert not psutil.pid_exists(int(pid))


class Faulty:
    def __init__(self, env):
        pass

    def crash(self):
        print("PhysX has no memory left", flush=True)
        os._exit(3)

    def start_a_helper(self):
        return subprocess.Popen(["sleep", "60"]).pid

    def hang(self):
        time.sleep(60)


@pytest.mark.long
@pytest.mark.parametrize(
    ("method", "message"),
    [("crash", "exited with 3; it last wrote: PhysX has no"), ("hang", "did not answer for 3 s")],
)
def test_a_crash_or_a_hang_of_its_process_is_the_envs_failure(tmp_path, method, message):
    process = SimulatorProcess(
        "tests.simulators.test_own_processes:Faulty", RunEnv("", tmp_path), 3
    )
    helper = psutil.Process(process.call("start_a_helper"))
    with contextlib.closing(process), pytest.raises(EnvFailure, match=message):
        process.call(method)
    psutil.wait_procs([helper], 5)
    assert not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE


@pytest.mark.own_ray
@pytest.mark.very_long
@pytest.mark.parametrize(
    ("name", "keywords"),
    [("IsaacLike", "{'device': device, 'once': True}"), ("ManiSkillLike", "{}"), ("Foreign", "{}")],
    ids=["Isaac Lab", "ManiSkill", "JAX"],
)
def test_it_learns_from_inits_spec_with_one_simulator_to_a_process(tmp_path, name, keywords):
    options = {"cwd": tmp_path, "env": os.environ | {LOG: str(tmp_path / "built")}}
    drafted = packtune("init", task_in(tmp_path, name, keywords), **options)
    assert drafted.returncode == 0, drafted.stderr
    spec, reruns = YAML(typ="safe").load(drafted.stdout), int(name == "IsaacLike")
    # One trial at a time, so that a trial would be handed the actor of the one before.
    spec |= {"seeds": 2, "stop": {"steps": 20_000}, "packing": {"max_trials": 1, "max_stack": 3}}
    spec |= {"final_evaluation": {"episodes": 20}, "checks": {"reruns": reruns}}
    YAML().dump(spec, tmp_path / "spec.yaml")
    ran = packtune("run", "spec.yaml", "--out", "out", **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert not reruns or "6 of 6 reruns match" in ran.stdout
    # Random play scores about 5, and no policy over 15.
    assert load(tmp_path / "out").runs["evaluation.score"].max() > 13
    built = [pid for pid, _ in lines_of(tmp_path / "built")]
    # Two examinations, two trials with an evaluation each, and those trials' reruns.
    assert len(set(built)) == len(built) == 2 + 4 + 2 * reruns
    launched = lines_of(tmp_path / "task.py.launched")
    assert [pid for pid, _ in launched] == built
