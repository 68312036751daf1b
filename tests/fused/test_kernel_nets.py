"""The C kernel on layer norms, convolutions, bfloat16, and users' own nets and losses."""

import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from packtune.engines.compilers import c_compiler
from packtune.engines.fused.backends.c import building
from tests.fused.test_backends import BUSY, assert_like_eager
from tests.helpers import ROOT, fingerprints, tiny, tiny_replay, train, trainer_for

ODD = BUSY | {"train_batch_size": 150, "minibatch_size": 131, "num_envs_per_env_runner": 3}
ODD |= {"grad_clip": 0.5}
CALM = {"adam_epsilon": 1e-3, "tau": 0.3, "train_batch_size": 37}
SMALL_CNN = {"model": "small_cnn", "cnn_channels": [13], "cnn_hidden": 21}
BF16 = {"precision": "bf16-mixed"}


class Board(gym.Env):
    """Random pictures of 5 x 6 x 3, whose first byte tells the rewarded action.

    As floats, they are nearly all zeros.
    """

    def __init__(self, dtype="uint8", box=False):
        self.observation_space = gym.spaces.Box(0, 255, (5, 6, 3), dtype)
        self.action_space = gym.spaces.Box(-1, 1, (2,)) if box else gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        seen = self.np_random.integers(256, size=(5, 6, 3), dtype=np.uint8)
        if self.observation_space.dtype == np.float32:
            seen = (seen < 5).astype(np.float32)
        return (
            seen,
            float(np.sum(action) > seen[0, 0, 0] % 2),
            self.np_random.random() < 0.1,
            False,
            {},
        )


BOARD = f"{__file__}:Board"


def model(name):
    return {"model": f"{Path(__file__).with_name('traced_models.py')}:{name}"}


def spec_for(algorithm, params, **keys):
    if not algorithm.endswith(("DQN", "SAC", "TD3")):
        spec = tiny(ODD | params, **keys)
    else:
        spec = tiny_replay(algorithm[-3:], CALM | params, **keys)
    if params.get("model", "mlp") != "mlp":
        del spec["params"]["fcnet_hiddens"]
    own = "" if algorithm in ("PPO", "DQN", "SAC", "TD3") else "tests.extending.own_algorithms:"
    return spec | {"algorithm": own + algorithm, "seeds": 2}


PENDULUM, FREE = {"env": "Pendulum-v1"}, {"free_log_std": True}
NORMED = {"layer_norm": True, "fcnet_hiddens": [19, 5]}
CASES = {
    "layer norm, PPO": spec_for("PPO", NORMED | {"fcnet_activation": "silu"}),
    "layer norm, DQN": spec_for("DQN", NORMED),
    "layer norm, SAC": spec_for("SAC", NORMED),
    "layer norm, TD3": spec_for("TD3", NORMED),
    "small_cnn, PPO": spec_for("PPO", SMALL_CNN, env=BOARD),
    "small_cnn, PPO, shared": spec_for(
        "PPO",
        SMALL_CNN | {"vf_share_layers": True, "layer_norm": True, "cnn_channels": [3, 14]},
        env=BOARD,
        env_config={"dtype": "float32"},
    ),
    "small_cnn, DQN": spec_for("DQN", SMALL_CNN | {"layer_norm": True}, env=BOARD),
    "residual, PPO": spec_for("PPO", model("Residual") | FREE, **PENDULUM),
    "residual, SAC": spec_for("SAC", model("Residual")),
    "one env": spec_for("PPO", model("Residual") | {"num_envs_per_env_runner": 1}),
    "wide, with many zeros": spec_for(
        "PPO",
        SMALL_CNN | {"cnn_channels": [64], "cnn_hidden": 300},
        env=BOARD,
        env_config={"dtype": "float32"},
    ),
    "tokens, DQN": spec_for("DQN", model("Tokens") | {"dueling": False}),
    "convolving, PPO": spec_for("PPO", model("Convolving"), env=BOARD),
    "convolving, TD3": spec_for("TD3", model("Convolving"), env=BOARD, env_config={"box": True}),
    "own critic": spec_for("PPO", {"critic": model("Plain")["model"]}),
    "a term": spec_for("SmallLogits", {"vf_share_layers": True}),
    "a term on a Box": spec_for("Tails", FREE, **PENDULUM),
    "a term on observations": spec_for("Projects", model("Plain")),
    "a whole loss": spec_for("Reweighted", FREE, **PENDULUM),
    "DQN's term": spec_for("ConservativeDQN", {}),
    "SAC's term": spec_for("CloningSAC", NORMED),
    "TD3's term": spec_for("CloningTD3", model("Plain")),
}


