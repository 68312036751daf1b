"""Steps a second with a researcher's own net or loss, a layer norm, a small CNN and bfloat16.

packtune trains a stack of 8 on one core. The contenders take turns, as in env_speed.py.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from contenders import HERE, REFERENCE, ours
from env_speed import Contenders, Round, peer, rates, report
from researcher import NormedMlp
from timing import machine, print_table
from torch import nn

from packtune.engines.fused.backends.c import building
from packtune.provenance.versions import processor

CODE, BREAKOUT = HERE / "researcher.py", "MinAtar/Breakout-v1"
CARTPOLE = REFERENCE["params"] | {"lr": 1e-3}
SHAPES = ("num_envs_per_env_runner", "train_batch_size", "minibatch_size", "num_epochs")
MINATAR = {
    "the reference sweep's shapes": [CARTPOLE[name] for name in SHAPES],
    "CleanRL's for Atari": [8, 1024, 256, 4],
}
WIDE, HALF = {"fcnet_hiddens": [256, 256]}, {"precision": "bf16-mixed"}
SAC = {"algorithm": "SAC", "preset": "sb3"}


def sb3(env: str, params: dict, module=None, features: int = 64, shared: bool = False) -> Round:
    """Stable-Baselines3's PPO at these shapes, with its own 64x64 nets or heads on `module`."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Extractor(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, features)
            self.net = module(space.shape)

        def forward(self, observations):
            return self.net(observations)

    own = {"features_extractor_class": Extractor, "share_features_extractor": shared}
    envs = params["num_envs_per_env_runner"]
    model = PPO(
        "MlpPolicy",
        make_vec_env(env, envs),
        n_steps=params["train_batch_size"] // envs,
        batch_size=params["minibatch_size"],
        n_epochs=params["num_epochs"],
        policy_kwargs=own | {"net_arch": []} if module else {},
        device="cpu",
    )
    return peer(model)


def nets() -> None:
    """`compile: eager` is what a module gets that has a layer which the C kernel lacks."""
    params = {name: value for name, value in CARTPOLE.items() if name != "fcnet_hiddens"}
    params["model"] = f"{CODE}:NormedMlp"
    with Contenders() as each:
        contenders = {
            "packtune": each.packtune("CartPole-v1", params),
            "`compile: eager`": each.packtune("CartPole-v1", params | {"compile": "eager"}),
            "SB3": sb3("CartPole-v1", params, NormedMlp),
        }
        report("a user's LayerNorm MLP", rates(contenders, rounds=5), "SB3")


def losses() -> None:
    with Contenders() as each:
        contenders = {
            name: each.packtune("CartPole-v1", CARTPOLE, keys={"algorithm": f"{CODE}:{name}"})
            for name in ("SmallLogits", "OwnSurrogate")
        }
        contenders["PPO"] = each.packtune("CartPole-v1", CARTPOLE)
        contenders["SB3"] = sb3("CartPole-v1", CARTPOLE)
        report("a user's loss", rates(contenders, rounds=5), "SB3", "PPO")


def layer_norm() -> None:
    with Contenders() as each:
        contenders = {
            "layer_norm": each.packtune("CartPole-v1", CARTPOLE | {"layer_norm": True}),
            "mlp": each.packtune("CartPole-v1", CARTPOLE),
        }
        report("PPO, 64x64", rates(contenders, rounds=15), "mlp")


class MinAtarNet(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Conv2d(shape[2], 16, 3), nn.ReLU(), nn.Flatten())
        self.extend([nn.Linear(16 * (shape[0] - 2) * (shape[1] - 2), 128), nn.ReLU()])

    def forward(self, observations):
        return super().forward(observations.permute(0, 3, 1, 2))


def small_cnn() -> None:
    """The kernel skips zeros, of which a net has the most at first. So the stack trains a while."""
    for title, shapes in MINATAR.items():
        params = {"model": "small_cnn", "vf_share_layers": True} | dict(
            zip(SHAPES, shapes, strict=True)
        )
        with Contenders() as each:
            stack = each.packtune(BREAKOUT, params, keys={"preset": "sb3"})
            for _ in range(50_000 // params["train_batch_size"]):
                stack()
            contenders = {"packtune": stack, "SB3": sb3(BREAKOUT, params, MinAtarNet, 128, True)}
            report(f"MinAtar Breakout, {title}", rates(contenders, rounds=9), "SB3")


def bfloat16() -> None:
    has = "has" if "avx512_bf16" in processor("flags").split() else "lacks"
    print(f"\nThis processor {has} AVX-512's instructions for bfloat16.")
    both_precisions("bf16-mixed")


def bfloat16_estimate() -> None:
    """What `bfloat16` would show if a product of pairs cost one float32 multiply-add.

    A copy of the kernel has that in the instruction's place. Its sums are wrong, so it is built
    in a cache of its own.
    """
    head = "INLINE held_vec plus_pairs(held_vec sum, held_vec a, held_vec b) {"
    with tempfile.TemporaryDirectory() as scratch:
        sources = shutil.copytree(Path(building.__file__).parent, Path(scratch, "sources"))
        before, after = (sources / "products.h").read_text().split(head)
        (sources / "products.h").write_text(f"{before}{head}return plus_product(sum, a, b);{after}")
        with mock.patch.multiple(building, _HERE=sources, cache_folder=lambda: Path(scratch)):
            both_precisions("bf16-mixed, estimated")


def both_precisions(name: str) -> None:
    brief = {"steps_per_iteration": 20, "num_steps_sampled_before_learning_starts": 10}
    for title, env, params, keys in [
        ("PPO", "CartPole-v1", CARTPOLE | WIDE, None),
        ("SAC", "Pendulum-v1", brief | WIDE, SAC),
    ]:
        with Contenders() as each:
            contenders = {
                name: each.packtune(env, params | HALF, keys=keys),
                "fp32": each.packtune(env, params, keys=keys),
            }
            report(f"{title}, 256x256", rates(contenders, rounds=9), "fp32")


def bfloat16_scores() -> None:
    """As whole sweeps with 8 seeds, on all cores."""
    both, rows = WIDE | {"precision": {"grid": ["fp32", "bf16-mixed"]}}, []
    specs = {
        "PPO, CartPole, 60,000 steps": {
            "env": "CartPole-v1",
            "params": CARTPOLE | both,
            "stop": {"steps": 60_000},
        },
        "SAC, Pendulum, 5,000 steps": {
            "env": "Pendulum-v1",
            "algorithm": "SAC",
            "preset": "fast",
            "params": both,
            "stop": {"steps": 5000},
        },
    }
    for name, spec in specs.items():
        scores = ours(spec | {"seeds": 8}).runs.groupby("precision")["score"]
        cells = {key: f"{np.mean(each):.0f} ±{2.365 * each.sem():.0f}" for key, each in scores}
        rows.append([name, cells["fp32"], cells["bf16-mixed"]])
    print()
    print_table(["score, with its 95% interval", "fp32", "bf16-mixed"], rows)


PARTS = {
    each.__name__: each
    for each in (nets, losses, layer_norm, small_cnn, bfloat16, bfloat16_estimate)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*PARTS, "scores"])
    only = parser.parse_args().only
    print(machine())
    if only in (None, "scores"):
        bfloat16_scores()
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for name, part in PARTS.items():
        if only in (None, name):
            part()
