import os
import warnings
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from packtune.engines import devices
from packtune.engines.base import start_trainer
from packtune.engines.fused.algorithms.ppg import PPG
from packtune.engines.fused.algorithms.ppo import PPO
from packtune.engines.fused.backends.base import StackSetup
from packtune.engines.fused.envs.registry import choose_env_source
from packtune.engines.fused.members import Member
from packtune.engines.fused.sampling.in_torch import DeviceSampler
from packtune.engines.precision import allow_tf32
from packtune.engines.trainer import Allocation
from packtune.envs import granted_gpu
from packtune.envs.granted_gpu import DeviceError
from packtune.envs.stepping.stalls import StallWatch
from packtune.hyperparameters.values import GIB
from packtune.resources import jax_share
from packtune.resources.machines.cards import card_load
from packtune.sweeps.preparation.preparing import prepare
from tests.fused.each_number import numbers_of
from tests.helpers import probe, tiny, tiny_ppg, train, trainer_for
from tests.resources import nvml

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
@pytest.mark.slow
def test_rollout_and_update_run_on_the_meta_device(spec, precision):
    """A meta tensor holds no data: reading one raises, and so does mixing it with a CPU tensor."""
    spec = spec | {
        "params": spec["params"]
        | {"precision": precision, "train_batch_size": 64, "compile": "eager"},
        "seeds": 2,
    }
    prepared, state = prepare(spec), trainer_for(spec).state
    state = {name: tensor.to(META) for name, tensor in state.items()}
    run, members = prepared.runs[0], [Member(run) for run in prepared.runs]
    envs = choose_env_source(run, 2, StallWatch(60))
    setup = StackSetup(envs.facts, envs.action_space, run.env.folder, META, on_gpu_path=True)
    algorithm = {"PPO": PPO, "PPG": PPG}[run.params.algorithm]([run.params] * 2, setup)

    rollout = DeviceSampler(algorithm, envs).collect(members, state)
    statistics, _ = algorithm.learn_all(members, state, rollout, numbers_of(members, META))

    assert (statistics.device, statistics.shape) == (META, (2, 6))
    with pytest.raises(RuntimeError):
        statistics.sum().item()
    with pytest.raises(RuntimeError):
        algorithm.learn_all(members, state, rollout, numbers_of(members, torch.device("cpu")))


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
    trainer = trainer_for(spec)
    with Products() as acting:
        rollout = trainer.sampler.collect([Member(prepare(spec).runs[0])], trainer.state)
    with Products() as learning:
        trainer.iterate()
    assert set(acting.dtypes[False]) == {acts_in}
    assert set(learning.dtypes[True]) == {learns_in}
    assert trainer.state["weights"].dtype == rollout.observations.dtype == torch.float32
    run = train(spec, tmp_path).runs.iloc[0]
    assert [f"torch.{run[c]}" for c in ("learner_dtype", "inference_dtype")] == [
        str(learns_in),
        str(acts_in),
    ]


@pytest.fixture
def card(monkeypatch):
    """A granted card of 16 GiB. Gives the calls that torch gets about it."""
    calls = mock.Mock()
    calls.is_available.return_value, calls.max_memory_reserved.return_value = True, GIB
    calls.get_device_properties.return_value = mock.Mock(major=9, minor=0, total_memory=16 * GIB)
    for name in (
        "is_available",
        "get_device_properties",
        "empty_cache",
        "get_device_name",
        "max_memory_reserved",
        "reset_peak_memory_stats",
        "set_per_process_memory_fraction",
    ):
        monkeypatch.setattr(torch.cuda, name, getattr(calls, name))
    monkeypatch.setattr(torch, "use_deterministic_algorithms", calls.use_deterministic_algorithms)

    monkeypatch.setattr(granted_gpu, "granted_ids", lambda: [3])
    monkeypatch.setattr("packtune.ray_compat.held_gpu_positions", lambda: [3])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    monkeypatch.setattr(devices, "_unrepeatable", set())
    monkeypatch.setattr(devices, "jax_is_limited", lambda: True)
    yield calls
    allow_tf32()


def test_a_share_caps_torchs_memory_and_leaves_room_for_the_context(card):
    assert devices.set_up_device(2500, False).device == torch.device("cuda:0")
    card.set_per_process_memory_fraction.assert_called_once_with((4096 - 768) / (16 * 1024))
    with pytest.raises(torch.OutOfMemoryError):
        devices.set_up_device(100, False)


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_a_card_is_set_up_to_repeat_itself_and_uses_tf32_only_if_asked(card, precision):
    devices.set_up_device(2500, False, precision)
    card.use_deterministic_algorithms.assert_called_once_with(True, warn_only=True)
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    assert torch.backends.cuda.matmul.allow_tf32 == (precision == "tf32")


@pytest.mark.parametrize("engine", ["fused", pytest.param("rllib", marks=pytest.mark.slow)])
def test_each_engine_asks_for_the_cap_of_its_trials_share(card, engine):
    card.set_per_process_memory_fraction.side_effect = InterruptedError
    with pytest.raises(InterruptedError):
        start_trainer(prepare(tiny(engine=engine)).runs, Allocation(5000), {}, StallWatch(60))
    card.set_per_process_memory_fraction.assert_called_once_with((8192 - 768) / (16 * 1024))


