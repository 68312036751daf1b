"""Sweeps on a real Slurm: its time limits, pre-emptions and cancellations, and shared nodes."""

import contextlib
import fcntl
import json
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import packtune
from tests.helpers import ROOT, fingerprints, tiny, wait_for
from tests.helpers import packtune as command
from tests.on_slurm.site import ADDRESSES

pytestmark = [pytest.mark.very_long, pytest.mark.own_ray]
ENVS = Path(__file__).with_name("envs.py")
ONE_NODE, TWO_NODES = ("--nodes=1", "-c2"), ("--nodes=2", "-c1")


class Sweep:
    """Two runs that last for hours while `brake` exists. They save only when they are stopped."""

    def __init__(self, site, folder, params=None, **keys):
        self.site, self.folder, self.out, self.brake = (
            site,
            folder,
            folder / "out",
            folder / "brake",
        )
        spec = tiny(params, env=f"{ENVS}:Braked", env_config={"brake": str(self.brake)}, seeds=2)
        spec |= {"stop": {"iterations": 300}, "recovery": {"checkpoint_seconds": 10**6}} | keys
        folder.mkdir(exist_ok=True)
        (folder / "spec.json").write_text(json.dumps({k: v for k, v in spec.items() if v}))
        self.arguments = folder / "spec.json", "--out", self.out
        self.brake.touch()

    def submit(self, *options, own=(), **how):
        arguments = *self.arguments, "--slurm", *own, "--", *options
        self.job = self.site.output("packtune", "submit", *arguments, **how)
        self.number = self.job.removeprefix("slurm-")
        return self

    def records(self):
        return [json.loads(each.read_text()) for each in self.out.glob("runs/*.json")]

    def wait_until_it_trains(self, runs=2):
        def trains():
            assert time.monotonic() < began + 200, self.ask("status")
            assert self.state() in ("PENDING", "RUNNING"), self.ask("status")
            return sum(each["steps"] > 0 for each in self.records()) == runs

        began = time.monotonic()
        wait_for(trains)
        return self

    def ask(self, verb, *options):
        return self.site.output("packtune", verb, self.job, *options)

    def state(self):
        return self.site.fact(self.job, "State")

    def wait_for_a_requeue(self, count=1):
        wait_for(lambda: self.ask("logs").count("Requeued") == count, 180)

    def wait_for_its_end(self):
        return self.ask("logs", "--follow")

    def finish(self):
        self.brake.unlink(missing_ok=True)
        log = self.wait_for_its_end()
        assert self.state() == "COMPLETED", log
        return packtune.load(self.out)

    def assert_it_ends_as_if_undisturbed(self, *options, resumed="exactly"):
        sweep = self.finish()
        calm = command("run", self.arguments[0], "--out", self.folder / "calm", *options)
        assert calm.returncode == 0, calm.stderr
        assert fingerprints(sweep) == fingerprints(packtune.load(self.folder / "calm"))
        assert set(sweep.runs["resumed"].fillna("")) == {resumed}
        return sweep


@pytest.fixture
def scratch():
    """A TMPDIR that is short enough for Ray's sockets, to see what a job leaves there."""
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as folder:
        yield Path(folder)


def assert_nothing_is_left(site, scratch):
    wait_for(lambda: not site.processes(), 10)
    assert not list(scratch.glob("ray-*"))


def test_the_guides_three_commands_lead_to_a_report(site, tmp_path):
    commands = re.search("```sh\n(.*?)```", (ROOT / "docs/guides/slurm.md").read_text(), re.S)[1]
    assert len(commands.splitlines()) == 3
    assert "PASS  runs" in site.output("bash", "-ec", commands, cwd=tmp_path)


