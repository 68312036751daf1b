"""The Triton back end in Triton's interpreter. test_backends.py holds it to torch's results."""

import os
import re
import subprocess
import sys

import pytest
import torch

from packtune.engines.fused.backends.triton import backend
from packtune.engines.fused.backends.triton.backend import TOLERANCES, TritonBackend
from packtune.engines.fused.backends.triton.comparison import largest_differences
from tests.helpers import ROOT, fingerprints, learnt, render, tiny, tiny_ppg, train, trainer_for

pytestmark = pytest.mark.usefixtures("gpu_path")
# The interpreter takes a good part of a second for each minibatch.
BRIEF = {"train_batch_size": 16, "minibatch_size": 16, "num_epochs": 1, "vf_share_layers": True}
BRIEF |= {"num_envs_per_env_runner": 8}


def brief(params=None, env="packtune/CartPole-v1", **keys):
    return tiny(BRIEF | (params or {}), env=env, stop={"iterations": 2}, **keys)


@pytest.fixture
def _unverified(monkeypatch, tmp_path):
    monkeypatch.setattr(TritonBackend, "_agreed", set())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("spec", "chosen"),
    [
        (brief({"fcnet_hiddens": [256, 256], "precision": "bf16-mixed"}), "triton"),
        (brief({"fcnet_hiddens": [257]}), "eager"),
        (brief({"precision": "fp16-mixed"}), "eager"),
        (brief({"compile": "eager"}), "eager"),
        (tiny_ppg(), "eager"),
    ],
)
def test_a_rule_on_the_shape_chooses_it(monkeypatch, spec, chosen):
    monkeypatch.setattr(TritonBackend, "verify", lambda *given: None)
    assert trainer_for(spec).algorithm.backend.name == chosen


@pytest.mark.parametrize(
    "env", ["packtune/Pendulum-v1", pytest.param("CartPole-v1", marks=pytest.mark.long)]
)
@pytest.mark.slow
def test_a_run_has_the_same_bits_alone_stacked_and_resumed(tmp_path, env):
    spec = brief({"normalize_observations": True, "normalize_rewards": True}, env)
    stacked = train(spec, tmp_path / "stacked", ["seeds=[4, 5]"])
    train(spec, tmp_path / "alone", ["seeds=[5]", "stop.iterations=1"])
    alone = train(spec, tmp_path / "alone", ["seeds=[5]"])
    run = alone.runs.iloc[0]
    assert (run["compiled"], run["resumed"], run["replay"]["stack_size"]) == (
        "triton",
        "exactly",
        None,
    )
    own = learnt(stacked)[stacked.history["run_id"] == run["run_id"]]
    assert own.reset_index(drop=True).equals(learnt(alone))
    assert len(set(fingerprints(stacked).values())) == 2


@pytest.mark.parametrize("precision", ["tf32", "bf16-mixed"])
@pytest.mark.slow
def test_each_precision_agrees_with_float32_to_its_own_rounding(monkeypatch, precision):
    """The interpreter multiplies tf32 as float32. bfloat16 it really rounds."""
    monkeypatch.setattr("packtune.engines.devices.mode_fault", lambda *given: None)
    monkeypatch.setattr("packtune.engines.fused.stack.allow_tf32", lambda *given: None)
    monkeypatch.setattr(TritonBackend, "verify", lambda *given: None)
    algorithm = trainer_for(brief({"precision": precision})).algorithm
    differences = largest_differences(algorithm.backend, algorithm.loss)
    assert max(differences.values()) < TOLERANCES[precision] / 4
    assert (differences["the gradient"] > 1e-4) == (precision == "bf16-mixed")


def wrong_gradient(steps):
    return lambda self, state, *more: (steps(self, state, *more), state["mean"].mul_(1.01))[0]


def does_not_fit(steps):
    def launch(*given):
        raise RuntimeError("out of resource: shared memory")

    return launch


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (wrong_gradient, "Triton and torch differ in the gradient, by 0.01"),
        (does_not_fit, "did not run (RuntimeError: out of resource: shared memory"),
    ],
)
@pytest.mark.slow
@pytest.mark.usefixtures("_unverified")
def test_a_kernel_that_fails_its_first_use_gives_way_to_torch(tmp_path, monkeypatch, fault, cause):
    from packtune.engines.fused.backends.triton.binding import TritonDescent

    monkeypatch.setattr(TritonDescent, "steps", fault(TritonDescent.steps))
    sweep = train(brief(), tmp_path / "out")
    assert sweep.runs["compiled"].item() == "eager"
    assert cause in sweep.runs["notes"].item()[0]
    assert b"it ran on torch's kernels" in render(sweep, "table")
    eager = train(brief({"compile": "eager"}), tmp_path / "eager")
    assert fingerprints(sweep) == fingerprints(eager)