def test_a_process_names_its_card_as_nvml_does(card, monkeypatch):
    """Ray calls it card 3, and NVML has it first."""
    nvml.install(monkeypatch, [nvml.Device(f"GPU-{n}", load=90 - 20 * n) for n in range(4)])
    card.get_device_properties.return_value.uuid = "0"
    assert card_load(devices.set_up_device(2500, False).facts("main")["card_uuid"]) == 0.9


@pytest.mark.parametrize("engine", ["fused", pytest.param("rllib", marks=pytest.mark.slow)])
def test_no_engine_lets_deterministic_mode_fill_new_tensors(card, monkeypatch, engine):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    card.set_per_process_memory_fraction.side_effect = InterruptedError
    with pytest.raises(InterruptedError):
        start_trainer(prepare(tiny(engine=engine)).runs, Allocation(5000), {}, StallWatch(60))
    assert not torch._C._get_deterministic_fill_uninitialized_memory()


def start_jax(monkeypatch, limit):
    jax = mock.Mock(default_backend=lambda: "gpu" if limit else "cpu")
    memory = {"bytes_limit": limit, "peak_pool_bytes": GIB // 4}
    jax.local_devices.return_value = [mock.Mock(memory_stats=lambda: memory)]
    for module in (devices, jax_share):
        monkeypatch.setattr(module, "started_jax", lambda: jax)


@pytest.mark.parametrize("limit", [GIB, 0], ids=["on the card", "on the CPU"])
def test_torch_gets_what_jax_leaves_of_the_share(card, monkeypatch, limit):
    process = devices.set_up_device(2500, False)
    start_jax(monkeypatch, limit)
    process.confirm(mock.Mock(device=process.device))
    card.set_per_process_memory_fraction.assert_called_with((3.25 * GIB - limit) / (16 * GIB))
    facts = process.facts("main")
    assert (facts["jax"], facts["peak_gpu_memory"]) == (
        ("gpu", 1.25 * GIB) if limit else ("cpu", GIB)
    )


def test_a_jax_whose_limit_the_env_has_raised_beyond_the_share_is_an_error(card, monkeypatch):
    process = devices.set_up_device(2500, False)
    start_jax(monkeypatch, 12 * GIB)
    with pytest.raises(DeviceError, match="JAX may take 12"):
        process.facts("main")


@pytest.mark.parametrize(
    ("users", "repeats"),
    [("", True), ("--xla_dump_to=x", True), ("--xla_gpu_autotune_level=4", False)],
)
def test_jax_on_a_card_repeats_unless_the_users_flags_overrule_ours(
    card, monkeypatch, users, repeats
):
    monkeypatch.setenv("XLA_FLAGS", users)
    monkeypatch.setattr(jax_share, "_users", {})
    start_jax(monkeypatch, GIB)
    jax_share.limit_jax(2500)
    assert ("unrepeatable" not in devices.set_up_device(2500, False).facts("main")) == repeats


def test_a_process_never_falls_back_to_another_device(monkeypatch):
    with pytest.raises(DeviceError, match="Ray granted no GPU"):
        devices.set_up_device(2500, False)
    with pytest.raises(DeviceError, match="tf32 exists only on a GPU"):
        devices.set_up_device(0, False, "tf32")
    with pytest.raises(DeviceError, match="the weights are on meta"):
        devices.set_up_device(0, False).confirm(torch.zeros(1, device=META))
    monkeypatch.setattr(granted_gpu, "granted_ids", lambda: [3])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(DeviceError, match="finds no CUDA device"):
        devices.set_up_device(2500, False)


def test_any_granted_card_is_the_processes_first(monkeypatch):
    monkeypatch.setattr(granted_gpu, "granted_ids", lambda: [3])
    monkeypatch.setattr(granted_gpu, "_simulated", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert granted_gpu.granted_device() == torch.device("cuda:0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    with pytest.raises(DeviceError, match="CUDA_VISIBLE_DEVICES"):
        granted_gpu.granted_device()


@pytest.mark.parametrize("in_tf32", ["precision", "aux_precision"])
def test_tf32_is_on_only_in_the_phase_that_asks_for_it(monkeypatch, in_tf32):
    monkeypatch.setattr(devices, "mode_fault", lambda *given: None)  # the CPU stands in for a GPU
    params = {"skips": 0, "n_pi": 1, "precision": "fp32", "aux_precision": "fp32", in_tf32: "tf32"}
    trainer, seen = trainer_for(tiny_ppg(params)), {"precision": set(), "aux_precision": set()}

    def watch(name, descent):
        step = descent.step

        def watched(*given):
            seen[name].add(torch.backends.cuda.matmul.allow_tf32)
            return step(*given)

        monkeypatch.setattr(descent, "step", watched)

    watch("precision", trainer.algorithm.descent)
    watch("aux_precision", trainer.algorithm.auxiliary_descent)
    try:
        for _ in range(2):
            trainer.iterate()
    finally:
        allow_tf32()
    assert seen == {name: {name == in_tf32} for name in seen}
