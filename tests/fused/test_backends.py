"""The conformance suite: every back end gives what the eager torch one gives.

A new back end needs an entry in `SELECTED_BY`, and is then held to all of it, for each algorithm
that it takes. A new algorithm that any back end takes needs an entry in `small_spec`.
"""

import ctypes
import os
import pkgutil
import subprocess
from pathlib import Path
from unittest import mock

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from packtune.engines.base import start_trainer
from packtune.engines.compilers import c_compiler
from packtune.engines.fused.algorithms.policy_gradient import PolicyGradient
from packtune.engines.fused.algorithms.registry import FUSED_ALGORITHMS
from packtune.engines.fused.backends.base import Backend, KernelBackend
from packtune.engines.fused.backends.c import building, structs
from packtune.engines.fused.backends.registry import BACKENDS
from packtune.engines.fused.reductions import IN_TORCH
from packtune.engines.process_facts import GPU_PATH
from packtune.engines.trainer import Allocation
from packtune.envs.stepping.hosts import InProcess
from packtune.envs.stepping.joining import joined
from packtune.envs.stepping.run_envs import EnvsWanted
from packtune.envs.stepping.stalls import StallWatch
from packtune.sweeps.preparation.preparing import prepare
from tests.fused.each_number import (
    EVERY_NUMBER_ACTIVE,
    replay_runs_that_each_change_a_number,
    runs_that_each_change_a_number,
)
from tests.helpers import (
    fingerprints,
    learnt,
    probe,
    render,
    tiny,
    tiny_ppg,
    tiny_replay,
    train,
    trainer_for,
)

BUSY = {"entropy_coeff": 0.02, "clip_param": 0.01, "lambda_": 0.9, "adam_epsilon": 1e-3, "lr": 0.01}


# The parameters under which each back end is chosen.
SELECTED_BY = {
    "kernel": {"compile": "auto"},
    "triton": {"compile": "auto"},
    "torch": {"compile": "torch"},
}
OFF_POLICY = ("DQN", "SAC", "TD3")
# Triton's interpreter takes a good part of a second for each step and each minibatch of a run.
BRIEF = {"train_batch_size": 32, "minibatch_size": 16, "num_epochs": 1, "vf_share_layers": True}
BRIEF |= {"num_envs_per_env_runner": 16, "schedule_steps": 128, "vf_clip_param": 0.2}


def takes(backend, algorithm):
    implementation = pkgutil.resolve_name(FUSED_ALGORITHMS[algorithm])
    if issubclass(backend, KernelBackend):
        return frozenset() < implementation.losses <= backend.losses
    return backend is not Backend and issubclass(implementation, PolicyGradient)


def each_pair(very_long, but=None):
    """Each back end with each algorithm that it takes.

    `very_long` names the back ends that are, and `but` one pair of theirs that is only long.
    """

    def mark(*pair):
        if pair[0] not in very_long:
            return pytest.mark.slow
        return pytest.mark.long if pair == but else pytest.mark.very_long

    return [
        pytest.param(backend.name, algorithm, marks=mark(backend.name, algorithm))
        for backend in {each.name: each for each in BACKENDS}.values()
        for algorithm in FUSED_ALGORITHMS
        if takes(backend, algorithm)
    ]


def small_spec(algorithm, params, **keys):
    if algorithm in OFF_POLICY:
        return tiny_replay(algorithm, params, **keys)
    lstm = {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 8}
    own = {"PPO": {}, "recurrent PPO": lstm, "PPG": {"skips": 0, "n_pi": 1}}[algorithm]
    return (tiny_ppg if algorithm == "PPG" else tiny)(params | own, **keys)


def where_chosen(backend):
    """Triton is chosen on a GPU, and so is the eager stack that it is compared with."""
    return mock.patch.dict(os.environ, {GPU_PATH: str(int(backend == "triton"))})


def assert_like_eager(spec, backend):
    """After one iteration of updates, in which the clips come into play."""
    spec = spec | {"params": spec["params"] | SELECTED_BY[backend]}
    with where_chosen(backend):
        ours, eager = trainer_for(spec), trainer_for(spec, ["compile=eager"])
    assert (ours.algorithm.backend.name, eager.algorithm.backend.name) == (backend, "eager")
    first, is_off_policy = (
        eager.state["weights"].clone(),
        spec.get("algorithm", "").endswith(OFF_POLICY),
    )
    for _ in range(2 if is_off_policy else 1):
        found, expected = ours.iterate(), eager.iterate()
    for key, result in expected.items():
        untimed = {n: each for n, each in result.statistics.items() if not n.endswith("seconds")}
        assert {"critic_loss", "total_loss"} & untimed.keys()
        close = pytest.approx(untimed, rel=1e-3, abs=1e-4 if is_off_policy else 1e-5)
        assert {name: found[key].statistics[name] for name in untimed} == close
    assert (eager.state["weights"] - first).abs().max() > (0 if is_off_policy else 1e-3)
    allowed = {"rtol": 1e-3, "atol": 2e-5 if is_off_policy else 3e-5}
    for name, tensor in eager.state.items():
        torch.testing.assert_close(ours.state[name], tensor, **allowed, msg=f"{name}: {{}}".format)


