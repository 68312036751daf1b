"""Times sweeps on one GPU, and holds them to the targets. It is meant to take under 10 minutes.

The figures come with the most telling first: the two that the targets need, then off-policy
algorithms and batched simulators, and then `auto` beside the CPUs and the card. Each is printed and
stored as soon as it is known. One is `not run` if it lacks a library or the time; a later command
with the same --out measures what is left.

With --simulate, a few short runs take a GPU's code path on the CPU, which only checks this script.
"""

import argparse
import itertools
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from contenders import REFERENCE, ours, peer
from gpu_bench import STAND_IN, Missing, notes, require
from gpu_graphs import OFF_POLICY_ENVS
from timing import SIMULATED_GPU, machine, print_table

from packtune.resources.machines.cards import first_product_name

TARGET_RATE, TARGET_LEAD, TARGET_AUTO = 20_000_000, 50, 1.2
"""Steps a second at 1,024 runs; times plain Tune + RLlib at 32; `auto`'s time over the best."""
ENVS = {"torch": "packtune/CartPole-v1", "host": "CartPole-v1"}
LAYOUTS = {"card": 1, "auto": "auto", "CPUs": 0}
PLAIN, RATE = "32 runs, plain Tune + RLlib", "steps_a_second_in_a_trial"
_MANY_ENVS = {"num_envs_per_env_runner": 1024, "train_batch_size": 32768, "minibatch_size": 8192}
_OFF_POLICY = {"num_envs_per_env_runner": 1, "train_frequency": 1, "fcnet_hiddens": [256, 256]}
_OFF_POLICY |= {"num_steps_sampled_before_learning_starts": 256, "steps_per_iteration": 1000}
_OFF_POLICY |= {"replay_capacity": 10_000}


class Figure(NamedTuple):
    """`seconds` is a generous guess of how long it takes to measure."""

    name: str
    seconds: int
    measure: Callable[[], dict]


