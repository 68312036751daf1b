"""Times the reference sweep on one GPU, beside the same machine's CPUs and plain Tune + RLlib.

It has 32 runs or 1,024, on Gymnasium's CartPole or on the torch one. Each figure is printed and
stored as soon as it is known. With --simulate, a few short runs take a GPU's code path on the CPU,
which only checks this script.
"""

import argparse
import itertools
import json
import os
import tempfile
from pathlib import Path

from contenders import REFERENCE, ours, peer
from timing import SIMULATED_GPU, machine, print_table

from packtune.resources.machines.cards import first_product_name

ENVS = {"host": "CartPole-v1", "torch": "packtune/CartPole-v1"}
LAYOUTS = {"CPUs": 0, "card": 1, "auto": "auto"}
TARGETS = "Targets: 20,000,000 steps/s at 1,024 runs; 50 x at 32 runs; auto within 1.2 of the best."


class Race:
    def __init__(self, is_real: bool, out: Path, cache: str) -> None:
        self.is_real, self.out, self.cache = is_real, out, cache
        self.spec = REFERENCE if is_real else REFERENCE | {"seeds": [1], "stop": {"steps": 8000}}
        card = first_product_name() if is_real else "none: simulated, so no figure is a GPU's"
        self.figures: dict = {"card": card, "machine": machine()}
        print(self.figures)

    def keep(self, name: str, **figures: float) -> None:
        self.figures[name] = figures
        self.out.write_text(json.dumps(self.figures, indent=2))
        print(name, figures, flush=True)

    def packtune(self, name: str, env: str, runs: int, share: float | str) -> None:
        seeds = runs // 4 if self.is_real else 1 + (runs > 32)
        overrides = [f"env={ENVS[env]}", f"seeds={seeds}", f"num_gpus={share}"]
        settings = {"TRITON_CACHE_DIR": f"{self.cache}/triton"}
        if simulates := bool(share and not self.is_real):
            overrides, settings = [*overrides, "compile=eager"], SIMULATED_GPU
        result = ours(self.spec, *overrides, cache=self.cache, env=settings, simulates=simulates)
        self.keep(
            name,
            seconds=round(result.timing.seconds, 1),
            steps_a_second_in_a_trial=round(result.rate),
            trials=result.runs["trial_id"].nunique(),
            part_on_card=float((result.runs["gpu_share"] > 0).mean()),
            score=round(result.runs["score"].mean()),
        )

    def plain(self) -> None:
        """On the CPUs, and with a share of the card for each core."""
        for share in (0, 1 / len(os.sched_getaffinity(0))) if self.is_real else (0,):
            spec = self.spec | {"params": self.spec["params"] | {"num_gpus": share}}
            seconds = peer("tune_rllib.py", spec).timing.seconds
            self.keep(f"Tune + RLlib at a share of {share:.3g}", seconds=round(seconds, 1))

    def summary(self, sizes: list[int]) -> None:
        plain = [each["seconds"] for name, each in self.figures.items() if "RLlib" in name]
        rows = []
        for runs, env in itertools.product(sizes, ENVS):
            cpus, card, auto = (self.figures[f"{runs} runs, {env} env, {each}"] for each in LAYOUTS)
            seconds = [each["seconds"] for each in (cpus, card, auto)]
            lead = f"{min(plain) / seconds[2]:.1f}" if plain and runs == 32 else ""
            rate = f"{card['steps_a_second_in_a_trial']:,}"
            ratios = [f"{seconds[2] / min(seconds[:2]):.2f}", lead]
            rows.append([str(runs), env, *map(str, seconds), rate, *ratios])
        header = ["runs", "env", *(f"s, {each}" for each in LAYOUTS), "steps/s, card"]
        print_table([*header, "auto over the best", "x Tune + RLlib"], rows)
        print(TARGETS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--runs", type=int, choices=[32, 1024], help="only this size")
    parser.add_argument("--out", type=Path, default=Path("gpu-speed.json"))
    options = parser.parse_args()
    if not options.simulate and not first_product_name():
        parser.error("there is no GPU; --simulate checks this script without one")
    sizes = [options.runs] if options.runs else [32, 1024]
    with tempfile.TemporaryDirectory() as cache:
        race = Race(not options.simulate, options.out, cache)
        race.packtune("32 runs, torch env, card, with no kernel compiled yet", "torch", 32, 1)
        for runs, env, layout in itertools.product(sizes, ENVS, LAYOUTS):
            race.packtune(f"{runs} runs, {env} env, {layout}", env, runs, LAYOUTS[layout])
        if 32 in sizes:
            race.plain()
        race.summary(sizes)


if __name__ == "__main__":
    main()
