"""Checkpoints, resuming and faults, within one trial."""

import dataclasses
import errno
from unittest import mock

import numpy as np
import pytest

from packtune.analysis.sweep import load
from packtune.engines.fused.stack import Stack
from packtune.engines.trainer import Allocation, IterationResult
from packtune.errors import SweepError
from packtune.hyperparameters.values import GIB
from packtune.store.folder import Folder
from packtune.sweeps.preparation.preparing import prepare
from packtune.worker.jobs import Job, TrialSpec
from packtune.worker.training import Training
from tests.helpers import (
    fingerprints,
    learnt,
    probe,
    render,
    tiny,
    train,
    training_for,
    write_manifest,
)

STATEFUL = {"normalize_observations": True, "normalize_rewards": True, "precision": "fp16-mixed"}
STATEFUL |= {"lr_schedule": "linear", "schedule_steps": 1000, "evaluation_interval": 2}


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", probe("Drift")])
@pytest.mark.slow
@pytest.mark.long_except("CartPole-v1")
def test_a_resumed_run_equals_an_uninterrupted_one_in_another_stack_and_folder(tmp_path, env):
    whole = train(tiny(STATEFUL, env=env, seeds=3, stop={"iterations": 7}), tmp_path / "whole")
    train(tiny(STATEFUL, env=env, seeds=[3, 1], stop={"iterations": 3}), tmp_path / "first")
    (tmp_path / "first").rename(tmp_path / "moved")
    resumed = train(tiny(STATEFUL, env=env, seeds=3, stop={"iterations": 7}), tmp_path / "moved")
    assert learnt(resumed).equals(learnt(whole))
    assert list(resumed.runs["resumed"].fillna("no")) == ["exactly", "no", "exactly"]


@pytest.mark.long
def test_extending_50_000_steps_to_100_000_equals_running_them_at_once(tmp_path):
    params = {"num_envs_per_env_runner": 64, "train_batch_size": 4096, "minibatch_size": 1024}
    train(tiny(params, stop={"steps": 50_000}), tmp_path / "extended")
    sweeps = [
        train(tiny(params, stop={"steps": 100_000}), tmp_path / n) for n in ("extended", "once")
    ]
    assert sweeps[0].runs["resumed"].item() == "exactly"
    assert learnt(sweeps[0]).equals(learnt(sweeps[1]))


def test_a_record_that_is_ahead_of_its_checkpoint_repeats_no_row(tmp_path):
    train(tiny(stop={"iterations": 2}), tmp_path / "crashed")
    (checkpoint,) = (tmp_path / "crashed" / "checkpoints").iterdir()
    early = checkpoint.read_bytes()
    train(tiny(stop={"iterations": 4}), tmp_path / "crashed")
    checkpoint.write_bytes(early)
    sweeps = [train(tiny(stop={"iterations": 5}), tmp_path / name) for name in ("crashed", "whole")]
    assert learnt(sweeps[0]).equals(learnt(sweeps[1]))


def test_a_damaged_checkpoint_only_costs_time_and_the_report_names_it(tmp_path):
    first = fingerprints(train(tiny(), tmp_path))
    (checkpoint,) = (tmp_path / "checkpoints").iterdir()
    content = bytearray(checkpoint.read_bytes())
    content[content.index(b"weights") + 200] ^= 1  # A weight: the file still unpickles.
    checkpoint.write_bytes(content)
    again = train(tiny(), tmp_path)
    assert fingerprints(again) == first
    assert f"checkpoints/{checkpoint.name} is damaged" in render(again, "table").decode()
    assert (tmp_path / "set-aside" / "checkpoints" / checkpoint.name).read_bytes() == content


def test_a_clean_stop_stores_the_very_last_iteration(tmp_path):
    training = training_for(tiny(), tmp_path)
    training.advance(1e-9)
    training.close(save=True)
    assert load(tmp_path).runs[["status", "iterations"]].iloc[0].tolist() == ["running", 1]
    assert train(tiny(), tmp_path).runs["resumed"].item() == "exactly"


def test_an_env_that_cannot_be_saved_resumes_inexactly_with_its_counters(tmp_path):
    env = probe("ForgetsItsState")
    before = train(tiny(env=env), tmp_path).history
    after = train(tiny(env=env, stop={"iterations": 4}), tmp_path)
    assert after.runs["resumed"].item() == "inexactly"
    assert after.history[:3].equals(before)
    assert after.history["kl_coeff"].iloc[3] == before["kl_coeff"].iloc[2] / 2