def test_a_sweep_on_two_nodes_meets_its_time_limit_and_goes_on_exactly(site, tmp_path, scratch):
    sweep, gpus = Sweep(site, tmp_path, {"num_gpus": 1}), ("--simulate-gpus", "1")
    sweep.submit(*TWO_NODES, "--gres=gpu:1", "--time=2", own=gpus, env={"TMPDIR": str(scratch)})
    watch = site.start_command("packtune", "watch", sweep.out)
    sweep.wait_until_it_trains()
    assert len({each["node"] for each in sweep.records()}) == 2
    assert re.match(rf"{sweep.job}: running; .* -> .*out\n\[ *\d+ s\]", sweep.ask("status"))
    again = site.run("packtune", "submit", *sweep.arguments, "--slurm", *gpus)
    assert (again.returncode, f"{sweep.job} already has" in again.stderr) == (2, True)
    sweep.wait_for_a_requeue()
    assert "Requeued, as it met its time limit" in sweep.ask("logs")
    assert "DUE TO TIME LIMIT" not in sweep.ask("logs")
    sweep.assert_it_ends_as_if_undisturbed(*gpus)
    assert sweep.ask("status").startswith(f"{sweep.job}: succeeded; started 2 times")
    assert "The sweep has ended" in watch.communicate(timeout=60)[0]
    assert_nothing_is_left(site, scratch)


@pytest.mark.parametrize(
    ("nodes", "how", "params"),
    [
        (TWO_NODES, "scancel", {}),
        (TWO_NODES, "stop", {}),
        (("-c4",), "scancel", {"num_env_processes": 1, "num_cpus_per_env_process": 0.1}),
    ],
)
def test_a_cancelled_sweep_saves_leaves_nothing_and_resumes(
    site, tmp_path, scratch, nodes, how, params
):
    sweep = Sweep(site, tmp_path, params).submit(*nodes, env={"TMPDIR": str(scratch)})
    sweep.wait_until_it_trains()
    assert site.processes()
    assert list(scratch.glob("ray-*"))
    sweep.ask("stop") if how == "stop" else site.output("scancel", sweep.number)
    assert "Requeued" not in sweep.wait_for_its_end()
    assert sweep.ask("status").startswith(f"{sweep.job}: stopped;")
    assert_nothing_is_left(site, scratch)
    sweep.submit(*nodes).assert_it_ends_as_if_undisturbed()


@pytest.mark.parametrize(
    ("partition", "nodes"),
    [
        ("main", ONE_NODE),
        ("cancelling", TWO_NODES),
        ("graceful", TWO_NODES),
        ("graceful", ONE_NODE),
    ],
)
def test_a_preempted_sweep_saves_and_comes_back(site, tmp_path, partition, nodes):
    sweep = Sweep(site, tmp_path).submit(*nodes, "-p", partition).wait_until_it_trains()
    site.output("sbatch", "-p", "urgent", "-N2", "--exclusive", "--wrap=true")
    sweep.wait_for_a_requeue()
    assert "Requeued, as it was pre-empted" in sweep.ask("logs")
    has_met_the_end = "DUE TO PREEMPTION" in sweep.ask("logs")
    assert has_met_the_end == (partition != "graceful")
    sweep.assert_it_ends_as_if_undisturbed()


def test_a_printed_script_works_with_a_sites_lines_and_without_the_warning(site, tmp_path):
    sweep = Sweep(site, tmp_path)
    script = site.output("packtune", "submit", *sweep.arguments, "--slurm", "--print", "--", "-t1")
    assert not site.output("squeue", "--noheader")
    script = re.sub("#SBATCH --signal.*", "", script).replace("# Your site", "echo own line\n#")
    sweep.job = "slurm-" + site.output("sbatch", "--parsable", "--hold", given=script)
    assert sweep.ask("status") == f"{sweep.job}: pending (JobHeldUser)"
    site.output("scontrol", "release", sweep.job.removeprefix("slurm-"))
    sweep.wait_until_it_trains().wait_for_a_requeue()
    assert re.match(r"own line\n(?s:.*)DUE TO TIME LIMIT", sweep.ask("logs"))
    sweep.assert_it_ends_as_if_undisturbed()


def own_trainer(site, folder):
    keys = {"trainer": f"{ENVS}:obliging", "env": None, "env_config": None, "seeds": 1}
    sweep = Sweep(site, folder, **keys, stop={"steps": 100})
    spec = json.loads(sweep.arguments[0].read_text()) | {"params": {"brake": str(sweep.brake)}}
    sweep.arguments[0].write_text(json.dumps(spec))
    return sweep


