"""Exercises on a real GPU what the tests cannot: CUDA arithmetic and graphs, the memory cap,
`auto`, and the pixel recipes. Those need packtune[atari,procgen].

With --simulate it runs on a logical GPU, which checks this script and proves nothing about a card.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import pandas as pd

import analysis
import sweeps
from packtune.envs.classic_control import GpuCartPole
from packtune.provenance import versions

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
EXAMPLES = Path(__file__).parent.parent / "examples"
CAPTURED = {
    "rollout": {"env": "packtune/GpuCartPole-v0"},
    "step": {"env": "CartPole-v1"},
    "fp16": {"env": "packtune/Pendulum-v1", "params": {"precision": "fp16-mixed"}},
}


class Hoarder(GpuCartPole):
    """Takes 30% of the card at each step: too much for a share of 0.25, and not for 0.5."""

    def step(self, state, action, noise):
        import torch

        if state.is_cuda:
            size = torch.cuda.get_device_properties(state.device).total_memory
            torch.empty(int(0.3 * size), dtype=torch.uint8, device=state.device)
        return super().step(state, action, noise)


class Check:
    def __init__(self, scratch: Path, simulate: bool) -> None:
        self.scratch, self.real = scratch, not simulate
        self.modes = ["fp32", "bf16-mixed", "fp16-mixed"] + ["tf32"] * self.real

    def sweep(self, name: str, params: dict, **keys) -> pd.DataFrame:
        spec = {"env": "packtune/GpuCartPole-v0", "params": PARAMS | params}
        spec |= {"stop": {"iterations": 3}} | keys
        sweep = sweeps.run(spec, self.scratch / name, cpus=8, simulate_gpus=int(not self.real))
        assert all(verdict.passed for verdict in analysis.check(sweep)), analysis.check(sweep)
        assert set(sweep.runs["status"]) == {"finished"}, sweep.runs["error"].tolist()
        assert set(sweep.runs["device"]) == {"cuda:0" if self.real else "cpu"}
        return sweep.runs

    def every_precision_learns_and_repeats(self) -> None:
        checks = {"reward": {"target": 100, "configs": "all"}, "reruns": 1}
        keys = {"seeds": 3, "stop": {"steps": 100_000, "reward": 100}, "checks": checks}
        runs = self.sweep("modes", {"precision": {"grid": self.modes}}, **keys)
        assert set(runs["learner_dtype"]) == {"float32", "bfloat16", "float16"}

    def a_resumed_run_is_exact(self) -> None:
        self.sweep("resumed", {}, seeds=8, env="CartPole-v1", stop={"iterations": 1})
        resumed, whole = (
            self.sweep(n, {}, seeds=8, env="CartPole-v1") for n in ("resumed", "whole")
        )
        assert list(resumed["fingerprint"]) == list(whole["fingerprint"])

    def rllib_holds_shares_in_half_precision_and_repeats(self) -> None:
        params = {"precision": "fp16-mixed", "inference_precision": "fp16", "num_epochs": 1}
        params |= {"num_env_runners": 1, "num_gpus_per_env_runner": 0.1}
        runs = self.sweep("rllib", params, checks={"reruns": 1})
        assert all(actor["gpu_ids"] for actors in runs["actors"] for actor in actors)

    def a_greedy_trial_hits_its_cap_and_gets_a_larger_share(self) -> None:
        runs = self.sweep("greedy", {}, env=f"{__file__}:Hoarder")
        assert runs["gpu_share"].item() == (0.5 if self.real else 0.25)

    def auto_measures_and_packs(self) -> None:
        runs = self.sweep("auto", {"num_gpus": "auto"}, seeds=256 if self.real else 16)
        assert (runs["peak_gpu_memory"] > 0).all() == self.real
        columns = ["gpu_share", "stack_size", "peak_gpu_memory", "gpu_load", "steps_per_second"]
        print(runs[columns].mean().to_dict())

    def captured_graphs_give_the_eager_results(self) -> None:
        for name, keys in CAPTURED.items():
            params = {"cuda_graphs": {"grid": [False, self.real]}, "normalize_observations": True}
            runs = self.sweep(
                f"graphs {name}",
                params | keys.get("params", {}),
                seeds=4,
                stop={"iterations": 5},
                env=keys["env"],
            )
            assert (runs.groupby("seed")["fingerprint"].nunique() == 1).all(), name

    def torch_compile_learns_and_repeats(self) -> None:
        keys = {"stop": {"steps": 100_000, "reward": 100}, "checks": {"reward": 100, "reruns": 1}}
        runs = self.sweep(
            "compiled", {"compile": "torch", "cuda_graphs": self.real}, seeds=2, **keys
        )
        assert set(runs["compiled"]) == {"torch"}

    def ppo_on_atari_repeats(self) -> None:
        self._recipe(
            "atari/pong",
            "stop={iterations: 3}",
            "evaluation_interval=3",
            "evaluation_max_steps=200",
        )

    def ppg_on_procgen_repeats(self) -> None:
        self._recipe(
            "procgen/miner", "stop={iterations: 3}", "skips=1", "n_pi=2", "retune_epochs=1"
        )

    def _recipe(self, name: str, *overrides: str) -> None:
        """At its published sizes on a GPU, eagerly and captured, and reduced on a CPU."""
        example = EXAMPLES / f"{name}{'' if self.real else '-reduced'}.yaml"
        overrides += ("seeds=1", "checks.reruns=1", "num_gpus=0.5", "schedule_steps=1e6")
        overrides += ("cuda_graphs={grid: [false, true]}", "num_env_threads=4") * self.real
        sweep = sweeps.run(
            example,
            self.scratch / name,
            overrides=overrides,
            cpus=8,
            simulate_gpus=int(not self.real),
        )
        assert all(verdict.passed for verdict in analysis.check(sweep)), analysis.check(sweep)
        assert set(sweep.runs["status"]) == {"finished"}, sweep.runs["error"].tolist()
        assert sweep.runs["fingerprint"].nunique() == 1
        print(sweep.runs[["cuda_graphs", "peak_gpu_memory", "steps_per_second"]].to_dict("records"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--only", default="", help="run the checks whose names hold this")
    arguments, failures = parser.parse_args(), 0
    simulate = arguments.simulate
    print(versions())
    with tempfile.TemporaryDirectory() as scratch:
        names = [name for name in vars(Check) if name != "sweep" and not name.startswith("_")]
        for name in [name for name in names if arguments.only in name]:
            try:
                getattr(Check(Path(scratch), simulate), name)()
                print(f"{'simulated' if simulate else 'PASS'}  {name}", flush=True)
            except (AssertionError, sweeps.BadInput, sweeps.SweepError) as error:
                failures += 1
                print(f"FAIL  {name}: {error!r}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
