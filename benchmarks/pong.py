"""PPO on Pong on one core, beside RLlib and Stable-Baselines3, and whether stacking CNNs would pay.

The settings are those of examples/atari/pong.yaml that all three trainers have.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from timing import PACKTUNE, machine, print_table, timed
from torch.nn import functional

import analysis

PARAMS = {
    "vf_share_layers": True,
    "num_envs_per_env_runner": 8,
    "train_batch_size": 1024,
    "minibatch_size": 256,
    "num_epochs": 3,
    "lr": 2.5e-4,
    "clip_param": 0.1,
    "lambda_": 0.95,
    "entropy_coeff": 0.01,
    "use_kl_loss": False,
    "grad_clip": 0.5,
    "clip_rewards": True,
    "num_gpus": 0,
}
SPEC = {"env": "ALE/Pong-v5", "env_config": {"repeat_action_probability": 0}, "params": PARAMS}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def ours(spec: Path, engine: str) -> float:
    out = spec.parent / engine
    timed([*PACKTUNE, "run", str(spec), "--out", str(out), "--set", f"engine={engine}"])
    history = analysis.load(out).history
    first, last = history.iloc[0], history.iloc[-1]
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def peer(script: str, spec: Path) -> float:
    command = [sys.executable, str(Path(__file__).parent / "peers" / script), str(spec)]
    return float(timed(command, ONE_THREAD).output.splitlines()[-1])


def convolution_seconds(runs: int) -> float:
    """For one run: the Nature CNN's convolutions and their gradients, as groups of a stack."""
    layers = [(32, 4, 8, 4), (64, 32, 4, 2), (64, 64, 3, 1)]
    last = {"memory_format": torch.channels_last}
    weights = [
        torch.randn(runs * out, into, side, side).contiguous(**last).requires_grad_()
        for out, into, side, _ in layers
    ]
    images, times = torch.rand(256, 4 * runs, 84, 84).contiguous(**last), []
    for _ in range(6):
        began, hidden = time.perf_counter(), images
        for weight, (*_, stride) in zip(weights, layers, strict=True):
            hidden = functional.conv2d(hidden, weight, stride=stride, groups=runs).relu_()
        torch.autograd.grad(hidden.sum(), weights)
        times.append(time.perf_counter() - began)
    return min(times) / runs


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        spec = Path(scratch, "spec.json")
        spec.write_text(json.dumps(SPEC | {"stop": {"iterations": 9}}))
        rates = {
            "packtune": ours(spec, "fused"),
            "Stable-Baselines3": peer("pong_sb3.py", spec),
            "RLlib": peer("pong_rllib.py", spec),
            "packtune, `engine: rllib`": ours(spec, "rllib"),
        }
    print(machine())
    print_table(
        ["trainer", "steps/s", "packtune's lead"],
        [[name, f"{rate:.0f}", f"{rates['packtune'] / rate:.2f}x"] for name, rate in rates.items()],
    )
    slowdown = convolution_seconds(4) / convolution_seconds(1)
    print(f"In a stack of 4, a run's convolutions take {slowdown:.2f}x their time alone.")


if __name__ == "__main__":
    main()