@pytest.mark.parametrize(("backend", "algorithm"), each_pair(["torch"], but=("torch", "PPO")))
def test_a_back_end_trains_as_eager_torch_does(backend, algorithm):
    params = {} if algorithm in OFF_POLICY else BUSY | (BRIEF if backend == "triton" else {})
    assert_like_eager(small_spec(algorithm, params), backend)


# Beside small rewards, the noise on the target's action shows in the weights.
NOISY_TARGETS = {"target_noise": 1, "target_noise_clip": 1, "reward_scale": 0.01, "critic_lr": 0.03}


def runs_for_each_number(algorithm, params, env):
    if algorithm in OFF_POLICY:
        own = NOISY_TARGETS if algorithm == "TD3" else {}
        return replay_runs_that_each_change_a_number(algorithm, params | own)
    spec = small_spec(algorithm, EVERY_NUMBER_ACTIVE | params, env=env)
    return runs_that_each_change_a_number(spec)


def assert_every_number_is_honoured(backend, algorithm, env):
    """One stack, with a run for each number. Other tests show that each changes its run."""
    sizes = BRIEF if backend == "triton" else {}
    runs, eager_runs = (
        runs_for_each_number(algorithm, sizes | mode, env)
        for mode in (SELECTED_BY[backend], {"compile": "eager"})
    )
    with where_chosen(backend):
        ours, eager = (
            start_trainer([*each.values()], Allocation(), {}, StallWatch(60))
            for each in (runs, eager_runs)
        )
    assert ours.algorithm.backend.name == backend
    for _ in range(3 if algorithm in OFF_POLICY else 2):
        ours.iterate(), eager.iterate()
    trained = [name for name in eager.state if name.endswith(("weights", "target"))]
    found, expected = (torch.cat([x.state[name] for name in trained], 1) for x in (ours, eager))
    # Even in a brief run, the numbers that a kernel takes itself have more effect than is allowed.
    rows = dict(zip(runs, expected, strict=True))
    in_kernel = structs.struct_type("ReplayNumbers" if algorithm in OFF_POLICY else "Numbers").names
    for name in filter(rows.__contains__, in_kernel):
        assert (rows[name] - rows[""]).abs().max() > 2e-5, name
    allowed = {"atol": 5e-6, "rtol": 0}
    if not sizes and algorithm not in OFF_POLICY:
        allowed = {"atol": 1e-4, "rtol": 1e-3}
    torch.testing.assert_close(found, expected, **allowed)


@pytest.mark.parametrize(("backend", "algorithm"), each_pair(["torch", "triton"]))
def test_a_back_end_honours_every_number_that_the_algorithm_declares(backend, algorithm):
    assert_every_number_is_honoured(backend, algorithm, "packtune/Pendulum-v1")


@pytest.mark.parametrize(
    "backend",
    [pytest.param(x, marks=() if x == "kernel" else pytest.mark.very_long) for x in SELECTED_BY],
)
@pytest.mark.long
def test_it_honours_those_of_ppo_with_discrete_actions_too(backend):
    assert_every_number_is_honoured(backend, "PPO", "packtune/Acrobot-v1")


def test_each_number_in_the_kernels_is_a_declared_parameter():
    def declared(*algorithms):
        specs = (small_spec(each, {}) for each in algorithms)
        return {name for each in specs for name in prepare(each).runs[0].params.float_numbers()}

    assert set(structs.struct_type("Numbers").names) <= declared("PPO")
    assert set(structs.struct_type("ReplayNumbers").names) <= declared(*OFF_POLICY)


