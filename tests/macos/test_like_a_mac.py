"""A laptop's way, in processes where packtune finds a Mac: see pretence/sitecustomize.py."""

import contextlib
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import psutil
import pytest

import packtune as api
from packtune.engines.own import guard
from packtune.resources.machines import speed
from tests.helpers import PACKTUNE, ROOT, fingerprints, tiny, train, wait_for, written
from tests.own_trainers.scripts import is_gone, script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it pretends on Linux")
PRETENCE = Path(__file__).with_name("pretence")
# A Mac's shell allows so few open files.
LIMITED = ["sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A folder to work in. As on a Mac, it and the long TMPDIR are reached through a link."""
    (tmp_path / "private" / "T").mkdir(parents=True)
    (home := tmp_path / "var").symlink_to("private")
    monkeypatch.setenv("TMPDIR", f"{home}/T/")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(PRETENCE), str(ROOT)]))
    return home


def output_of(*command, cwd):
    done = subprocess.run([*LIMITED, *command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize(
    "use",
    [
        "import os; os.sched_getaffinity(0)",
        "import pathlib; pathlib.Path('/proc/cpuinfo').read_text()",
        "import os; os.stat('/dev/shm')",
        "import ctypes; ctypes.CDLL(None).prctl",
    ],
)
@pytest.mark.slow
def test_the_pretence_refuses_what_only_linux_has_to_packtune_alone(home, use):
    output_of(sys.executable, "-c", use, cwd=home)
    ours = (
        f"__file__ = {str(ROOT / 'packtune' / 'x.py')!r}; exec(compile({use!r}, __file__, 'exec'))"
    )
    with pytest.raises(AssertionError, match="macOS"):
        output_of(sys.executable, "-c", ours, cwd=home)


@pytest.mark.own_ray
@pytest.mark.very_long
def test_from_init_to_export_with_the_finders_files_in_every_folder(home):
    def packtune(*arguments):
        return output_of(*PACKTUNE, *arguments, cwd=home)

    (spec := home / "s.yaml").write_text(packtune("init", "CartPole-v1"))
    assert "trial" in packtune("plan", spec)
    spec.write_text(json.dumps(small := tiny(seeds=2, checks={"reruns": 1})))
    packtune("run", spec, "--out", out := home / "out")
    for folder in [out, *filter(Path.is_dir, out.rglob("*"))]:
        (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1\xff")
    packtune("run", spec, "--out", out, "--set", "stop.iterations=4")
    for command in ("watch", "report", "check"):
        packtune(command, out)
    packtune("export", out, "--output", home / "best")
    assert (home / "best" / "policy.onnx").exists()
    sweep = api.load(out)
    assert {each["processor"] for each in sweep.runs["replay"]} == {"Apple M3"}
    assert (set(sweep.runs["compiled"]), set(sweep.runs["resumed"])) == ({"kernel"}, {"exactly"})
    assert fingerprints(sweep) == fingerprints(train(small, home / "linux", ["stop.iterations=4"]))


@pytest.mark.own_ray
@pytest.mark.very_long
def test_tune_finds_a_winner(home):
    output_of(*PACKTUNE, "tune", "CartPole-v1", "--seconds", "60", "--out", "out", cwd=home)
    assert api.load(home / "out").configs["score"].max() > 30


@pytest.mark.own_ray
@pytest.mark.long
def test_env_processes_are_new_pythons_and_give_the_same_bits(home, monkeypatch):
    small = tiny({"num_env_processes": 2}, env=written("Waiting"))
    (home / "s.json").write_text(json.dumps(small))
    with psutil.Popen([*LIMITED, *PACKTUNE, "run", "s.json", "--out", "out"], cwd=home) as driver:

        def is_at_work():
            assert driver.poll() is None
            with contextlib.suppress(psutil.Error):
                return any("--anew" in each.cmdline() for each in driver.children(recursive=True))

        wait_for(is_at_work)
    assert driver.returncode == 0
    monkeypatch.delenv("PYTHONPATH")
    assert fingerprints(api.load(home / "out")) == fingerprints(train(small, home / "linux"))


HANGS = """
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
pathlib.Path("pids").write_text(f"{os.getpid()} {child.pid}")
say(5, score=int(os.environ["VECLIB_MAXIMUM_THREADS"]))
if not os.path.exists("again"):
    pathlib.Path("again").touch()
    time.sleep(600)
"""


@pytest.mark.own_ray
@pytest.mark.very_long
def test_a_killed_driver_leaves_no_process_of_ray_or_a_script_and_resumes(home):
    command = [*PACKTUNE, "run", script(home, HANGS), "--out", out := home / "out"]
    with psutil.Popen([*LIMITED, *command]) as driver:
        try:
            wait_for(lambda: any(out.glob("work/*/files/again")) or driver.poll() is not None)
            pids = [each.pid for each in driver.children(recursive=True)]
        finally:
            driver.kill()
    pids += next(out.glob("work/*/files/pids")).read_text().split()
    wait_for(lambda: all(map(is_gone, pids)), 60)
    output_of(*command, cwd=home)
    assert api.load(out).runs[["status", "score"]].values.tolist() == [["finished", 1]]


@pytest.mark.parametrize("file", ["envs/test_processes.py", "own_trainers/test_scripts.py"])
@pytest.mark.very_long
def test_the_tests_of_child_processes_pass(home, monkeypatch, file):
    monkeypatch.setenv("TMPDIR", "/tmp")
    testing = sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider"
    output_of(*testing, f"--basetemp={home}/tests", f"tests/{file}", cwd=ROOT)


BUSY_CHILD = """
import os, time
from packtune.child_processes import end_with_parent
ready, told = os.pipe()
if not os.fork():
    end_with_parent()
    print(os.getpid(), flush=True)
    os.close(1), os.close(2), os.close(told)
    time.sleep(600)
os.close(told)
os.read(ready, 1)
"""


@pytest.mark.slow
def test_a_busy_child_ends_with_its_parent(home):
    pid = output_of(sys.executable, "-c", BUSY_CHILD, cwd=home)
    wait_for(lambda: is_gone(pid), 10)


def test_apples_matrix_unit_does_not_make_the_kernel_seem_fast(monkeypatch):
    monkeypatch.setattr(speed, "_seconds", lambda _: 50e-6)
    on_linux = speed.slowness_here.__wrapped__()
    monkeypatch.setattr(sys, "platform", "darwin")
    assert on_linux.arithmetic < 0.1
    assert speed.slowness_here.__wrapped__() == (on_linux.python, 1)


def test_the_guard_takes_neither_the_kernel_nor_a_strangers_process_for_the_trainers(monkeypatch):
    def process(pid, parent, variables=None, status="running"):
        facts = {"ppid": parent, "status": status, "environ": variables}
        return types.SimpleNamespace(pid=pid, info=facts)

    marked, groups = {guard.SCRATCH: "run"}, {0: os.getpgrp(), -6: os.getpgrp()}
    listed = [process(0, 0), process(-1, 0), process(-2, -1, {guard.SCRATCH: "another run"})]
    listed += [process(-3, -1, marked), process(-4, -3), process(-5, -1, marked, "zombie")]
    listed += [process(-6, -1)]
    monkeypatch.setattr(psutil, "process_iter", lambda _: listed)
    monkeypatch.setattr(os, "getpgid", groups.get)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert guard._trainers_processes("run") == {-3, -4, -6}
