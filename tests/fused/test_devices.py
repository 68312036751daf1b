import functools

import pytest
import torch
from torch.overrides import TorchFunctionMode

from packtune.resources.bundles import CUDA_CONTEXT
from packtune.search_spaces.values import GIB
from packtune.sweeps import devices
from packtune.sweeps.engines.fused.assembly import Parts
from packtune.sweeps.engines.fused.device_envs import DeviceEnvs
from packtune.sweeps.engines.fused.lanes import Lane
from packtune.sweeps.engines.fused.numbers import numbers_of
from packtune.sweeps.preparation import prepare
from packtune.sweeps.stalls import StallWatch
from tests.helpers import engine_for, probe, tiny, tiny_ppg, train

META = torch.device("meta")
EVERYTHING = {"normalize_observations": True, "normalize_rewards": True, "grad_clip": 1}


class Products(TorchFunctionMode):
    """The dtypes that go into matrix products, with and without gradients."""

    def __init__(self):
        super().__init__()
        self.dtypes = {True: [], False: []}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.baddbmm, torch.bmm):
            self.dtypes[args[1].requires_grad] += [each.dtype for each in args]
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("precision", ["fp32", "fp16-mixed"])
@pytest.mark.parametrize(
    "spec",
    [
        tiny(EVERYTHING, env=probe("Drift")),
        tiny(EVERYTHING, env="packtune/CartPole-v1"),
        tiny_ppg(
            {"model": "impala_cnn", "cnn_channels": [4], "max_minibatch_size": 20},
            env=probe("Beacon"),
        ),
    ],
)
def test_rollout_and_update_run_on_the_meta_device(spec, precision):
    """A meta tensor holds no data: reading one raises, and so does mixing it with a CPU tensor."""
    spec = spec | {
        "params": spec["params"] | {"precision": precision, "train_batch_size": 64},
        "seeds": 2,
    }
    prepared, state = prepare(spec), engine_for(spec).state
    state = {name: tensor.to(META) for name, tensor in state.items()}
    params, lanes = prepared.configs[0].params, [Lane(run) for run in prepared.runs]
    envs = DeviceEnvs(prepared.env.torch_env({}), params["model"], 4, META, StallWatch(60))
    parts = Parts([params] * 2, envs, prepared.env.folder, META)

    rollout = parts.sampler.collect(lanes, state)
    order = torch.zeros(2, *parts.learner.order_shape, dtype=torch.int32, device=META)
    update = functools.partial(parts.learner.update, state, parts.tiling, rollout, order)
    statistics, _ = update(numbers_of(lanes, META))

    assert (statistics.device, statistics.shape) == (META, (2, 5))
    with pytest.raises(RuntimeError):
        statistics.sum().item()
    with pytest.raises(RuntimeError):
        update(numbers_of(lanes, torch.device("cpu")))


@pytest.mark.parametrize(
    ("precision", "inference", "learns_in", "acts_in"),
    [
        ("fp32", "fp32", torch.float32, torch.float32),
        ("fp16-mixed", "bf16", torch.float16, torch.bfloat16),
        ("bf16-mixed", "fp16", torch.bfloat16, torch.float16),
    ],
)
def test_forward_passes_use_the_dtypes_that_are_recorded(
    tmp_path, precision, inference, learns_in, acts_in
):
    spec = tiny({"precision": precision, "inference_precision": inference, "compile": "eager"})
    engine = engine_for(spec)
    with Products() as acting:
        rollout = engine.parts.sampler.collect([Lane(prepare(spec).runs[0])], engine.state)
    with Products() as learning:
        engine.iterate()
    assert set(acting.dtypes[False]) == {acts_in}
    assert set(learning.dtypes[True]) == {learns_in}
    assert engine.state["weights"].dtype == rollout.observations.dtype == torch.float32
    run = train(spec, tmp_path).runs.iloc[0]
    assert [f"torch.{run[c]}" for c in ("learner_dtype", "inference_dtype")] == [
        str(learns_in),
        str(acts_in),
    ]


def test_a_share_caps_memory_and_leaves_room_for_the_context():
    assert devices.memory_fraction(2500, 16 * GIB) * 16 * GIB == 4 * GIB - CUDA_CONTEXT
    with pytest.raises(torch.OutOfMemoryError):
        devices.memory_fraction(100, 16 * GIB)


def test_a_process_never_falls_back_to_another_device(monkeypatch):
    with pytest.raises(devices.DeviceError, match="Ray granted no GPU"):
        devices.claim(2500, False)
    with pytest.raises(devices.DeviceError, match="tf32 exists only on a GPU"):
        devices.claim(0, False, "tf32")
    with pytest.raises(devices.DeviceError, match="the weights are on meta"):
        devices.claim(0, False).confirm(torch.zeros(1, device=META))
    monkeypatch.setattr(devices, "granted_ids", lambda: [3])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(devices.DeviceError, match="finds no CUDA device"):
        devices.claim(2500, False)


def test_any_granted_card_is_the_processes_first(monkeypatch):
    monkeypatch.setattr(devices, "granted_ids", lambda: [3])
    monkeypatch.setattr(devices, "_simulated", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert devices.granted_device() == torch.device("cuda:0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    with pytest.raises(devices.DeviceError, match="CUDA_VISIBLE_DEVICES"):
        devices.granted_device()
