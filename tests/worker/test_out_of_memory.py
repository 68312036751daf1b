"""Which errors mean that memory ran out. Those of CUDA's libraries are given by their messages."""

import errno
import mmap
import pickle
import traceback
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow
import pytest
import torch
from ray import cloudpickle, exceptions

from packtune.cluster.trainable import SweepTrial
from packtune.cluster.tune_experiment import _Callback
from packtune.envs.failures import EnvFailure, call_env
from packtune.errors import is_out_of_memory
from packtune.worker.jobs import TrialFault

TOO_MUCH = 2**60
KILLED = "1 worker(s) were killed due to the node running low on memory. Memory on the node"
NCCL = "NCCL error, unhandled cuda error\nncclUnhandledCudaError: Call to CUDA function failed.\n"
CAPTURE = "CUDA error: operation failed due to a previous error during capture"


def raised_by(function, *arguments):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        function(*arguments)
    return caught.value


def caused(error, cause, link="__cause__"):
    setattr(error, link, cause)
    return error


def from_a_task(error):
    """As `ray.get` raises it."""
    return task_error(error).as_instanceof_cause()


def task_error(error):
    """Pickling keeps the chain only as text."""
    text = "".join(traceback.format_exception(error))
    return exceptions.RayTaskError(
        "step", text, pickle.loads(pickle.dumps(error)), "worker", ip="127.0.0.1"
    )


OUT_OF_MEMORY = {
    "torch on the CPU": lambda: raised_by(torch.empty, TOO_MUCH),
    "numpy": lambda: raised_by(np.empty, TOO_MUCH, np.uint8),
    "Python": lambda: raised_by(bytearray, TOO_MUCH),
    "Arrow": lambda: raised_by(pyarrow.allocate_buffer, TOO_MUCH),
    "the kernel": lambda: raised_by(mmap.mmap, -1, TOO_MUCH),
    "the kernel, in another language": lambda: OSError(errno.ENOMEM, "Nicht genügend Speicher"),
    "torch's cap": lambda: torch.OutOfMemoryError("a share leaves nothing"),
    "Ray's monitor": lambda: exceptions.OutOfMemoryError(KILLED),
    "a call to an actor that it killed": lambda: exceptions.RayActorError(error_msg=KILLED),
    "the object store": exceptions.ObjectStoreFullError,
    "the object store and its disk": exceptions.OutOfDiskError,
    "a failed capture": lambda: caused(
        RuntimeError(CAPTURE), torch.OutOfMemoryError("no room"), "__context__"
    ),
    "a group": lambda: ExceptionGroup("runners", [KeyError(), MemoryError()]),
}
MESSAGES = [
    "CUDA out of memory. Tried to allocate 2.00 GiB",
    "CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'",
    "CUDA driver error: out of memory",
    "Triton Error [CUDA]: out of memory",
    "nvrtc: error: NVRTC_ERROR_OUT_OF_MEMORY",
    "failed to allocate pinned GPU Memory",
    "C10 Out of Memory. Trying to allocate 64 bytes",
    "Could not allocate memory for Tensor SizesAndStrides!",
    "$ Torch: unable to mmap memory: you tried to mmap 9GB.",
    "std::bad_alloc",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
    "Not enough memory for workspace!",
    "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 16777716 bytes.",
    "RESOURCE_EXHAUSTED: Failed to allocate request for 528.00MiB on device ordinal 0",
    NCCL + "Last error:\nCuda failure 2 'out of memory'",
    NCCL + "Last error:\nCuda failure 'out of memory'",
    NCCL + "Last error:\nFailed to CUDA calloc async 608 bytes",
    NCCL + "Last error:\nFailed to CUDA malloc 608 bytes",
    NCCL + "Last error:\nFailed to CUDA host alloc 608 bytes",
    "ncclSystemError: System call failed.\nLast error:\nFailed to malloc 608 bytes",
]
OUT_OF_MEMORY |= {text[-40:]: lambda text=text: RuntimeError(text) for text in MESSAGES}
OTHERS = [
    RuntimeError(CAPTURE),
    RuntimeError("CUDA error: an illegal memory access was encountered"),
    RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"),
    RuntimeError(NCCL + "Last error:\nCuda failure 1 'invalid argument'"),
    RuntimeError("out of resource: shared memory, Required: 237568, Hardware limit: 232448"),
    ValueError("the player ran out of memory cards"),
    OSError(errno.ENOSPC, "No space left on device"),
    exceptions.RayActorError(error_msg="The process may have been killed by the OOM killer"),
]
WRAPPINGS = [
    lambda error: error,
    lambda error: caused(ValueError("it failed"), caused(RuntimeError(), error)),
    lambda error: from_a_task(caused(RuntimeError(), error)),
    lambda error: exceptions.ActorDiedError(task_error(caused(RuntimeError(), error))),
]


@pytest.mark.parametrize("source", OUT_OF_MEMORY)
def test_it_is_recognised_however_it_is_wrapped(source):
    assert all(is_out_of_memory(wrap(OUT_OF_MEMORY[source]())) for wrap in WRAPPINGS)


@pytest.mark.parametrize("error", OTHERS, ids=lambda error: str(error)[-30:])
def test_other_errors_are_not(error):
    assert not any(is_out_of_memory(wrap(error)) for wrap in WRAPPINGS)


def test_a_chain_ends_where_it_was_cut_or_comes_round():
    cut = caused(KeyError(), MemoryError(), "__context__")
    cut.__suppress_context__ = True
    circle = KeyError()
    assert not is_out_of_memory(cut)
    assert not is_out_of_memory(caused(circle, caused(ValueError(), circle)))


def test_an_env_is_not_blamed_for_it():
    assert type(raised_by(call_env, mock.Mock(), "run", torch.empty, TOO_MUCH)) is RuntimeError
    assert type(raised_by(call_env, mock.Mock(), "run", torch.empty, -1)) is EnvFailure


@pytest.mark.parametrize("wrap", [lambda error: error, from_a_task], ids=["here", "remote"])
def test_a_trial_reports_it_behind_another_error(wrap):
    trial = SweepTrial.__new__(SweepTrial)
    trial.setup({"trial_spec": pickle.dumps(SimpleNamespace(gpus=0)), "jax_share": 0})
    trial._advance = mock.Mock(side_effect=wrap(OUT_OF_MEMORY["a failed capture"]()))
    fault = raised_by(trial.step)
    assert fault.kind == "memory"
    assert "memory" in fault.message.lower()


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (exceptions.OutOfMemoryError(KILLED), "eviction"),
        (exceptions.RayActorError(error_msg=KILLED), "eviction"),
        (from_a_task(MemoryError()), "memory"),
        (from_a_task(TrialFault("storage", "Cannot allocate memory")), "storage"),
        (exceptions.ActorDiedError(), "death"),
        (exceptions.LocalRayletDiedError(), "death"),
    ],
    ids=lambda each: each if isinstance(each, str) else type(each).__name__,
)
def test_the_driver_learns_why_a_trial_ended(tmp_path, error, kind):
    """Tune keeps every error as text, and pickles those of tasks and actors."""
    (text := tmp_path / "error.txt").write_text(f"Failure # 1\n{error}\n")
    (pickled := tmp_path / "error.pkl").write_bytes(cloudpickle.dumps(error))
    kept = isinstance(error, exceptions.RayTaskError | exceptions.RayActorError)
    trial = SimpleNamespace(trial_id="t", error_file=text, pickled_error_file=kept and pickled)
    dispatcher = mock.Mock()
    _Callback().bind(dispatcher).on_trial_error(trial)
    assert dispatcher.ended.call_args.args[1].kind == kind