@pytest.mark.parametrize(
    ("kernel", "names"),
    [
        ("ppo", ["Layer", "Tower", "Net", "Numbers", "Descent", "Pass", "Adam", "Acting"]),
        ("replay", ["Trained", "ReplayNumbers", "Round", "Collecting"]),
    ],
)
def test_python_lays_out_each_struct_as_the_compiler_does(kernel, names):
    source = f'#include <stddef.h>\n#include "{Path(structs.__file__).with_name(kernel)}.c"\n'
    for name, kind in zip(names, map(structs.struct_type, names), strict=True):
        facts = [f"offsetof({name}, {n}) == {getattr(kind, n).offset}" for n in kind.names]
        facts.append(f"sizeof({name}) == {ctypes.sizeof(kind)}")
        source += "".join(f'_Static_assert({each}, "{each}");\n' for each in facts)
    command = [*c_compiler().command, "-DBFLOAT16=1", "-DSPARSE=1", "-fsyntax-only", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.parametrize("wrong", [{"table": torch.zeros(2).double()}, {"tables": torch.zeros(2)}])
def test_a_struct_refuses_another_dtype_or_an_unknown_field(wrong):
    with pytest.raises(AssertionError):
        structs.struct("Descent", **wrong)


@pytest.mark.parametrize("backwards", [False, True])
def test_the_kernels_running_sums_have_torchs_bits(backwards):
    ours = trainer_for(tiny()).algorithm.backend.reductions
    values, decays = torch.rand(2, 3, 50, 4, generator=torch.Generator().manual_seed(0))
    for arrays in [(values, decays), (values.double() / 3, (decays > 0.1).double())]:
        assert torch.equal(*(each.accumulate(*arrays, backwards) for each in (ours, IN_TORCH)))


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


REPLAY_SHAPES = {
    "fcnet_hiddens": st.lists(st.sampled_from([3, 16, 40]), min_size=1, max_size=3),
    "fcnet_activation": st.sampled_from(["tanh", "relu", "silu"]),
    "train_batch_size": st.sampled_from([5, 33, 128, 300]),
    "grad_clip": st.sampled_from([None, 0.05]),
    "target_network_update_freq": st.sampled_from([0, 7]),
    "n_step": st.sampled_from([1, 3]),
    "tau": st.just(0.3),
    "adam_epsilon": st.just(1e-4),
}
OWN = {
    "DQN": dict.fromkeys(["double_q", "dueling", "action_mask"], st.booleans())
    | {"td_error_loss_fn": st.sampled_from(["huber", "mse"]), "lr": st.just(0.01)},
    "SAC": {"tune_alpha": st.booleans(), "target_entropy": st.sampled_from([None, 9])},
    "TD3": {"policy_delay": st.integers(1, 3), "target_noise": st.sampled_from([0.2, 2])},
}


@pytest.mark.parametrize("algorithm", OFF_POLICY)
@given(data=st.data())
@settings(max_examples=15)
@pytest.mark.slow
def test_the_replay_kernel_follows_the_eager_path(algorithm, data):
    params = data.draw(st.fixed_dictionaries(REPLAY_SHAPES | OWN[algorithm]))
    env = "Taxi-v3" if algorithm == "DQN" else "Reacher-v5"
    assert_like_eager(tiny_replay(algorithm, params, env=env, seeds=2), "kernel")


@pytest.mark.parametrize("part", range(15))
@pytest.mark.very_long
def test_triton_follows_the_eager_path(part):
    @hypothesis.seed(part)
    @settings(max_examples=3)
    @given(**SHAPES)
    def check(env, params, free):
        assert_like_eager(spec_of(env, params, free, seeds=2), "triton")

    check()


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


def test_a_stack_with_two_kernels_asks_for_the_compiler_once(monkeypatch):
    commands, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda c, **k: commands.append(c) or run(c, **k))
    assert trainer_for(tiny_replay("SAC")).algorithm.backend.name == "kernel"
    assert sum("--version" in command for command in commands) == 1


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


def test_so_is_one_that_goes_on_on_another_processor(tmp_path, monkeypatch):
    train(tiny(), tmp_path)
    assert train(tiny(), tmp_path, ["stop.iterations=4"]).runs["resumed"].item() == "exactly"
    monkeypatch.setattr("packtune.worker.conditions.processor", lambda: "Apple M3")
    assert train(tiny(), tmp_path, ["stop.iterations=5"]).runs["resumed"].item() == "inexactly"


@pytest.mark.very_long
def test_torchs_compiler_keeps_the_promises_and_compiles_once_as_a_stack_shrinks(tmp_path):
    from torch._dynamo.utils import counters

    spec = tiny(BUSY | {"compile": "torch", "minibatch_size": 60})
    assert_like_eager(spec, "torch")
    train(spec, tmp_path / "nine", ["seeds=[9, 2]", "stop.iterations=2"])
    before = counters["stats"]["unique_graphs"]
    nine = train(spec, tmp_path / "nine", ["seeds=9"])
    assert counters["stats"]["unique_graphs"] - before == 2, "the loss, and Adam"
    assert set(nine.runs["compiled"]) == {"torch"}
    assert not any(name.endswith(".so") for code in nine.runs["code"] for name in code)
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