def test_a_script_that_ends_well_on_slurms_signal_has_not_finished(site, tmp_path):
    sweep = own_trainer(site, tmp_path).submit().wait_until_it_trains(runs=1)
    site.output("scancel", sweep.number)
    sweep.wait_for_its_end()
    assert [each["status"] for each in sweep.records()] == ["running"]
    assert sweep.submit().finish().runs["score"].tolist() == [2]


def test_a_suspended_job_has_not_stalled(site, tmp_path):
    patient = {"recovery": {"stall_seconds": 12}}
    script = own_trainer(site, tmp_path / "script")
    script.arguments += ("--set", "recovery.stall_seconds=25")
    in_processes = {"num_env_processes": 1, "num_cpus_per_env_process": 0.1}
    sweeps = [
        Sweep(site, tmp_path / name, params, seeds=1, **patient).submit("-c2")
        for name, params in {"here": {}, "in processes": in_processes}.items()
    ]
    for sweep in sweeps:
        sweep.wait_until_it_trains(runs=1)
    sweeps.append(script.submit().wait_until_it_trains(runs=1))
    site.output("scontrol", "suspend", numbers := ",".join(each.number for each in sweeps))
    time.sleep(35)
    site.output("scontrol", "resume", numbers)
    time.sleep(3)
    script.brake.unlink()
    assert [each.finish().runs["status"].item() for each in sweeps] == ["finished"] * 3


def test_a_sweep_that_gets_no_further_is_not_requeued_for_ever(site, tmp_path):
    sweep = own_trainer(site, tmp_path).submit().wait_until_it_trains(runs=1)
    for start in (1, 2, 3, 4):
        wait_for(lambda n=start: re.search(rf"start {n}\n(?s:.*)\[ *\d+ s\]", sweep.ask("logs")))
        site.output("scancel", "--batch", "--signal=USR1", sweep.number)
    assert "Not requeued: 3 starts in a row have added nothing" in sweep.wait_for_its_end()
    assert sweep.ask("status").startswith(f"{sweep.job}: failed; started 4 times")


def test_a_sweep_goes_on_after_a_nodes_ray_has_died(site, tmp_path):
    sweep = Sweep(site, tmp_path, recovery={"checkpoint_seconds": 0}).submit(*TWO_NODES)
    wait_for(lambda: len(list(sweep.out.glob("checkpoints/*.pickle"))) == 2)
    next(each for each in site.processes(["n2"]) if each.name() == "raylet").kill()
    sweep.wait_for_a_requeue()
    assert "Ray's node on n2 ended" in sweep.ask("logs")
    sweep.assert_it_ends_as_if_undisturbed()


def test_a_sweep_goes_on_after_slurm_has_found_a_node_down(site, tmp_path):
    sweep = Sweep(site, tmp_path, recovery={"checkpoint_seconds": 0}).submit(*TWO_NODES)
    wait_for(lambda: len(list(sweep.out.glob("checkpoints/*.pickle"))) == 2)
    site.output("scontrol", "update", "nodename=n2", "state=down", "reason=test")
    try:
        wait_for(lambda: sweep.state() == "PENDING")
        for process in site.processes(["n2"]):  # As its reboot would.
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    finally:
        site.run("scontrol", "update", "nodename=n2", "state=resume")  # Unless it is back already.
    sweep.assert_it_ends_as_if_undisturbed()


def test_an_edit_ends_a_requeued_job_even_if_an_earlier_one_was_accepted(site, tmp_path):
    code = Path(shutil.copy(ENVS, tmp_path))
    sweep = Sweep(site, tmp_path, env=f"{code}:Braked").submit(own=["--accept-code-change"])
    sweep.wait_until_it_trains()
    site.output("scancel", "--batch", "--signal=USR1", sweep.number)
    sweep.wait_for_a_requeue()
    code.write_text(code.read_text().replace("0.02", "0.03"))
    assert "--accept-code-change" in sweep.wait_for_its_end()
    assert sweep.ask("status").startswith(f"{sweep.job}: failed; started 2 times")


