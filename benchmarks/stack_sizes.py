"""The fused engine alone on one core: steps a second by stack size, net and kind of env."""

import contextlib
import time

from contenders import REFERENCE
from timing import print_table

from packtune.engines.base import start_trainer
from packtune.engines.trainer import Allocation
from packtune.envs.stepping.stalls import StallWatch
from packtune.sweeps.preparation.preparing import prepare

CASES = {f"a stack of {runs}": [f"seeds={runs}"] for runs in (1, 2, 4, 16, 64, 256)} | {
    "16 runs, 256x256 nets": ["seeds=16", "fcnet_hiddens=[256, 256]"],
    "16 runs of Pendulum-v1, which has no vector form": ["seeds=16", "env=Pendulum-v1"],
    "16 runs of packtune/Pendulum-v1": ["seeds=16", "env=packtune/Pendulum-v1"],
}


def rate(overrides: list[str]) -> float:
    """Over whole iterations after the first, for at least two seconds."""
    prepared = prepare(REFERENCE, ["lr=1e-3", *overrides])
    with contextlib.closing(StallWatch(600)) as watch:
        trainer = start_trainer(prepared.runs, Allocation(), {}, watch)
        trainer.iterate()
        began, steps = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < 2:
            steps += sum(progress.steps for progress in trainer.iterate().values())
        trainer.close()
    return steps / seconds


def main() -> None:
    rows = [
        [name, *(f"{rate([*overrides, f'compile={mode}']):,.0f}" for mode in ("auto", "eager"))]
        for name, overrides in CASES.items()
    ]
    print_table(["steps/s on one core", "kernel", "eager"], rows)


if __name__ == "__main__":
    main()