class Race:
    def __init__(self, is_real: bool, cache: str) -> None:
        self.is_real, self.cache = is_real, cache

    def figures(self) -> Iterator[Figure]:
        def reference(runs: int, env: str, layout: str, remark: str = "") -> Figure:
            measure = partial(self.reference, runs, ENVS[env], LAYOUTS[layout])
            return Figure(f"{runs} runs, {env} env, {layout}{remark}", 60 + runs // 16, measure)

        yield reference(32, "torch", "card", ", with no kernel compiled yet")
        yield reference(1024, "torch", "card")
        yield from (reference(32, env, "auto") for env in ENVS)
        yield Figure(f"{PLAIN} on the CPUs", 240, partial(self.plain, 0))
        for algorithm, env in OFF_POLICY_ENVS.items():
            spec = {"env": env, "algorithm": algorithm, "params": _OFF_POLICY}
            yield Figure(f"32 runs of {algorithm}", 60, partial(self.steady, spec))
        for name, env, runs in [
            ("1 run of SAC", "packtune/Pendulum-v1", 1),
            ("32 runs of SAC, host env", "Pendulum-v1", 32),
        ]:
            spec = {"env": env, "algorithm": "SAC", "params": _OFF_POLICY, "seeds": runs}
            yield Figure(name, 60, partial(self.steady, spec))
        yield Figure("1024 runs, gymnax", 150, partial(self.reference, 1024, *_GYMNAX))
        for name, env, packages in [
            ("a tensor simulator", STAND_IN, ()),
            ("Brax", "brax/hopper", ("brax",)),
            ("VMAS", "vmas/balance", ("vmas",)),
        ]:
            spec = {"env": env, "params": _MANY_ENVS | {"num_epochs": 4, "fcnet_hiddens": [64, 64]}}
            yield Figure(f"32 runs on {name}", 150, partial(self.steady, spec, *packages))
        yield from itertools.starmap(reference, itertools.product((32, 1024), ENVS, LAYOUTS))
        if self.is_real:
            share = 1 / len(os.sched_getaffinity(0))
            yield Figure(f"{PLAIN} with a share for each core", 300, partial(self.plain, share))

    @property
    def _reference(self) -> dict:
        params = REFERENCE["params"] | {"train_batch_size": 512, "num_epochs": 1}
        brief = {"params": params, "seeds": [1], "stop": {"steps": 1000}}
        return REFERENCE if self.is_real else REFERENCE | brief

    def reference(self, runs: int, env: str, share: float | str, *packages: str) -> dict:
        require(*packages, is_real=self.is_real)
        seeds = runs // 4 if self.is_real else 1 + (runs > 32)
        return self._packtune(self._reference | {"env": env, "seeds": seeds}, share)

    def steady(self, spec: dict, *packages: str) -> dict:
        """One stack on the whole card, for a few iterations beyond those that compile."""
        require(*packages, is_real=self.is_real)
        spec = {"seeds": 32, "stop": {"iterations": 8}} | spec
        if not self.is_real:
            small = {name: min(spec["params"].get(name, 0), each) for name, each in _SMALL.items()}
            params = spec["params"] | {name: each for name, each in small.items() if each}
            spec |= {"params": params, "seeds": 2, "stop": {"iterations": 3}}
        return self._packtune(spec, 1)

    def _packtune(self, spec: dict, share: float | str) -> dict:
        overrides, settings = [f"num_gpus={share}"], {"TRITON_CACHE_DIR": f"{self.cache}/triton"}
        if simulates := bool(share and not self.is_real):
            overrides, settings = [*overrides, "compile=eager"], SIMULATED_GPU
        result = ours(spec, *overrides, cache=self.cache, env=settings, simulates=simulates)
        runs = result.runs
        return {
            "seconds": round(result.timing.seconds, 1),
            RATE: round(result.rate),
            "trials": runs["trial_id"].nunique(),
            "part_on_card": float((runs["gpu_share"] > 0).mean()),
            "score": round(float(runs["score"].mean()), 1),
            "compiled": sorted(set(runs["compiled"])),
            "notes": notes(runs),
        }

    def plain(self, share: float) -> dict:
        spec = self._reference | {"params": self._reference["params"] | {"num_gpus": share}}
        return {"seconds": round(peer("tune_rllib.py", spec).timing.seconds, 1)}


_GYMNAX = "gymnax/CartPole-v1", 1, "gymnax"
_SMALL = {"num_envs_per_env_runner": 8, "train_batch_size": 256, "minibatch_size": 128}
_SMALL |= {"steps_per_iteration": 32, "num_steps_sampled_before_learning_starts": 32}


def outcome_of(figure: Figure, deadline: float) -> dict:
    if time.monotonic() + figure.seconds > deadline:
        return {"not run": "the time was over"}
    try:
        return figure.measure()
    except Missing as lack:
        return {"not run": str(lack)}
    except (Exception, SystemExit) as error:
        return {"failed": str(error)[-2000:]}


def targets(figures: dict[str, dict], is_real: bool) -> list[list[str]]:
    """A row for each target: what it asks, what was found, and the verdict."""

    def found(name: str, key: str = "seconds") -> float:
        return figures.get(name, {}).get(key, math.nan)

    def row(what: str, value: float, target: float, is_floor: bool = True) -> list[str]:
        verdict = "met" if (value >= target if is_floor else value <= target) else "missed"
        shown = f"{value:,.0f}" if value > 1000 else f"{value:.2f}"
        if math.isnan(value):
            shown, verdict = "", "not run"
        elif not is_real:
            verdict = "simulated"
        return [what, f"{'at least' if is_floor else 'at most'} {target:,}", shown, verdict]

    plain = [
        each["seconds"] for name, each in figures.items() if PLAIN in name and "seconds" in each
    ]
    rows = [row("steps/s at 1,024 runs", found("1024 runs, torch env, card", RATE), TARGET_RATE)]
    for env in ENVS:
        lead = min(plain, default=math.nan) / found(f"32 runs, {env} env, auto")
        rows.append(row(f"times plain Tune + RLlib: 32 runs, {env} env", lead, TARGET_LEAD))
    for runs, env in itertools.product((32, 1024), ENVS):
        card, auto, cpus = (found(f"{runs} runs, {env} env, {each}") for each in LAYOUTS)
        ratio = math.nan if math.isnan(card + cpus) else auto / min(card, cpus)
        rows.append(row(f"auto over the best: {runs} runs, {env} env", ratio, TARGET_AUTO, False))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--only", nargs="+", default=[""], help="figures whose names hold these")
    parser.add_argument("--seconds", type=float, default=570, help="the time for all, on a card")
    parser.add_argument("--out", type=Path, default=Path("gpu-speed.json"))
    options = parser.parse_args()
    is_real = not options.simulate
    if is_real and not first_product_name():
        parser.error("there is no GPU; --simulate checks this script without one")
    deadline = time.monotonic() + options.seconds if is_real else math.inf
    card = first_product_name() if is_real else "none: simulated, so no figure is a GPU's"
    whole = {"card": card, "machine": machine(), "figures": {}}
    print(f"{card}; {whole['machine']}")
    stored = json.loads(options.out.read_text()) if options.out.exists() else {}
    if stored | {"figures": {}} == whole:
        whole["figures"] = {n: each for n, each in stored["figures"].items() if "seconds" in each}
        print(f"{len(whole['figures'])} figures are kept from {options.out}")
    with tempfile.TemporaryDirectory() as cache:
        figures = whole["figures"]
        every = Race(is_real, cache).figures()
        if not (wanted := [each for each in every if any(x in each.name for x in options.only)]):
            parser.error("no figure has such a name")
        for figure in (each for each in wanted if each.name not in figures):
            figures[figure.name] = outcome_of(figure, deadline)
            options.out.write_text(json.dumps(whole, indent=2))
            print(figure.name, figures[figure.name], flush=True)
    print_table(["figure", "target", "found", "verdict"], targets(figures, is_real))
    sys.exit(any("failed" in each for each in figures.values()))


if __name__ == "__main__":
    main()
