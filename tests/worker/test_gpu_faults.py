"""What a trial does about the faults of a card, and how it writes beside one."""

import pickle
import threading
import warnings
from dataclasses import replace

import pytest
import torch

import analysis
from packtune.cluster import trainable
from packtune.engines import devices
from packtune.engines.fused.algorithms.ppo import PPO
from packtune.engines.fused.device import cpu_or_gpu
from packtune.errors import SweepError
from packtune.store.files.storage import Storage
from packtune.worker import training
from packtune.worker.jobs import TrialFault, describe_shortage
from tests.helpers import learnt, tiny, train, training_for

pytestmark = pytest.mark.usefixtures("gpu_path")
SPEC = tiny({"compile": "eager"}, env="packtune/CartPole-v1", seeds=2, stop={"iterations": 5})
TORCHS_MESSAGE = (
    "CUDA out of memory. Tried to allocate {} GiB. GPU 0 has a total capacity of 79.18 GiB of "
    "which {} GiB is free. Process 7 has 9.00 GiB memory in use. 19.00 GiB allowed; Of the "
    "allocated memory 8.00 GiB is allocated by PyTorch, and {} MiB is reserved by PyTorch but "
    "unallocated. If reserved but unallocated memory is large try setting PYTORCH_ALLOC_CONF"
)


def fail_in_update(monkeypatch, number, error):
    """After that update has changed the weights."""
    update, calls = PPO.update, iter(range(1, 1000))

    def failing(*given):
        result = update(*given)
        if next(calls) == number:
            raise error
        return result

    monkeypatch.setattr(PPO, "update", failing)


@pytest.mark.parametrize("ahead_from", [1, 100], ids=["working ahead", "in step"])
def test_a_run_that_runs_out_of_memory_keeps_its_progress(tmp_path, monkeypatch, ahead_from):
    monkeypatch.setattr(cpu_or_gpu, "AHEAD_FROM", ahead_from)
    calm = train(SPEC, tmp_path / "calm")
    fail_in_update(monkeypatch, 4, torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(torch.OutOfMemoryError):
        train(SPEC, tmp_path / "short")
    assert list(analysis.load(tmp_path / "short").runs["iterations"]) == [3, 3]
    retried = train(SPEC, tmp_path / "short")
    assert set(retried.runs["resumed"]) == {"exactly"}
    assert learnt(retried).equals(learnt(calm))


def test_with_host_envs_it_goes_on_with_new_episodes(tmp_path, monkeypatch):
    fail_in_update(monkeypatch, 4, torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(torch.OutOfMemoryError):
        train(SPEC, tmp_path, ["env=CartPole-v1"])
    before = learnt(analysis.load(tmp_path))
    retried = train(SPEC, tmp_path, ["env=CartPole-v1"])
    assert set(retried.runs["resumed"]) == {"inexactly"}
    assert learnt(retried).query("iteration <= 3").reset_index(drop=True).equals(before)


def test_a_fault_in_an_iteration_that_nobody_asked_for_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_or_gpu, "AHEAD_FROM", 1)
    fail_in_update(monkeypatch, 6, RuntimeError("one too many"))
    assert set(train(SPEC, tmp_path).runs["status"]) == {"finished"}


@pytest.mark.parametrize(
    ("figures", "line"),
    [
        ((23.75, 70, 20), "it needed at least 31.8 GiB, and its share allows 19.0 GiB"),
        ((10, 70, 2048), "of which 2.0 GiB lay in pieces too small to use"),
        ((10, 1.5, 20), "but other processes had left only 1.5 GiB of the card"),
    ],
)
def test_a_shortage_is_told_in_one_line(figures, line):
    said = describe_shortage(torch.OutOfMemoryError(TORCHS_MESSAGE.format(*figures)))
    assert said.startswith("out of GPU memory: ")
    assert said.endswith(line)


def actor_for(out):
    trial_spec = replace(training_for(SPEC, out)._trial_spec, tensorboard=False)
    actor = trainable.SweepTrial.__new__(trainable.SweepTrial)
    actor._trial_info = None
    actor.setup({"trial_spec": pickle.dumps(trial_spec), "jax_share": 0})
    return actor


@pytest.mark.parametrize("is_sticky", [True, False])
def test_a_sticky_error_counts_as_the_death_of_the_actor(tmp_path, monkeypatch, is_sticky):
    """Such a trial is retried, and Tune reuses no actor that has raised."""
    message = "CUDA error: device-side assert triggered"
    fail_in_update(monkeypatch, 1, RuntimeError(f"{message}\nSearch for `cudaErrorAssert' in"))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: is_sticky and torch.zeros(-1))
    actor = actor_for(tmp_path)
    with pytest.raises(TrialFault) as caught:
        [actor.step() for _ in range(3)]
    assert caught.value.kind == ("death" if is_sticky else "error")
    assert caught.value.message.endswith(message)


def test_an_actor_that_is_poisoned_at_the_end_of_its_trial_is_not_reused(tmp_path, monkeypatch):
    monkeypatch.setattr("packtune.cluster.trainable.is_poisoned", lambda: True)
    actor = actor_for(tmp_path)
    with pytest.raises(TrialFault, match="unable to compute"):
        [actor.step() for _ in range(9)]
    assert set(analysis.load(tmp_path).runs["status"]) == {"finished"}


def test_a_layer_with_no_repeatable_kernel_trains_and_is_recorded(tmp_path, monkeypatch):
    kernel, update = "adaptive_avg_pool2d_backward_cuda", PPO.update

    def warning(*given):
        warnings.warn(f"{kernel} does not have a deterministic implementation, but", stacklevel=1)
        return update(*given)

    monkeypatch.setattr(PPO, "update", warning)
    monkeypatch.setattr(devices, "_unrepeatable", set())
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = devices._note_if_unrepeatable
        sweep = train(SPEC, tmp_path, ["checks.reruns=1"])
    assert set(sweep.runs["status"]) == {"finished"}
    assert sweep.runs["notes"][0] == (f"it does not repeat: a GPU has no repeatable {kernel}",)
    (reruns,) = (each for each in analysis.check(sweep) if each.check == "reruns")
    assert (reruns.outcome, kernel in reruns.detail) == ("not compared", True)


def test_training_goes_on_while_files_are_written_as_they_were_when_asked_for(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(training, "RECORD_SECONDS", 0)
    overrides = ["recovery.checkpoint_seconds=0", "stop.iterations=50"]
    trial, gate, write = training_for(SPEC, tmp_path, overrides), threading.Event(), Storage.write
    monkeypatch.setattr(Storage, "write", lambda *a, **k: gate.wait(30) and write(*a, **k))
    for seconds in (0, 1e-9, 1e-9, 1e-9):
        trial.advance(seconds)
    assert not list(tmp_path.glob("checkpoints/*"))
    gate.set()
    trial.close(save=False)
    assert list(analysis.load(tmp_path).runs["iterations"]) == [1, 1]


def test_a_write_that_fails_in_the_background_ends_the_trial(tmp_path, monkeypatch):
    def full(*given, **options):
        raise SweepError("No space left on device")

    trial = training_for(SPEC, tmp_path)
    monkeypatch.setattr(Storage, "write", full)
    with pytest.raises(SweepError, match="No space left"):
        trial.advance(float("inf"))