def test_two_jobs_share_nodes_and_the_end_of_a_third_harms_neither(site, tmp_path):
    (long := tmp_path / ("a long name " * 12)).mkdir()
    sweeps = [
        Sweep(site, tmp_path / name).submit(*nodes, "--mem=4G", env={"TMPDIR": str(long)})
        for name, nodes in {"a": TWO_NODES, "b": ("-c1", "-wn1"), "ended": TWO_NODES}.items()
    ]
    for sweep in sweeps:
        sweep.wait_until_it_trains()
    *others, ended = sweeps
    site.output("scancel", ended.number)
    ended.wait_for_its_end()
    for sweep in others:
        assert sweep.state() == "RUNNING"
        sweep.assert_it_ends_as_if_undisturbed(resumed="")
        assert "start 2" not in sweep.ask("logs")


def test_the_lock_of_a_killed_job_does_not_keep_out_a_job_on_another_node(site, tmp_path):
    """This process stands in for a file server that has not noticed the node's death."""
    sweep = Sweep(site, tmp_path, recovery={"checkpoint_seconds": 0}).submit(*ONE_NODE, "-wn1")
    wait_for(lambda: len(list(sweep.out.glob("checkpoints/*.pickle"))) == 2)
    for process in sorted(site.processes(), key=lambda each: each.create_time()):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "slurmstepd" not in process.name():
                process.kill()
    sweep.wait_for_its_end()
    with (sweep.out / "driver.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert json.loads((sweep.out / "driver.lock.holder").read_text())["host"] == "n1"
        sweep.submit(*ONE_NODE, "-wn2").assert_it_ends_as_if_undisturbed()


OUTSIDER = """
import grpc, sys
method = "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo"
try:
    metadata = [("authorization", "Bearer " + each) for each in sys.argv[2:]]
    grpc.insecure_channel(sys.argv[1]).unary_unary(method)(b"", metadata=metadata, timeout=20)
    print("OK")
except grpc.RpcError as error:
    print(error.code().name)
"""


def test_a_jobs_ray_answers_only_to_its_own_token(site, tmp_path):
    env = {"RAY_AUTH_MODE": "disabled"}
    Sweep(site, tmp_path).submit(*TWO_NODES, env=env).wait_until_it_trains()
    head = next(each for each in site.processes() if each.name() == "gcs_server")
    raylet = next(each for each in site.processes(["n2"]) if each.name() == "raylet")
    address = re.search(r"--gcs-address=(\S+)", " ".join(raylet.cmdline()))[1]
    assert address.startswith(ADDRESSES["n1"])
    token, ask = head.environ()["RAY_AUTH_TOKEN"], (sys.executable, "-c", OUTSIDER, address)
    assert [site.output(*ask, *each) for each in ([], ["guess"])] == ["UNAUTHENTICATED"] * 2
    assert site.output(*ask, token) != "UNAUTHENTICATED"
    assert not any(token in " ".join(each.cmdline()) for each in site.processes())
    assert not (site.home / ".ray").exists()


def test_users_text_stays_text(site, tmp_path):
    text = """a 'b' "c" $(touch ran) `touch ran` #d \\ %j;é"""
    sweep = Sweep(site, tmp_path / text, name=f"{text}\n#SBATCH --time=1")
    sweep.brake.unlink()
    state = {"XDG_STATE_HOME": str(tmp_path / text.replace("\\", ""))}
    site.env, before = site.env | state, site.env
    try:
        sweep.submit("--comment", text, own=["--env", f"NOTE={text}"], cwd=tmp_path)
        assert site.fact(sweep.job, "Comment") == text
        assert site.fact(sweep.job, "TimeLimit") == "UNLIMITED"
        assert len(sweep.finish().runs) == 2
        assert "PASS" in sweep.ask("logs")
    finally:
        site.env = before
    assert not list(tmp_path.rglob("ran"))


def test_bad_input_is_refused_before_any_job_or_training(site, tmp_path):
    sweep = Sweep(site, tmp_path)
    for arguments, message in [
        (("--", "-p", "nowhere"), "invalid partition"),
        (("--", "--tme=3"), "unrecognized option"),
        (("--set", "num_gpus=4"), "GPU"),
        (("--", "--mem=100"), "free on each node: 90 MiB"),
    ]:
        done = site.run("packtune", "submit", *sweep.arguments, "--slurm", *arguments)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
        assert not site.output("squeue", "--noheader")
    sweep.submit("--hold", "-p", "main", env={"SBATCH_PARTITION": "urgent"})
    assert site.fact(sweep.job, "Partition") == "main"
    sweep.ask("stop")
    assert sweep.ask("status").startswith(f"{sweep.job}: cancelled")
    other = site.output("sbatch", "--parsable", "--hold", "--wrap=true")
    assert "no sweep's job" in site.run("packtune", "stop", f"slurm-{other}").stderr
    sweep.out.mkdir()
    site.output("mount", "-t", "tmpfs", "none", sweep.out, on="n2")
    try:
        arguments = *sweep.arguments, "--slurm", "--wait", "--", *TWO_NODES
        done = site.run("packtune", "submit", *arguments)
    finally:
        site.output("umount", sweep.out, on="n2")
    assert (done.returncode, "on n2: does not see" in done.stderr) == (2, True), done.stderr


SHOW_NODES = """
import contextlib
from packtune.cluster.connection import Cluster, RayOptions, Spec
with contextlib.ExitStack() as lifetime:
    nodes = Cluster(RayOptions(simulate_gpus=9), Spec(), lifetime).nodes()
print([(n.cpus, n.gpus, round(n.memory / 0.9 / 2**20)) for n in nodes])
"""


@pytest.mark.parametrize(
    ("line", "nodes"),
    [
        ("sbatch -c1 --mem=3G --gres=gpu:1", [(1, 1, 3072)]),
        ("srun -c2 --mem-per-cpu=900 -G2", [(2, 2, 1800)]),
        ("salloc -c1 --mem-per-gpu=2G -G2", [(1, 2, 4096)]),
        ("sbatch -N2 -n3 --mem-per-cpu=1G -G3", [(2, 2, 2048), (1, 1, 1024)]),
        ("salloc -N2 --ntasks-per-node=2 --gpus-per-task=1 --mem=1G", [(2, 2, 1024)] * 2),
    ],
)
def test_a_plain_command_plans_with_the_allocation(site, tmp_path, line, nodes):
    (script := tmp_path / "show").write_text(f"#!{sys.executable}\n{SHOW_NODES}")
    script.chmod(0o755)
    waits = ["--wait", "--output", tmp_path / "shown"] * line.startswith("sbatch")
    shown = site.output(*line.split(), *waits, script)
    assert ((tmp_path / "shown").read_text().strip() if waits else shown) == str(nodes)


def test_a_job_that_is_submitted_from_another_inherits_nothing_of_it(site, tmp_path):
    sweep, within = Sweep(site, tmp_path), ("srun", "-G1", "--mem=100", "--time=5")
    arguments = *sweep.arguments, "--slurm", "--", *TWO_NODES, "--mem-per-cpu=2G"
    sweep.job = site.output(*within, "packtune", "submit", *arguments)
    assert len({each["node"] for each in sweep.wait_until_it_trains().records()}) == 2


def test_a_plain_run_in_sallocs_shell_trains_on_the_node(site, tmp_path):
    sweep = Sweep(site, tmp_path)
    run = site.start_command("salloc", "-c2", "--mem=4G", "packtune", "run", *sweep.arguments)
    wait_for(lambda: sum(each["steps"] > 0 for each in sweep.records()) == 2)
    assert any(each.name().startswith("ray::") for each in site.processes())
    assert not any(each.name().startswith("ray::") for each in site.processes(["login"]))
    sweep.brake.unlink()
    assert "PASS  runs: 2 finished" in run.communicate(timeout=200)[0]
