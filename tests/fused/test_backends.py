"""The conformance suite: every back end gives what the eager torch one gives.

A new back end needs an entry in `SELECTED_BY`, and is then held to all of it.
"""

import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from packtune.engines.base import start_trainer
from packtune.engines.fused.backends.base import Backend
from packtune.engines.fused.backends.c import building, structs
from packtune.engines.fused.backends.c.structs import (
    MAX_LAYERS,
    NumbersStruct,
)
from packtune.engines.fused.backends.registry import BACKENDS
from packtune.engines.fused.numbers import numbers_class
from packtune.engines.process_facts import GPU_PATH
from packtune.engines.trainer import Allocation
from packtune.envs.stepping.hosts import InProcess
from packtune.envs.stepping.joining import joined
from packtune.envs.stepping.run_envs import EnvsWanted
from packtune.envs.stepping.stalls import StallWatch
from packtune.hyperparameters.algorithms.ppo import PPOParams
from packtune.sweeps.preparation.preparing import prepare
from tests.fused.numbers import EVERY_NUMBER_ACTIVE, runs_that_each_change_a_number
from tests.helpers import fingerprints, learnt, probe, render, tiny, train, trainer_for

BUSY = {"entropy_coeff": 0.02, "clip_param": 0.01, "lambda_": 0.9, "adam_epsilon": 1e-3, "lr": 0.01}


# The parameters under which each back end is chosen.
SELECTED_BY = {
    "kernel": {"compile": "auto"},
    "triton": {"compile": "auto"},
    "torch": {"compile": "torch"},
}
EACH_BACKEND = [
    pytest.param(each.name, marks=pytest.mark.slow if each.starts_quickly else pytest.mark.long)
    for each in BACKENDS
    if each is not Backend
]
# Triton's interpreter takes a good part of a second for each step and each minibatch of a run.
BRIEF = {"train_batch_size": 32, "minibatch_size": 16, "num_epochs": 1, "vf_share_layers": True}
BRIEF |= {"num_envs_per_env_runner": 16, "schedule_steps": 128, "vf_clip_param": 0.2}


def where_chosen(backend):
    """Triton is chosen on a GPU, and so is the eager stack that it is compared with."""
    return mock.patch.dict(os.environ, {GPU_PATH: str(int(backend == "triton"))})


def assert_like_eager(spec, mode):
    """After an iteration's steps, in which the clips come into play."""
    spec = spec | {"params": spec["params"] | SELECTED_BY[mode]}
    with where_chosen(mode):
        compiled, eager = trainer_for(spec), trainer_for(spec, ["compile=eager"])
    assert (compiled.algorithm.backend.name, eager.algorithm.backend.name) == (mode, "eager")
    first = eager.state["weights"].clone()
    for ours, theirs in zip(compiled.iterate().values(), eager.iterate().values(), strict=True):
        for name in ("total_loss", "policy_loss", "vf_loss", "entropy", "kl"):
            assert ours.statistics[name] == pytest.approx(theirs.statistics[name], 1e-3, 1e-5)
    assert (eager.state["weights"] - first).abs().max() > 1e-3
    for name in ("weights", "mean", "weight1", "weight2"):
        torch.testing.assert_close(compiled.state[name], eager.state[name], atol=3e-5, rtol=1e-3)


@pytest.mark.parametrize("backend", EACH_BACKEND)
@pytest.mark.parametrize(
    "env", [pytest.param("packtune/Acrobot-v1", marks=pytest.mark.long), "packtune/Pendulum-v1"]
)
def test_a_back_end_honours_every_number_that_ppo_declares(backend, env):
    """One stack, with a run for each number. test_stacks.py shows that each changes its run."""
    sizes = BRIEF if backend == "triton" else {}
    spec = tiny(EVERY_NUMBER_ACTIVE | SELECTED_BY[backend] | sizes, env=env)
    runs = list(runs_that_each_change_a_number(spec).values())
    eager_runs = list(runs_that_each_change_a_number(spec, ["compile=eager"]).values())
    with where_chosen(backend):
        ours, eager = (
            start_trainer(each, Allocation(), {}, StallWatch(60)) for each in (runs, eager_runs)
        )
    assert ours.algorithm.backend.name == backend
    for _ in range(2):
        ours.iterate(), eager.iterate()
    # Even in a brief run, the numbers that a kernel takes itself have more effect than is allowed.
    rows = dict(zip(runs_that_each_change_a_number(spec), eager.state["weights"], strict=True))
    for name, _ in NumbersStruct._fields_:
        assert (rows[name] - rows[""]).abs().max() > 2e-5, name
    allowed = {"atol": 5e-6, "rtol": 0} if sizes else {"atol": 1e-4, "rtol": 1e-3}
    torch.testing.assert_close(ours.state["weights"], eager.state["weights"], **allowed)