@pytest.mark.parametrize("spec", CASES.values(), ids=list(CASES))
@pytest.mark.slow
def test_the_kernel_follows_torch(spec):
    assert_like_eager(spec, "kernel")


def cases_in_stacks():
    half = {
        "bfloat16, PPO": spec_for("PPO", NORMED | BF16),
        "bfloat16, SAC": spec_for("SAC", BF16),
    }
    usual = ("layer norm, SAC", "small_cnn, PPO", "residual, PPO", "a term", "bfloat16, PPO")
    return [
        pytest.param(spec, id=name, marks=pytest.mark.slow if name in usual else pytest.mark.long)
        for name, spec in (CASES | half).items()
    ]


@pytest.mark.parametrize("spec", cases_in_stacks())
def test_a_run_has_the_same_bits_alone_stacked_and_resumed(tmp_path, spec):
    stacked = train(spec, tmp_path / "stacked", ["seeds=[3, 7, 5]"])
    assert set(stacked.runs["compiled"]) == {"kernel"}
    assert len(set(fingerprints(stacked).values())) == 3
    train(spec, tmp_path / "alone", ["seeds=[7]", "stop.iterations=2"])
    alone = train(spec, tmp_path / "alone", ["seeds=[7]"])
    assert alone.runs["resumed"].item() == "exactly"
    assert fingerprints(alone).items() <= fingerprints(stacked).items()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Gated", "has no 'sigmoid'"),
        ("Branching", "has no 'gt'"),
        ("MixesSamples", "with the samples first"),
        ("Rounds", "has no 'to'"),
        ("Frozen", "not frozen"),
        ("Transposes", "only as they are"),
        ("Leans", "only in its usual form"),
        ("StopsTheGradient", "has no 'set_grad_enabled'"),
        ("ReversesTheGradient", "other gradients"),
    ],
)
def test_a_module_that_the_kernel_would_get_wrong_runs_in_torch_and_says_why(name, reason):
    trainer = trainer_for(spec_for("PPO", model(name)))
    assert trainer.algorithm.backend.name == "eager"
    assert reason in " ".join(trainer.notes)


def rounded(tensor):
    return tensor.bfloat16().double()


def passes_by_hand(layers, seen, slopes, operand):
    """An MLP's outputs and gradients in float64, with `operand` applied to each product's."""
    inputs, gradients = [seen], []
    for weight, bias in layers:
        inputs.append((raw := operand(weight) @ operand(inputs[-1]) + bias).tanh())
    for (weight, _), hidden in zip(layers[::-1], inputs[-2::-1], strict=True):
        gradients.insert(0, operand(slopes) @ operand(hidden).T)
        slopes = (operand(weight).T @ operand(slopes)) * (1 - hidden * hidden)
    return raw, gradients


