"""What packtune reads from Slurm and writes for it. tests/on_slurm has a real one."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from packtune import process_state
from packtune.cli.main import app
from packtune.cluster.launchers.base import REQUEST
from packtune.cluster.slurm import commands, granted, supervisor
from packtune.cluster.slurm.allocation import reaches_beyond_this_machine
from packtune.cluster.slurm.commands import QueuedJob, gpu_count
from packtune.cluster.slurm.options import read_options, seconds_of
from packtune.cluster.slurm.script import batch_script
from packtune.cluster.slurm.sizing import size_job
from packtune.engines.trainer import RunFailure
from packtune.errors import BadInput, ProcessKilled
from packtune.hyperparameters.values import GIB, MIB
from packtune.resources.machines import nodes
from packtune.resources.machines.cards import Card
from packtune.resources.machines.nodes import Node, this_machine
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import ROOT, probe, tiny, train, training_for


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--account=a --mem-bind local --time-min=5 --gres-flags=x", (1, None, None, None)),
        ("-N2 -c 8 --gres=gpu:a100:2,nic:1 --mem=16G", (2, 8, 2, 16 * GIB)),
        ("--nodes 2-4 -n6 -c2 -G v100:3 --mem 500", (2, 6, 2, 500 * MIB)),
        ("--ntasks-per-node=4 --gpus-per-task=1 --mem-per-gpu=2gb", (1, 4, 4, 8 * GIB)),
        ("--gpus-per-node=2 --cpus-per-gpu=6", (1, 12, 2, None)),
        ("--exclusive --mem=0 --gres gpu", (1, 0, 1, 0)),
        ("--exclusive=user --cpus-per-t=3", (1, 3, None, None)),
    ],
)
def test_options_say_what_each_node_gets(line, expected):
    assert read_options(line.split())[:4] == expected


def test_sbatchs_variables_count_unless_an_option_outranks_them(monkeypatch):
    monkeypatch.setenv("SBATCH_GRES", "gpu:3")
    assert (read_options([]).gpus, read_options(["--gres=gpu:1"]).gpus) == (3, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--array=1-4"], "one job runs the whole sweep"),
        (["--wrap", "ls"], "--print"),
        (["--signal=TERM@60"], "B:USR1@SECONDS"),
        (["--comment=a\n#SBATCH -t1"], "cannot be an option"),
        (["-N1", ":", "-N1"], "cannot be an option"),
        (["-N99999"], "--nodes: expected 0 to 1024"),
        (["--mem=lots"], "a size such as 16G"),
        (["-W"], "put --wait before"),
        (["--exclusive", str(ROOT / ".ci/run")], "sbatch would run"),
        (["-c"], "expected one argument"),
    ],
)
def test_an_option_that_cannot_work_is_refused(arguments, message):
    with pytest.raises(BadInput, match=message):
        read_options(arguments)


@given(st.integers(0, 30), st.integers(0, 23), st.integers(1, 59))
def test_every_form_of_a_time_limit_gives_its_seconds(days, hours, minutes):
    total = (24 * days + hours) * 60 + minutes
    forms = [f"{total}", f"{total - 1}:01", f"{24 * days + hours}:{minutes}:00"]
    forms += [f"{days}-{hours}:{minutes}", f"{days}-{hours}:{minutes}:0"]
    assert set(map(seconds_of, forms)) == {60 * total}
    assert seconds_of(f"{days}-{hours + 1}") == 3600 * (24 * days + hours + 1)
    assert set(map(seconds_of, ["", "0", "UNLIMITED"])) == {None}


def test_gpus_are_counted_as_sinfo_and_scontrol_write_them():
    texts = "(null)", "", "gpu:2(IDX:0,3)", "gpu:a100:4(S:0-1),gpu:t4:1,shard:gpu:8", "mps:100"
    assert list(map(gpu_count, texts)) == [0, 0, 2, 5, 0]


def sized(line="", sizes=(), params=None, **keys):
    prepared, asked = prepare(tiny(params, **keys)), read_options(line.split())
    return size_job(lambda each: prepared.plan(each)[1], asked, sizes, Node("", 0)).options


SMALL, LARGE = Node("cpu", 4, 0, 4500 * MIB), Node("gpu", 64, 4, 256 * GIB)


def test_a_job_asks_for_what_the_sweep_can_use_and_the_partition_has():
    assert sized(seeds=1) == ["--cpus-per-task=1", "--mem=3G"]
    assert sized(sizes=[SMALL, LARGE], seeds=64) == ["--cpus-per-task=8", "--mem=8G"]
    assert sized(sizes=[SMALL], seeds=64) == ["--cpus-per-task=4", "--mem=4500"]
    assert sized("-N2", seeds=4) == ["--cpus-per-task=2", "--mem=4G"]
    assert sized(sizes=[Node("without a count of memory", 4)], seeds=2) == ["--cpus-per-task=2"]
    assert sized("-c16 --mem-per-cpu=1G", seeds=64) == []
    assert sized(params={"num_cpus_for_main_process": 12}, seeds=9)[0] == "--cpus-per-task=12"


def test_a_job_gets_the_gpus_that_one_trial_needs():
    assert "gpus" not in str(sized(params={"num_gpus": "auto"}))
    for share in (0.25, {"grid": [0, 0.25]}):
        assert sized(sizes=[SMALL, LARGE], params={"num_gpus": share})[0] == "--gpus-per-node=1"
    assert "gpus" not in str(sized("-G2", params={"num_gpus": 0.25}))
    for line, sizes in [("", [SMALL]), ("--gpus=0", [LARGE])]:
        with pytest.raises(BadInput, match="GPU"):
            sized(line, sizes, {"num_gpus": 0.25})


TEXT = st.text(st.characters(categories=["L", "N", "P", "S"]) | st.sampled_from(" \"'\\#$`%"))


@given(st.text(), TEXT, TEXT)
def test_text_stays_text_in_the_script(name, place, comment):
    """Within double quotes, shlex reads a directive as sbatch does."""
    folder = Path(f"/x{place}")
    lines = batch_script(name, folder, [f"--comment={comment}", "-p", "gpu"], 120).splitlines()
    directives = [shlex.split(each)[1:] for each in lines if each.startswith("#SBATCH")]
    assert directives[4:] == [["--signal=B:USR1@30"], [f"--comment={comment}"], ["-p", "gpu"]]
    assert directives[1][0].replace("%%", "%") == f"--output={folder}/%j.log"
    assert shlex.split(lines[-1])[-1] == str(folder)


def test_print_needs_no_slurm_and_keeps_secrets_out_of_the_script(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    spec = tiny(env=probe("TakesOneDict"), env_config={"length": 3, "api_key": "hunter2hunter2"})
    (tmp_path / "spec.json").write_text(json.dumps(spec))

    def submit(*options):
        arguments = ["submit", str(tmp_path / "spec.json"), "--slurm", *options]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    script = submit("--print", "--", "-t", "5")
    assert subprocess.run(["/bin/bash", "-n"], input=script, text=True).returncode == 0
    request = Path(shlex.split(script.splitlines()[-1])[-1], REQUEST)
    assert ("hunter2" in script, "hunter2" in request.read_text()) == (False, True)
    assert request.parent.stat().st_mode & 0o077 == 0
    for options, message in [
        ([], "sbatch is not on the PATH"),
        (["--pip", "x"], "install the package there"),
        (["--print", "--env", "A=b"], "never written into a script"),
        (["--env", "A=b", "--", "--export=NONE"], "--export=ALL"),
    ]:
        with pytest.raises(BadInput, match=message):
            submit(*options)
    assert len(list(tmp_path.rglob(REQUEST))) == 1


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (8, 4, None)),
        ({"CPUS_ON_NODE": 2, "MEM_PER_NODE": 1000}, (2, 0, 1000)),
        ({"CPUS_ON_NODE": 3, "MEM_PER_CPU": 100, "GPUS_ON_NODE": 1}, (3, 1, 300)),
        ({"CPUS_ON_NODE": 3, "MEM_PER_GPU": 100, "GPUS_ON_NODE": 2}, (3, 2, 200)),
        ({"CPUS_ON_NODE": 8, "MEM_PER_NODE": 0}, (8, 4, None)),
    ],
)
def test_a_machine_is_what_slurm_has_granted_of_it(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(nodes, "visible_cards", lambda: [Card(GIB, 9.0, False)] * 4)
    monkeypatch.setattr(nodes, "cpu_limits", list)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    whole = this_machine().memory
    os.environ.update({f"SLURM_{name}": str(each) for name, each in variables.items()})
    machine, (cpus, gpus, mebibytes) = this_machine(), expected
    memory = int(0.9 * mebibytes * MIB) if mebibytes else whole
    assert (machine.cpus, machine.gpus, machine.memory) == (cpus, gpus, memory)


@pytest.mark.parametrize("options", [[], ["--cpus", "2"]])
def test_a_plan_under_srun_alone_keeps_to_the_jobs_memory(tmp_path, monkeypatch, options):
    (tmp_path / "spec.json").write_text(json.dumps(tiny()))
    command = ["plan", str(tmp_path / "spec.json"), *options]
    os.environ.update(SLURM_JOB_ID="7", SLURMD_NODENAME="n2", SLURM_STEP_ID="0")
    held = [Node("n1", 0, memory=64 * GIB), Node("n2", 0, memory=8 * GIB)]
    monkeypatch.setattr(granted, "allocated_nodes", lambda _: held)
    assert CliRunner().invoke(app, command).exit_code == 0
    held[1] = Node("n2", 0, memory=50 * MIB)
    with pytest.raises(BadInput, match="free on each node: 45 MiB"):
        CliRunner().invoke(app, command, catch_exceptions=False)


@pytest.mark.parametrize(
    ("variables", "reaches"),
    [
        ({"SLURM_JOB_NUM_NODES": "1", "SLURMD_NODENAME": "n1"}, False),
        ({"SLURM_JOB_NUM_NODES": "2", "SLURMD_NODENAME": "n1"}, True),
        ({"SLURM_JOB_NUM_NODES": "1"}, True),
        ({"SLURM_JOB_NUM_NODES": "2", "SLURM_STEP_ID": "0"}, False),
        ({"SLURM_JOB_NUM_NODES": "2", "SLURM_STEP_ID": "4294967290"}, True),
        ({}, False),
    ],
)
def test_only_a_jobs_script_or_shell_uses_its_other_nodes(variables, reaches):
    assert not reaches_beyond_this_machine()
    os.environ.update(variables | {"SLURM_JOB_ID": "7"})
    assert reaches_beyond_this_machine() == reaches


def test_slurms_repeated_sigterm_does_not_cut_saving_short(monkeypatch):
    (interruption := process_state.Interruption())(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        interruption(signal.SIGTERM)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    interruption(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        interruption(signal.SIGINT)


OUTLIVES = """
import multiprocessing, os, signal, subprocess, time
from packtune.process_state import has_outlived_sigterm, outlive_sigterm
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
outlive_sigterm()
assert not has_outlived_sigterm()
os.kill(os.getpid(), signal.SIGTERM)
forks = multiprocessing.get_context("fork")
is_up, program = forks.Event(), subprocess.Popen(["sleep", "20"])
(fork := forks.Process(target=lambda: (is_up.set(), time.sleep(20)))).start()
is_up.wait(), fork.terminate(), program.terminate(), fork.join()
print(has_outlived_sigterm(), fork.exitcode, program.wait())
"""


def test_a_process_that_outlives_sigterm_can_still_end_its_children_with_it():
    said = subprocess.check_output([sys.executable, "-c", OUTLIVES], text=True)
    assert said == "True -15 -15\n"


def test_an_env_that_fails_after_the_jobs_sigterm_does_not_fail_its_run(tmp_path, monkeypatch):
    monkeypatch.setattr(process_state, "_terminations", [signal.SIGTERM])
    training = training_for(tiny(), tmp_path)
    training.advance(0)
    training._trainer.members[0].failure = "its simulator has gone"
    with pytest.raises(ProcessKilled):
        training.advance(1e-9)
    training.close(save=False)
    assert [each["status"] for each in training.report()["runs"].values()] == ["running"]


def test_an_evaluation_that_fails_after_the_jobs_sigterm_is_made_again(tmp_path, monkeypatch):
    spec = tiny(final_evaluation={"episodes": 2})
    with monkeypatch.context() as patch:
        patch.setattr(process_state, "_terminations", [signal.SIGTERM])
        training = training_for(spec, tmp_path)
        training.advance(0)
        training._trainer.evaluate = lambda keys, _: dict.fromkeys(keys, RunFailure("failed", "x"))
        with pytest.raises(ProcessKilled):
            training.advance(60)
        training.close(save=False)
    runs = train(spec, tmp_path).runs
    assert (runs["status"].item(), runs["evaluation.score"].item() > 0) == ("finished", True)


def test_a_busy_controller_is_asked_again_but_not_for_a_job(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "_PAUSE_SECONDS", 0)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("scontrol", "sbatch"):
        script = '[ -e "$0.asked" ] && echo done && exit; : >"$0.asked"; echo "$1" >&2; exit 1'
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
    assert commands.slurm("scontrol", "Socket timed out on send/recv operation") == "done\n"
    with pytest.raises(commands.NoAnswer):
        commands.slurm("sbatch", "Socket timed out on send/recv operation")
    (tmp_path / "scontrol.asked").unlink()
    with pytest.raises(BadInput, match="Access denied"):
        commands.slurm("scontrol", "Access denied")


RUNNING, ENDING = (QueuedJob(state, "None", False, 0, "") for state in ("RUNNING", "COMPLETING"))
USR1, TERM, INT = signal.SIGUSR1, signal.SIGTERM, signal.SIGINT


@pytest.mark.parametrize(
    ("status", "signals", "job", "work", "ends_with", "requeues"),
    [
        (0, {USR1}, RUNNING, (9, True), 0, False),
        (1, set(), RUNNING, (9, True), 1, False),
        (2, set(), RUNNING, (0, False), 2, False),
        (130, {USR1}, RUNNING, (9, False), None, True),
        (130, {USR1, INT}, RUNNING, (9, False), 130, False),
        (130, {USR1}, ENDING, (9, False), 130, False),
        (None, {USR1, TERM}, None, (9, False), 130, False),
        (None, {TERM}, ENDING._replace(reason="TimeLimit"), (9, False), None, True),
        (None, {TERM}, ENDING._replace(is_preempted=True), (0, False), None, True),
        (None, {TERM}, ENDING._replace(restarts=1), (0, False), None, False),
        (-9, set(), RUNNING, (9, False), None, True),
        (1, set(), RUNNING, (0, False), 1, False),
    ],
)
def test_a_job_requeues_only_a_sweep_that_should_go_on(
    tmp_path, monkeypatch, status, signals, job, work, ends_with, requeues
):
    (tmp_path / "submission").mkdir()
    (tmp_path / "submission" / REQUEST).write_text('{"spec": {}, "out": "out"}')
    called = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(supervisor, "queued_job", lambda _: job)
    monkeypatch.setattr(supervisor, "work_in", lambda _: work[0])
    monkeypatch.setattr(supervisor, "is_complete", lambda _: work[1])
    monkeypatch.setattr(supervisor, "slurm", lambda *command: called.append(command))
    start = supervisor.Supervisor(tmp_path / "submission")
    start._signals = signals
    assert start._conclude(status) == ends_with
    assert called == [("scontrol", "requeue", "7")] * requeues