def test_the_kernels_structs_are_those_of_the_c_source_and_its_numbers_are_declared():
    source = "".join(path.read_text() for path in Path(building.__file__).parent.glob("*.[ch]"))
    source_code = re.sub(r"(?s)/\*.*?\*/", "", source)
    in_c = {
        name: re.findall(r"(\w+)(?:\[[^]]*\])?[,;]", body)
        for body, name in re.findall(r"typedef struct \{([^}]*)\} (\w+);", source_code)
    }
    for struct in [each for name, each in vars(structs).items() if name.endswith("Struct")]:
        assert [name for name, _ in struct._fields_] == in_c[struct.__name__.removesuffix("Struct")]
    assert f"#define MAX_LAYERS {MAX_LAYERS}\n" in source
    assert set(in_c["Numbers"]) <= set(numbers_class(PPOParams)._fields)


SHAPES = dict(  # noqa: C408
    env=st.sampled_from(["packtune/Acrobot-v1", "packtune/Pendulum-v1", probe("HitTheMark")]),
    params=st.fixed_dictionaries(
        {
            "fcnet_hiddens": st.lists(st.sampled_from([3, 16, 40]), min_size=1, max_size=3),
            "fcnet_activation": st.sampled_from(["tanh", "relu", "silu"]),
            "minibatch_size": st.sampled_from([33, 64, 129, 300]),
            "grad_clip": st.sampled_from([None, 0.05]),
            "vf_clip_param": st.sampled_from([None, 30]),
            "weight_decay": st.sampled_from([0, 0.1]),
        }
        | dict.fromkeys(["vf_share_layers", "use_kl_loss", "recompute_advantages"], st.booleans())
    ),
    free=st.booleans(),
)


def spec_of(env, params, free, **keys):
    shape = {"train_batch_size": 300, "num_envs_per_env_runner": 20}
    shape["free_log_std"] = free and "Acrobot" not in env
    return tiny(BUSY | shape | params, env=env, **keys)


@settings(max_examples=25)
@given(**SHAPES)
@pytest.mark.slow
def test_the_kernel_follows_the_eager_path(env, params, free):
    assert_like_eager(spec_of(env, params, free, seeds=2), "kernel")


@settings(max_examples=25)
@given(**SHAPES)
@pytest.mark.long
def test_triton_follows_the_eager_path(env, params, free):
    assert_like_eager(spec_of(env, params, free, seeds=2), "triton")


@pytest.mark.parametrize(
    ("env", "free", "hiddens", "activation", "shared"),
    [
        ("packtune/Acrobot-v1", False, [80, 3, 40], "silu", True),
        ("packtune/Pendulum-v1", True, [16, 16], "relu", False),
        (probe("HitTheMark"), False, [256], "tanh", True),
    ],
    ids=["discrete", "free deviation", "widest"],
)
@pytest.mark.slow
@pytest.mark.long
def test_triton_follows_it_in_each_branch(env, free, hiddens, activation, shared):
    """A minibatch is a chunk and a bit, and the widths take several tiles or part of one."""
    net = {"fcnet_hiddens": hiddens, "fcnet_activation": activation, "vf_share_layers": shared}
    steps = {"minibatch_size": 150, "num_epochs": 1, "grad_clip": 0.05, "vf_clip_param": 30}
    scaled = {"normalize_observations": True, "normalize_rewards": True}
    assert_like_eager(spec_of(env, net | steps | scaled, free), "triton")


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability()[:3] != "AVX", reason="x86 flags")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
@pytest.mark.slow
def test_so_does_it_with_narrower_vectors(monkeypatch, flag):
    monkeypatch.setattr(building, "FLAGS", [*building.FLAGS, flag])
    assert_like_eager(tiny(BUSY | {"fcnet_hiddens": [20, 20], "minibatch_size": 50}), "kernel")


