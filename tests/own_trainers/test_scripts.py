"""Sweeps of real scripts, through the whole driver."""

import json
import os
import struct
import subprocess
import sys

import pytest
from tensorboardX import RecordWriter, SummaryWriter
from tensorboardX.proto.event_pb2 import Event

import packtune
from packtune.engines.own import processes, trainer, variables
from packtune.engines.own.reports import BadReport
from packtune.engines.own.scripts.sources import ScriptReports
from packtune.engines.trainer import Allocation
from packtune.errors import ProcessKilled
from packtune.resources.machines.cards import Card
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import wait_for
from tests.own_trainers.scripts import is_gone, only_run, script, sweep, work_file

pytestmark = pytest.mark.usefixtures("without_ray")

CLIMBS = """
rate, seed, budget = map(float, sys.argv[1:])
for steps in range(10, int(budget) + 1, 10):
    say(steps, score=rate * steps + seed / 100, cost=-rate)
pathlib.Path("model").write_text("saved after the last report")
"""


def climbing(folder, **keys):
    usual = {"params": {"rate": {"grid": [1, 3, 2]}}, "seeds": 2, "stop": {"steps": 40}}
    return script(folder, CLIMBS, "{rate}", "{seed}", "{steps}", **usual | keys)


def test_a_script_is_ranked_confirmed_rerun_reported_and_exported(tmp_path):
    checks = {"reruns": 1, "confirm_seeds": 1, "finalists": 1, "reward": 100}
    done = sweep(climbing(tmp_path, checks=checks, metrics=["cost"], loggers=["tensorboard"]))
    assert done.configs[["rate", "metrics.cost"]].to_numpy().tolist() == [[3, -3], [2, -2], [1, -1]]
    assert done.configs["score"][0] == pytest.approx(120.015)
    assert [each.outcome for each in packtune.check(done)] == ["pass"] * 3
    assert set(done.runs["steps"]) == {40}
    assert len(list((tmp_path / "out").glob("work/*/files/model"))) == len(done.runs) == 14
    from tests.helpers import render

    for form in ("table", "markdown", "html", "json", "csv"):
        assert done.configs["config_id"][0].encode() in render(done, form)
    (remark,) = packtune.export(tmp_path / "out", tmp_path / "best")
    assert os.path.exists(remark.rpartition(" ")[2] + "/model")
    again = packtune.run(tmp_path / "best" / "spec.yaml", tmp_path / "again")
    assert again.configs["score"].tolist() == [done.configs["score"][0]]


def test_the_rerun_check_fails_for_a_script_that_does_not_repeat(tmp_path):
    done = sweep(script(tmp_path, "say(1, score=time.time())", checks={"reruns": 1}))
    assert {each.check: each.outcome for each in packtune.check(done)}["reruns"] == "fail"


def test_a_value_is_one_argument_and_files_are_found_beside_the_spec(tmp_path):
    text = f"a b; touch {tmp_path}/ran $(id) `id` {{seed}} 'q\"\n*"
    body = "pathlib.Path('seen').write_text(json.dumps(sys.argv[1:])); say(1, score=1)"
    (tmp_path / "map.txt").touch()
    (tmp_path / "runs").mkdir()
    arguments = "{text}", "--map=map.txt", "--log=runs", "{params}", "--off{off?}", "{env}"
    only_run(script(tmp_path, body, *arguments, params={"text": text, "off": False}, env="Mine-v0"))
    assert json.loads(work_file(tmp_path, "files/seen").read_text()) == [
        text,
        f"--map={tmp_path}/map.txt",
        "--log=runs",
        json.dumps({"text": text, "off": False}),
        "Mine-v0",
    ]
    assert not (tmp_path / "ran").exists()