@pytest.mark.usefixtures("_unverified")
def test_a_kernel_that_poisons_its_process_is_not_tried_by_the_next(monkeypatch):
    monkeypatch.setattr(backend, "largest_differences", does_not_fit(None))
    monkeypatch.setattr(backend, "is_poisoned", lambda: True)
    with pytest.raises(RuntimeError, match="shared memory"):
        trainer_for(brief())
    assert "have crashed on this card" in trainer_for(brief()).notes[0]


@pytest.fixture
def hopper(monkeypatch, _unverified):
    """A card on which the forms in the returned set differ from torch."""
    wrong = set()
    monkeypatch.setattr(backend, "_capability", lambda workload: (9, 0))
    monkeypatch.setattr(
        backend, "largest_differences", lambda form, loss: {"a sum": float(form.wgmma in wrong)}
    )
    return wrong


@pytest.mark.parametrize(
    ("wrong", "compiler", "note"),
    [
        (set(), r"Triton [\d.]+", None),
        ({True}, r"Triton [\d.]+ without wgmma", "without wgmma, which is slower: Triton and"),
        ({True, False}, "None", "it ran on torch's kernels, which is slower: Triton and"),
    ],
)
def test_a_hopper_tries_without_its_matrix_instructions_before_torch(hopper, wrong, compiler, note):
    hopper |= wrong
    trainer = trainer_for(brief())
    assert re.fullmatch(compiler, str(trainer.computed_in()["compiler"]))
    assert [note in each for each in trainer.notes] == [True] * bool(note)


def test_a_crash_with_wgmma_leaves_the_next_process_the_other_form(hopper, monkeypatch):
    with monkeypatch.context() as crashing:
        crashing.setattr(backend, "largest_differences", does_not_fit(None))
        crashing.setattr(backend, "is_poisoned", lambda: True)
        with pytest.raises(RuntimeError, match="shared memory"):
            trainer_for(brief())
    assert trainer_for(brief()).computed_in()["compiler"].endswith("without wgmma")


def test_a_record_names_the_form_that_tritons_own_variable_asks_for(hopper, monkeypatch):
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    trainer = trainer_for(brief())
    assert trainer.computed_in()["compiler"].endswith("without wgmma")
    assert trainer.notes == []


def test_each_form_is_launched_under_its_own_variable_and_key(hopper, monkeypatch):
    """Triton's cache in memory goes by a launch's arguments, and its compiler by the variable."""
    from packtune.engines.fused.backends.triton import layers, ppo

    launches = set()

    def launch(*given, **keywords):
        launches.add((keywords["WGMMA"], os.environ.get("DISABLE_MMA_V3")))

    for kernel in (layers.evaluate, ppo.descend):
        monkeypatch.setattr(kernel, "run", launch)
    for wrong in (set(), {True}):
        hopper |= wrong
        TritonBackend._agreed.clear()
        algorithm = trainer_for(brief()).algorithm
        largest_differences(algorithm.backend, algorithm.loss)
    assert launches == {(True, None), (False, "1")}
    assert "DISABLE_MMA_V3" not in os.environ


@pytest.mark.slow
def test_the_second_form_has_no_wgmma_on_an_h100_though_the_first_is_in_the_cache(tmp_path):
    program = (
        "from compile_kernels import layers, usage\n"
        "net = {'ACTIVATION': 'relu', 'PRECISION': 'bf16', 'SAMPLES': 16}\n"
        "print(*(usage(layers.evaluate, net, 'fp32', 90, each)[-1] for each in (True, False)))"
    )
    variables = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", program]
    first, second = subprocess.check_output(command, cwd=ROOT / "benchmarks", env=variables).split()
    assert int(first) > int(second) == 0


@pytest.mark.usefixtures("_unverified")
def test_a_lack_of_memory_is_not_the_kernels_fault(monkeypatch):
    monkeypatch.setattr(backend, "largest_differences", lambda *given: torch.empty(2**60))
    with pytest.raises(RuntimeError, match="allocate"):
        trainer_for(brief())


@pytest.mark.slow
def test_without_triton_a_cpu_trains_as_usual_and_a_gpu_says_so():
    program = (
        "import os, sys; sys.modules['triton'] = None\n"
        "from tests.helpers import tiny, trainer_for\n"
        "print(trainer_for(tiny()).notes)\n"
        "del os.environ['PACKTUNE_GPU_PATH']\n"
        "print(trainer_for(tiny()).algorithm.backend.name)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert "Triton did not load" in printed
    assert printed.endswith("\nkernel\n")


@pytest.mark.very_long
def test_every_form_compiles_for_an_a100_and_an_h100_and_the_reference_does_not_spill():
    subprocess.run([sys.executable, ROOT / "benchmarks" / "compile_kernels.py"], check=True)
