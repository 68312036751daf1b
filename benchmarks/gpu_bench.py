"""What the parts of gpu_check.py share: ways to train, on the card or on a stand-in for it."""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pandas as pd

import packtune
from packtune.engines.base import start_trainer
from packtune.engines.trainer import Allocation, Trainer
from packtune.envs.stepping.stalls import StallWatch
from packtune.resources.bundles import ONE
from packtune.resources.jax_share import limit_jax
from packtune.sweeps.preparation.preparing import prepare

HERE = Path(__file__).parent
EXAMPLES, PROBES = HERE.parent / "examples", HERE.parent / "tests" / "probe_envs.py"
FAULTS, TORCH_ENV = HERE / "gpu_envs.py", "packtune/GpuCartPole-v0"
STAND_IN = f"{HERE.parent}/tests/simulators/stand_ins.py:IsaacLike"
PARAMS = {
    "lr": 3e-3,
    "num_gpus": 0.25,
    "num_envs_per_env_runner": 64,
    "train_batch_size": 4096,
    "minibatch_size": 512,
    "num_epochs": 6,
    "vf_loss_coeff": 0.01,
    "fcnet_hiddens": [64, 64],
}
BRIEF = {"num_envs_per_env_runner": 8, "train_batch_size": 16, "minibatch_size": 16}
BRIEF |= {"num_epochs": 1, "fcnet_hiddens": [16]}
_JAX_LIBRARIES = {"jax", "gymnax", "brax"}


class Missing(Exception):
    """A part or a figure needs something that is not installed."""


def require(*packages: str, is_real: bool) -> None:
    """Raise Missing unless these are installed. On a card, JAX also needs its plugin for CUDA."""
    for package in packages:
        if not importlib.util.find_spec(package):
            raise Missing(f"{package} is not installed")
    if is_real and _JAX_LIBRARIES & set(packages):
        names = (each.name or "" for each in importlib.metadata.distributions())
        if not any(re.fullmatch(r"jax.cuda\d+.pjrt", name) for name in names):
            raise Missing("JAX's plugin for CUDA is not installed")


class HostWork(NamedTuple):
    """The kernels, copies and graphs that the host has launched, and its copies from the card."""

    launches: int
    downloads: int


class Bench:
    """Runs a part's sweeps in its own folder, on the card or on a logical one."""

    def __init__(self, scratch: Path, is_real: bool) -> None:
        self.scratch, self.is_real = scratch, is_real

    def require(self, *packages: str) -> None:
        require(*packages, is_real=self.is_real)

    def run(self, name: str, spec: dict | Path, *overrides: str, cpus: int = 4):
        gpus = int(not self.is_real)
        out = self.scratch / name
        sweep = packtune.run(spec, out, overrides=overrides, cpus=cpus, simulate_gpus=gpus)
        assert not (self.is_real and _holds_a_context()), "the driver has taken GPU memory"
        return sweep

    def spec(self, params: dict, **keys) -> dict:
        """Triton's interpreter is too slow for any but the parts that ask for the kernels."""
        on_rllib = params.get("num_env_runners") or keys.get("engine") == "rllib"
        slow = {} if self.is_real or on_rllib else {"compile": "eager"}
        has_own = "preset" in keys or keys.get("algorithm", "PPO") != "PPO"
        usual = {"num_gpus": 0.25} if has_own else PARAMS
        spec = {"env": TORCH_ENV, "params": usual | slow | params, "stop": {"iterations": 3}}
        return spec | keys

    def passing(self, sweep) -> pd.DataFrame:
        assert set(sweep.runs["status"]) == {"finished"}, sweep.runs["error"].tolist()
        # The verdict on the runs would also ask for a winner, which a few steps do not give.
        verdicts = [each for each in packtune.check(sweep) if each.check != "runs"]
        assert all(each.passed for each in verdicts), verdicts
        return sweep.runs

    def sweep(self, name: str, params: dict, cpus: int = 4, **keys) -> pd.DataFrame:
        runs = self.passing(self.run(name, self.spec(params, **keys), cpus=cpus))
        assert set(runs["device"]) == {"cuda:0" if self.is_real else "cpu"}
        return runs

    def on_triton(self, name: str, params: dict, **keys) -> pd.DataFrame:
        """A note would say that a kernel or a graph gave way to something slower."""
        params = {"compile": "auto"} | params | ({} if self.is_real else BRIEF)
        runs = self.sweep(name, params, **keys)
        assert (set(runs["compiled"]), notes(runs)) == ({"triton"}, []), notes(runs)
        return runs

    @contextlib.contextmanager
    def card(self) -> Iterator[None]:
        """Give this process the card as Ray would, or the stand-in, which records graphs."""
        if self.is_real:
            first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
            os.environ["CUDA_VISIBLE_DEVICES"] = first
            with mock.patch("packtune.envs.granted_gpu.granted_ids", return_value=[first]):
                yield
        else:
            from stand_in_card import Card

            self.stand_in = Card()
            with self.stand_in.in_place():
                yield

    @contextlib.contextmanager
    def stack(self, spec: dict, saved: dict) -> Iterator[tuple[Trainer, list[str]]]:
        """A spec's runs as one stack in this process, and their keys."""
        allocation = Allocation(ONE if self.is_real else 0)
        limit_jax(allocation.share)  # JAX reads its settings as the env is examined.
        runs = prepare(spec).runs
        with (
            self.card(),
            contextlib.closing(StallWatch(600)) as watch,
            contextlib.closing(start_trainer(runs, allocation, saved, watch)) as trainer,
        ):
            yield trainer, [run.key for run in runs]

    @contextlib.contextmanager
    def trainer(self, params: dict, **keys) -> Iterator[Trainer]:
        """A stack in this process, after the iterations that compile and record."""
        spec = self.spec(({} if self.is_real else {"cuda_graphs": True}) | params, **keys)
        with self.stack(spec, {}) as (trainer, _):
            for _ in range(trainer.warm_up_iterations + 1):
                trainer.iterate()
            yield trainer

    def host_work(self, trainer: Trainer) -> HostWork:
        """Count what one iteration asks of the host. On a card, CUDA's own tracing does that."""
        if not self.is_real:
            with self.stand_in.counting():
                trainer.iterate()
            return HostWork(self.stand_in.launches, self.stand_in.waits)
        import torch

        with torch.profiler.profile() as profile:
            trainer.iterate()
            torch.cuda.synchronize()
        names = [event.name for event in profile.events()]
        launches = sum(bool(re.match(r"cu(da)?(Graph)?(Launch|Memcpy|Memset)", n)) for n in names)
        if not launches:
            raise Missing("CUDA's tracing, CUPTI, does not work here")
        return HostWork(launches, sum(name.startswith("Memcpy DtoH") for name in names))


def _holds_a_context() -> bool:
    """Whether torch or JAX has started on a card in this process. Asking takes no memory."""
    cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    assert (cuda.cuInit(0), cuda.cuDeviceGetCount(ctypes.byref(count))) == (0, 0)
    for ordinal in range(count.value):
        device, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        cuda.cuDeviceGet(ctypes.byref(device), ordinal)
        cuda.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active))
        if is_active.value:
            return True
    return False


def notes(runs: pd.DataFrame) -> list[str]:
    return sorted({note for each in runs["notes"] for note in each})


def speeds(runs: pd.DataFrame, by: str) -> dict:
    return runs.groupby(by)["steps_per_second"].mean().round().to_dict()