def test_the_kernels_tanh_is_exact_to_rounding():
    """One hidden unit with a weight of 1 on the way in and out."""
    trainer = trainer_for(tiny({"fcnet_hiddens": [1]}, env=probe("Drift")))
    model, weights = trainer.algorithm.net, torch.zeros_like(trainer.state["weights"])
    for weight, _ in model.unpadded(weights):
        weight.fill_(1)
    inputs = torch.cat([torch.linspace(-12, 12, 20_001), torch.tensor([-1e30, 1e30, torch.nan])])
    found = model.values(weights, inputs.view(1, -1, 1))[0].double()
    torch.testing.assert_close(found, inputs.double().tanh(), atol=2.5e-7, rtol=0, equal_nan=True)


@pytest.mark.slow
def test_the_kernel_is_compiled_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    commands, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda c, **k: commands.append(c) or run(c, **k))
    for _ in range(2):
        trainer_for(tiny(seeds=2))
    assert sum("-shared" in command for command in commands) == 1
    assert [path.suffix for path in (tmp_path / "packtune").iterdir()] == [".so"]


@pytest.mark.parametrize(("mode", "variable"), [("auto", "CC"), ("torch", "CXX")])
def test_with_no_compiler_a_run_is_eager_and_says_so(tmp_path, monkeypatch, mode, variable):
    eager = train(tiny({"compile": "eager"}), tmp_path / "eager")
    monkeypatch.setenv(variable, "no-such-compiler")
    sweep = train(tiny({"compile": mode}), tmp_path / "none")
    assert (sweep.runs["compiled"].item(), fingerprints(sweep)) == ("eager", fingerprints(eager))
    assert b"ran eagerly, which is slower: there is no compiler" in render(sweep, "table")
    assert eager.runs["notes"].item() == ()


def test_a_run_that_goes_on_in_another_mode_is_marked_inexact(tmp_path):
    assert train(tiny(), tmp_path).runs["compiled"].item() == "kernel"
    runs = train(tiny({"compile": "eager"}), tmp_path, ["stop.iterations=4"]).runs
    assert (runs["compiled"].item(), runs["resumed"].item()) == ("eager", "inexactly")


@pytest.mark.long
def test_torchs_compiler_keeps_the_promises_and_compiles_once_as_a_stack_shrinks(tmp_path):
    from torch._dynamo.utils import counters

    spec = tiny(BUSY | {"compile": "torch", "minibatch_size": 60})
    assert_like_eager(spec, "torch")
    train(spec, tmp_path / "nine", ["seeds=[9, 2]", "stop.iterations=2"])
    before = counters["stats"]["unique_graphs"]
    nine = train(spec, tmp_path / "nine", ["seeds=9"])
    assert counters["stats"]["unique_graphs"] - before == 2, "the loss, and Adam"
    assert set(nine.runs["compiled"]) == {"torch"}
    alone = train(spec, tmp_path / "alone", ["seeds=[9]"])
    ninth = learnt(nine)[nine.history["run_id"] == alone.runs["run_id"].item()]
    assert ninth.reset_index(drop=True).equals(learnt(alone))


def test_joined_cartpoles_step_as_they_do_apart():
    env = prepare(tiny(env_config={"max_episode_steps": 30})).runs[0].env
    host, wanted = InProcess(env, StallWatch(60)), EnvsWanted(5, 4)
    apart, parts = ([host.open("", wanted) for _ in range(3)] for _ in range(2))
    expected, found = wanted.blank(3), wanted.blank(3)
    for seed, envs in [*enumerate(apart), *enumerate(parts)]:
        envs.reset(seed, wanted.blank())
    for actions in np.random.default_rng(0).integers(2, size=(4, 40, 3, 5)):
        whole = joined(parts)
        for step in actions:
            whole.step(step, found, slice(None))
            for row, envs in enumerate(apart):
                envs.step(step[row], expected.at(row))
            np.testing.assert_equal(found, expected)
        whole.part()
    copies = InProcess(prepare(tiny(env="Acrobot-v1")).runs[0].env, StallWatch(60))
    assert joined([copies.open("", wanted)]) is None