@given(
    hiddens=st.lists(st.sampled_from([1, 7, 14, 33, 70, 512, 530]), min_size=1, max_size=2),
    samples=st.sampled_from([1, 9, 40, 131]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
@example(hiddens=[512, 300], samples=131, dtype=torch.float32)
@example(hiddens=[1100, 7], samples=3, dtype=torch.bfloat16)
@settings(max_examples=20)
@pytest.mark.slow
def test_products_are_right_at_odd_shapes(hiddens, samples, dtype):
    assert_products_are_right(hiddens, samples, dtype)


def assert_products_are_right(hiddens, samples, dtype):
    trainer = trainer_for(tiny(BF16 | {"fcnet_hiddens": hiddens, "vf_share_layers": True}))
    net, weights = trainer.algorithm.net, trainer.state["weights"].to(dtype)
    generator = torch.Generator().manual_seed(0)
    seen, slopes = (torch.randn(1, *x, generator=generator) for x in [(samples, 4), (3, samples)])
    layers = [(weight[0].double(), bias[0].double()) for weight, bias in net.unpadded(weights)]
    is_half = dtype == torch.bfloat16
    given = layers, seen[0].T.double(), slopes[0].double()
    heads, gradients = passes_by_hand(*given, rounded if is_half else torch.clone)
    found = net.heads(weights, seen)[0].double()
    # A value next to a rounding boundary may fall either way, so this takes the mean.
    assert (found - heads).abs().mean() < 2e-5
    assert not is_half or (found - passes_by_hand(*given, torch.clone)[0]).abs().mean() > 2e-5
    pulled, _ = net.pulled_back(weights, seen, slopes, True, False)
    for (weight, _), expected in zip(net.unpadded(pulled), gradients, strict=True):
        assert (weight[0] - expected).norm() <= (2e-2 if is_half else 1e-4) * expected.norm()


@pytest.mark.parametrize("algorithm", ["PPO", "DQN", "SAC", "TD3", "SmallLogits", "Reweighted"])
@pytest.mark.slow
def test_bfloat16_trains_nearly_as_torch_does_and_not_as_float32(algorithm):
    spec = spec_for(algorithm, {"fcnet_hiddens": [33, 18], "adam_epsilon": 1})
    moves = []
    for overrides in ([], ["compile=eager"], ["precision=fp32"]):
        trainer = trainer_for(spec, ["precision=bf16-mixed", *overrides])
        first = trainer.state["weights"].clone()
        for _ in range(1 if spec["stop"]["iterations"] == 3 else 2):
            trainer.iterate()
        moves.append(trainer.state["weights"] - first)
        if not overrides:
            computed = trainer.computed_in()
            assert (computed["compiled"], computed["learner_dtype"]) == ("kernel", "bfloat16")
    ours, in_torch, in_float32 = moves
    assert (ours - in_torch).norm() < 0.1 * in_torch.norm()
    assert (ours - in_float32).norm() > 1e-4 * in_float32.norm()


@pytest.mark.parametrize("lanes", [4, pytest.param(16, marks=pytest.mark.very_long)])
@pytest.mark.long
def test_the_vectors_of_other_processors_give_the_same(monkeypatch, lanes):
    monkeypatch.setattr(building, "FLAGS", [*building.FLAGS, f"-DLANES={lanes}"])
    for dtype in (torch.float32, torch.bfloat16):
        assert_products_are_right([70, 530], 131, dtype)
    for name in ("small_cnn, PPO, shared", "one env", "residual, SAC", "small_cnn, DQN"):
        assert_like_eager(CASES[name], "kernel")


def sanitised(tmp_path, *arguments, flags=""):
    """Run Python with the kernels under AddressSanitizer, which also guards torch's arrays."""
    compiler = " ".join(c_compiler().command)
    asked = [*compiler.split(), "-print-file-name=libasan.so"]
    variables = {
        "CC": f"{compiler} {flags} -fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": subprocess.check_output(asked, text=True).strip(),
        "ASAN_OPTIONS": "detect_leaks=0",
        "XDG_CACHE_HOME": str(tmp_path),
    }
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("which", "flags"),
    [
        ("follows_torch and not term", ""),
        ("term or products or bfloat16_trains", ""),
        # AVX-512's vectors reach further past the end of an array.
        ("products or (follows_torch and (shared or zeros or one or residual))", "-DLANES=16"),
    ],
)
@pytest.mark.very_long
def test_the_kernels_pass_under_addresssanitizer(tmp_path, which, flags):
    chosen = "-k", f"({which}) and not sanitizer and not same_bits", "-m", "not long"
    result = sanitised(
        tmp_path, "-m", "pytest", "-qxs", "-p", "no:cacheprovider", __file__, *chosen, flags=flags
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.mark.long
def test_addresssanitizer_notices_scratch_that_is_too_small(tmp_path):
    program = (
        "from tests.helpers import *; trainer = trainer_for(tiny()); net = trainer.algorithm.net;"
        "net.scratch = net.scratch[:2000].clone(); trainer.iterate()"
    )
    assert "ERROR: AddressSanitizer" in sanitised(tmp_path, "-c", program).stderr
