"""On one GPU: the reference sweep beside Tune + RLlib at its best share, and 1,024 runs at once.

With --simulate it runs small on the CPU, which only checks this script.
"""

import argparse
import os

from contenders import REFERENCE, ours, peer
from timing import machine, print_table

MODES = {
    "eager": ["compile=eager"],
    "CUDA graphs": ["cuda_graphs=true"],
    "compiled, CUDA graphs": ["cuda_graphs=true", "compile=torch"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", action="store_true")
    real = not parser.parse_args().simulate
    spec = REFERENCE if real else REFERENCE | {"seeds": [1], "stop": {"steps": 8000}}
    print(machine() if real else "Simulated: a few runs on the CPU. No figure below is a GPU's.")
    # A trial needs a core, so a share below one over the cores adds no trial.
    shares = [0.25, 1 / len(os.sched_getaffinity(0))] if real else [0]
    plain = min(
        peer(
            "tune_rllib.py", spec | {"params": spec["params"] | {"num_gpus": share}}
        ).timing.seconds
        for share in shares
    )
    on_gpu = ["env=packtune/GpuCartPole-v0", "num_gpus=1"] if real else ["env=packtune/CartPole-v1"]
    rows = [["kernel, on the CPUs", f"{plain / ours(spec).timing.seconds:.1f}", ""]]
    for name, mode in list(MODES.items())[: None if real else 1]:
        reference, many = (
            ours(spec, *on_gpu, *mode),
            ours(spec, *on_gpu, *mode, f"seeds={256 if real else 2}"),
        )
        rows.append([name, f"{plain / reference.timing.seconds:.1f}", f"{many.rate:,.0f}"])
    print(f"Tune + RLlib at its best share: {plain:.1f} s. The targets are 50x and 10,000,000.")
    print_table(["mode", "reference sweep, x Tune + RLlib", "steps/s of 1,024 runs"], rows)


if __name__ == "__main__":
    main()
