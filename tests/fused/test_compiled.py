"""The kernel and torch's compiler give what the eager path gives."""

import subprocess

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.utils import counters

from packtune.analysis.reports import render
from packtune.sweeps.engines.fused.kernel import building
from packtune.sweeps.envs.joining import joined
from tests.helpers import engine_for, fingerprints, learnt, probe, tiny, train

BUSY = {"entropy_coeff": 0.02, "clip_param": 0.01, "lambda_": 0.9, "adam_epsilon": 1e-3, "lr": 0.01}


def assert_like_eager(spec, mode):
    """After an iteration's steps, in which the clips come into play."""
    compiled, eager = engine_for(spec), engine_for(spec, ["compile=eager"])
    assert (compiled.parts.mode.name, eager.parts.mode.name) == (mode, "eager")
    first = eager.state["weights"].clone()
    for ours, theirs in zip(compiled.iterate().values(), eager.iterate().values(), strict=True):
        for name in ("total_loss", "policy_loss", "vf_loss", "entropy", "kl"):
            assert ours.statistics[name] == pytest.approx(theirs.statistics[name], 1e-3, 1e-5)
    assert (eager.state["weights"] - first).abs().max() > 1e-3
    for name in ("weights", "mean", "weight1", "weight2"):
        torch.testing.assert_close(compiled.state[name], eager.state[name], atol=3e-5, rtol=1e-3)


@settings(max_examples=40)
@given(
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
def test_the_kernel_follows_the_eager_path(env, params, free):
    shape = {"train_batch_size": 300, "num_envs_per_env_runner": 20}
    shape["free_log_std"] = free and "Acrobot" not in env
    assert_like_eager(tiny(BUSY | shape | params, env=env, seeds=2), "kernel")


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability()[:3] != "AVX", reason="x86 flags")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_so_does_it_with_narrower_vectors(monkeypatch, flag):
    monkeypatch.setattr(building, "FLAGS", [*building.FLAGS, flag])
    assert_like_eager(tiny(BUSY | {"fcnet_hiddens": [20, 20], "minibatch_size": 50}), "kernel")


def test_the_kernels_tanh_is_exact_to_rounding():
    """One hidden unit with a weight of 1 on the way in and out."""
    engine = engine_for(tiny({"fcnet_hiddens": [1]}, env=probe("Drift")))
    model, weights = engine.parts.model, torch.zeros_like(engine.state["weights"])
    for weight, _ in model.unpadded(weights):
        weight.fill_(1)
    inputs = torch.cat([torch.linspace(-12, 12, 20_001), torch.tensor([-1e30, 1e30, torch.nan])])
    found = model.values(weights, inputs.view(1, -1, 1))[0].double()
    torch.testing.assert_close(found, inputs.double().tanh(), atol=2.5e-7, rtol=0, equal_nan=True)


def test_the_kernel_is_compiled_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    commands, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda c, **k: commands.append(c) or run(c, **k))
    for _ in range(2):
        engine_for(tiny(seeds=2))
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


def test_torchs_compiler_keeps_the_promises_and_compiles_once_as_a_stack_shrinks(tmp_path):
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
    apart, parts = (
        [gym.make_vec("CartPole-v1", 5, max_episode_steps=30) for _ in range(3)] for _ in range(2)
    )
    for seed, envs in [*enumerate(apart), *enumerate(parts)]:
        envs.reset(seed=seed)
    for actions in np.random.default_rng(0).integers(2, size=(4, 40, 3, 5)):
        whole = joined(parts)
        for step in actions:
            results = [envs.step(own)[:4] for envs, own in zip(apart, step, strict=True)]
            for found, expected in zip(whole.step(step), zip(*results, strict=True), strict=True):
                np.testing.assert_array_equal(found, expected)
        whole.part()
    assert joined([gym.make_vec("CartPole-v1", 5, "sync")]) is None