def test_an_env_that_does_not_load_resumes_inexactly_and_the_record_says_why(tmp_path):
    train(tiny(env=probe("NeverLoads")), tmp_path)
    run = train(tiny(env=probe("NeverLoads"), stop={"iterations": 4}), tmp_path).runs.iloc[0]
    assert (run["resumed"], run["iterations"]) == ("inexactly", 4)
    assert "this pickles, and does not load" in run["notes"][0]


def test_a_checkpoint_over_its_allowance_is_not_kept(tmp_path):
    training = training_for(tiny(), tmp_path)
    training._saver._trial_spec = dataclasses.replace(training._trial_spec, allowance=1000)
    training.advance(float("inf"))
    assert not (tmp_path / "checkpoints").exists()
    assert "checkpoint_disk" in load(tmp_path).runs["notes"].item()[-1]


@pytest.mark.parametrize(
    ("fault", "status", "error"),
    [
        ("raises", "failed", "RuntimeError: the pole snapped (probe_envs.py:"),
        ("hangs", "failed", "did not answer for 1 s"),
        ("nan_reward", "diverged", "not finite"),
        ("nan_observation", "diverged", "not finite"),
    ],
)
@pytest.mark.slow
def test_a_fault_ends_one_run_of_a_stack(tmp_path, fault, status, error):
    def sweep(victim):
        config = {"fault": fault, "victim": victim}
        spec = tiny(env=probe("Faulty"), env_config=config, seeds=3, recovery={"stall_seconds": 1})
        return train(spec, tmp_path / str(victim)).runs.set_index("seed")

    struck, spared = sweep(victim=2), sweep(victim=99)
    assert list(struck["status"]) == ["finished", status, "finished"]
    assert error in struck.loc[2, "error"]
    assert struck.loc[2, "iterations"] == 1
    assert list(struck["fingerprint"][[1, 3]]) == list(spared["fingerprint"][[1, 3]])


def test_a_full_disk_is_a_clear_error_and_corrupts_nothing(tmp_path, monkeypatch):
    before = train(tiny(), tmp_path)
    training = training_for(tiny(stop={"iterations": 5}), tmp_path)
    # Where space is allocated late, as on NFS, a full disk shows only at the flush.
    monkeypatch.setattr("os.fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "")))
    with pytest.raises(SweepError, match=r"cannot write .* No space left on device"):
        training.advance(float("inf"))
    training.close(save=False)
    assert load(tmp_path).history.equals(before.history)
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize(
    ("env", "leaves"),
    [("CartPole-v1", True), (probe("ForgetsItsState"), False), (probe("NeverLoads"), False)],
)
def test_a_stack_hands_over_only_runs_that_go_on_exactly(tmp_path, env, leaves):
    training = training_for(tiny(env=env, seeds=2), tmp_path)
    training.advance(1e-9)
    assert training.report()["divisible_seconds"] > 0
    training.hand_over()
    assert training.done == leaves
    training.close(save=False)


def test_a_rerun_that_cannot_resume_exactly_starts_over(tmp_path):
    def rerun(out, iterations):
        prepared = prepare(tiny(env=probe("ForgetsItsState"), stop={"iterations": iterations}))
        job = Job(dataclasses.replace(prepared.runs[0], rerun=1), prepared.spec.stop)
        write_manifest(out, prepared)
        training = Training(
            TrialSpec((job,), Allocation(), str(out), prepared.spec.recovery, GIB), "trial"
        )
        training.advance(float("inf"))
        training.close(save=False)
        return Folder(out).record(job.run.key)

    rerun(tmp_path / "stopped", 1)
    stopped, at_once = rerun(tmp_path / "stopped", 2), rerun(tmp_path / "at once", 2)
    assert (stopped.resumed, stopped.fingerprint) == (None, at_once.fingerprint)


def test_weights_that_are_not_finite_end_a_run_though_its_loss_is(tmp_path, monkeypatch):
    broken = IterationResult(1, [], {"policy_loss": 0.0}, np.array([0.0, np.inf]))
    monkeypatch.setattr(Stack, "iterate", lambda stack: {stack.members[0].run.key: broken})
    run = train(tiny(), tmp_path).runs.iloc[0]
    assert (run["status"], run["error"]) == ("diverged", "the weights are not finite")