def test_a_script_gets_its_threads_and_no_card_without_a_share(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    body = "say(1, score=int(os.environ['OMP_NUM_THREADS'] + os.environ['CUDA_VISIBLE_DEVICES']))"
    assert only_run(script(tmp_path, body, params={"num_cpus": 2}), cpus=4)["score"] == 2


FAKE_TORCH = """
class cuda:
    calls, fractions = [], {}
    _lazy_call = calls.append
    device_count = staticmethod(lambda: 1)
    set_per_process_memory_fraction = staticmethod(lambda part, card: print("cap", part, card))
"""


def test_a_share_caps_torch_when_it_first_uses_cuda_and_sets_jaxs_fraction(tmp_path, monkeypatch):
    monkeypatch.setattr(variables, "visible_cards", lambda: [Card(8 * 2**30, 9.0, False)])
    monkeypatch.setattr(variables.ray_compat, "granted_gpu_ids", lambda: [3])
    (tmp_path / "torch.py").write_text(FAKE_TORCH)
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    found = variables.trainer_variables(Allocation(share=5000), 1, 1, [tmp_path])
    assert (found["CUDA_VISIBLE_DEVICES"], found["XLA_PYTHON_CLIENT_MEM_FRACTION"]) == (
        "3",
        "0.4062",
    )
    program = "import importlib.util as u; u.find_spec('torch'); import torch; print('imported'); "
    program += "[call() for call in torch.cuda.calls]"
    printed = subprocess.check_output([sys.executable, "-c", program], env=found, text=True)
    assert printed.splitlines() == ["theirs", "imported", "cap 0.4062 0"]
    simulated = variables.trainer_variables(Allocation(5000, simulated=True), 1, 1, [])
    assert simulated["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.slow
def test_the_real_torch_takes_the_cap_for_its_first_use_of_cuda():
    found = variables.trainer_variables(Allocation(5000, simulated=True), 1, 1, [])
    program = "import torch; print([c.__module__ for c, _ in torch.cuda._queued_calls])"
    assert b"sitecustomize" in subprocess.check_output([sys.executable, "-c", program], env=found)


LOGS_EPISODES = """
from tensorboardX import SummaryWriter
with SummaryWriter("runs/a") as writer:
    for steps in range(1, 5001):
        writer.add_scalar("charts/episodic_return", steps, steps)
    writer.add_scalar("eval/success", 0.5, 5000)
"""


def test_a_tensorboard_tag_is_the_score_and_a_late_one_is_a_metric(tmp_path):
    keys = {"score": "charts/episodic_return", "metrics": ["eval/success"]}
    run = only_run(script(tmp_path, LOGS_EPISODES, **keys))
    assert (run["score"], run["episodes"], run["metrics.eval/success"]) == (4950.5, 5000, 0.5)
    assert run["iterations"] < 2000


@pytest.mark.long
def test_a_score_that_never_comes_is_an_error_that_lists_the_tags(tmp_path):
    error = only_run(script(tmp_path, LOGS_EPISODES, score="charts/episode_return"))["error"]
    assert "it wrote charts/episodic_return, eval/success; did you mean 'charts/episodic" in error


def test_an_event_file_is_read_as_it_grows_in_both_encodings(tmp_path):
    plain, tensor = Event(step=1), Event(step=2)
    plain.summary.value.add(tag="score", simple_value=1.5)
    value = tensor.summary.value.add(tag="score").tensor
    value.dtype, value.tensor_content = 1, struct.pack("<f", 2.5)
    writer = RecordWriter(str(tmp_path / "whole"))
    for event in (plain, tensor):
        writer.write(event.SerializeToString())
    writer.close()
    (tmp_path / "old.tfevents").write_bytes(content := (tmp_path / "whole").read_bytes())
    source, found = ScriptReports("score", "steps", [], tmp_path), []
    for size in range(len(content) + 1):
        (tmp_path / "new.tfevents").write_bytes(content[:size])
        found += source.from_files(is_last=True)
    assert [each[:2] for each in found] == [(1, 1.5), (2, 2.5)]


@pytest.mark.parametrize(
    ("body", "status", "error"),
    [
        (
            "say(1, score=1)\nraise KeyError('lost')",
            "failed",
            "| KeyError: 'lost'",
        ),
        ("print('one'); print('two'); exit(3)", "failed", "status 3; its last lines: one | two"),
        ("print('hello')", "failed", "no TensorBoard scalar under its working folder, and no JSON"),
        ("print(json.dumps({'score': 1, 'step': 2}))", "failed", "script.steps names that key"),
        ("say(0, score=1)", "failed", "every score at step 0"),
        ("say(1, score=1); say(2, score=float('nan'))", "diverged", "its score is not finite"),
        ("while True: say(1, reward=1); time.sleep(0.05)", "failed", "it wrote reward"),
    ],
)
def test_a_script_that_goes_wrong_ends_with_the_cause(tmp_path, body, status, error):
    stall = 1 if "while" in body else 60
    run = only_run(script(tmp_path, body, recovery={"stall_seconds": stall}))
    assert (run["status"], error in run["error"]) == (status, True), run["error"]


@pytest.mark.parametrize(
    ("body", "kind"),
    [("os.kill(os.getpid(), 9)", ProcessKilled), ("exit('CUDA out of memory.')", MemoryError)],
)
def test_a_kill_or_a_lack_of_memory_is_raised_for_the_driver_to_retry(tmp_path, body, kind):
    with pytest.raises(kind):
        sweep(script(tmp_path, body))


def test_other_output_is_no_report_and_the_log_keeps_its_start_and_end(tmp_path):
    body = """
    print("first line\\n{not json}\\n{'steps': 1, 'score': 5}\\n[1]")
    sys.stdout.buffer.write(b"{\\xff\\n" + b"{" * 5_000_000 + b"\\n")
    print(' 50%|##  |\\r{"steps": 7, "score": 3, "text": "x"}', end="")
    """
    assert only_run(script(tmp_path, body))["score"] == 3
    log = work_file(tmp_path, "output.log").read_bytes()
    assert len(log) <= processes.MAX_LOG
    assert b"first line" in log[:500]
    assert log.endswith(b'"x"}')


WITH_CHILD = """
import signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
pathlib.Path("pids").write_text(f"{os.getpid()} {child.pid}")
say(10, score=1)
"""


@pytest.mark.parametrize(
    ("rest", "keys", "status"),
    [
        ("time.sleep(600)", {"recovery": {"stall_seconds": 2}}, "failed"),
        ("say(20, score=2); time.sleep(600)", {"stop": {"steps": 10}}, "finished"),
        ("", {}, "finished"),
    ],
)
def test_a_stall_a_stop_or_an_exit_ends_the_whole_group(tmp_path, monkeypatch, rest, keys, status):
    monkeypatch.setattr(processes, "_GRACE_SECONDS", 0.2)
    assert only_run(script(tmp_path, WITH_CHILD + rest, **keys))["status"] == status
    wait_for(lambda: all(map(is_gone, work_file(tmp_path, "files/pids").read_text().split())), 10)


SPAWNS = "setsid sleep 60 & echo $! >>pids; while :; do sleep 60 & echo $! >>pids; sleep .1; done"
STARTS_AND_DIES = f"""
import os, pathlib, psutil, time
from packtune.engines.own.processes import *
launch = Launch(["bash", "-c", {SPAWNS!r}], os.environ, Path())
group = ProcessGroup(launch, Path("scratch").absolute(), OutputLog(Path("log")), Mask())
while not os.path.exists("pids") or len(open("pids").readlines()) < 4:
    time.sleep(0.01)
# As a worker of Ray does when it exits.
for child in psutil.Process().children():
    child.kill()
os.kill(os.getpid(), 9)
"""


def test_all_of_a_scripts_processes_die_with_the_one_that_started_it(tmp_path):
    (tmp_path / "scratch").mkdir()
    subprocess.run([sys.executable, "-c", STARTS_AND_DIES], cwd=tmp_path)
    wait_for(lambda: not (tmp_path / "scratch").exists(), 10)
    pids = (tmp_path / "pids").read_text().split()
    assert len(pids) >= 4
    assert all(map(is_gone, pids))


def test_one_that_ends_short_of_its_budget_is_done_until_that_grows(tmp_path):
    body = "open('starts', 'a').write('x'); say(1, score=0); say(int(sys.argv[1]) // 2, score=1)"
    spec = script(tmp_path, body, "{steps}", stop={"steps": 100})
    assert [only_run(spec)["steps"] for _ in range(2)] == [50, 50]
    run = only_run(spec, "stop.steps=200")
    assert (run["steps"], run["iterations"], run["resumed"]) == (100, 2, None)
    assert [note.split(",")[0] for note in run["notes"]] == [
        "the command ended by itself",
        "started again from its first step",
    ]
    assert work_file(tmp_path, "files/starts").read_text() == "xx"


@pytest.mark.parametrize(
    ("rest", "note"),
    [("exit('no display')", "after its last step"), ("while True: say(99, score=9)", "past stop")],
)
def test_what_follows_the_budget_costs_a_run_nothing(tmp_path, monkeypatch, rest, note):
    monkeypatch.setattr(trainer, "_OVERRUN_SECONDS", 0.1)
    run = only_run(script(tmp_path, f"say(10, score=1)\n{rest}", "{steps}", stop={"steps": 10}))
    assert (run["status"], run["score"], note in run["notes"][0]) == ("finished", 1, True)


def test_halving_prunes_scripts_and_the_others_start_again(tmp_path):
    search = {"method": "optuna", "samples": 4, "batch": 4, "halving": True}
    done = sweep(climbing(tmp_path, params={"rate": {"uniform": [1, 2]}}, search=search, seeds=1))
    runs = done.runs.sort_values("rate")
    assert runs[["status", "steps"]].to_numpy().tolist() == [["pruned", 10]] * 3 + [
        ["finished", 40]
    ]
    assert "started again" in runs["notes"].iloc[-1][0]
    history = done.history[done.history["run_id"] == runs["run_id"].iloc[-1]]
    assert history["steps"].tolist() == [10, 20, 30, 40]


def test_a_changed_script_is_not_mixed_with_the_old_runs(tmp_path):
    spec = climbing(tmp_path, params={"rate": 1}, seeds=1)
    sweep(spec)
    assert len(sweep(spec, "seeds=2").runs) == 2
    (tmp_path / "train.py").write_text((tmp_path / "train.py").read_text() + "# changed")
    with pytest.raises(packtune.BadInput, match=r"train\.py has changed"):
        sweep(spec, "seeds=3")


@pytest.mark.parametrize(
    ("argument", "last", "score"), [("{steps}", 10, 9), ("{steps}", 12, 9), ("10", 10, 9)]
)
def test_at_its_budget_it_may_still_save_and_evaluate(tmp_path, argument, last, score):
    body = f"say(10, score=1); time.sleep(0.6); open('model', 'w'); say({last}, score=9)"
    run = only_run(script(tmp_path, body, argument, stop={"steps": 10}))
    assert (run["score"], run["notes"]) == (score, ())
    assert work_file(tmp_path, "files/model").exists()


def test_one_that_was_not_told_its_budget_is_scored_there(tmp_path):
    run = only_run(script(tmp_path, "say(10, score=1); say(20, score=9)", stop={"steps": 10}))
    assert (run["score"], run["steps"]) == (1, 10)


@pytest.mark.parametrize("parts", [1, 10])
def test_reports_that_move_with_a_longer_budget_are_no_resume(tmp_path, parts):
    body = f"""
    budget = int(sys.argv[1])
    for part in range(1, {parts} + 1):
        say(budget * part // {parts}, episode_return=budget)
    """
    spec = script(tmp_path, body, "{steps}", score="episode_return", stop={"steps": 100})
    sweep(spec)
    run = only_run(spec, "stop.steps=300")
    assert (run["score"], run["iterations"], run["resumed"]) == (300, parts, None)


def test_a_report_counts_after_other_text_and_must_be_a_number(tmp_path):
    body = "print('progress 10%', end=''); say(5, score=json.loads(sys.argv[1]))"
    runs = sweep(script(tmp_path, body, "{x}", params={"x": {"grid": ["3", '"3"']}})).runs
    assert runs["score"].dropna().tolist() == [3]
    assert runs["error"].dropna().tolist() == ["'score' must be one number; found '3'"]


def test_a_tag_of_two_writers_must_be_named_with_its_folder(tmp_path):
    for name, score in (("ret", None), ("eval/ret", 50)):
        reports = ScriptReports(name, "steps", [], folder := tmp_path / str(score))
        for writer, value in (("eval", 50), ("train", 1)):
            with SummaryWriter(str(folder / writer)) as events:
                events.add_scalar("ret", value, 10)
        if score:
            assert [each.score for each in reports.from_files(True)] == [score]
        else:
            with pytest.raises(BadReport, match="both eval and train have 'ret'"):
                list(reports.from_files(True))


def test_a_file_that_all_runs_may_write_gets_a_warning(tmp_path):
    (tmp_path / "results.json").touch()
    warned = prepare(script(tmp_path, "", "--out=results.json")).warnings
    assert "name it {folder}/results.json" in "".join(warned)
    assert not prepare(script(tmp_path, "", "--in={spec_folder}/results.json")).warnings
