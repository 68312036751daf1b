"""How time and memory grow from 1,000 to 10,000 runs: in the driver, and in loading a folder."""

import json
import sys
import tempfile
from pathlib import Path

from made_up_sweep import write_made_up_sweep
from timing import machine, print_table, timed

SIZES = (1_000, 10_000)
# Each script prints the CPU seconds and the peak resident KiB of its own process.
USAGE = "import resource; u = resource.getrusage(0); print(u.ru_utime + u.ru_stime, u.ru_maxrss)"
LOAD = f"import analysis, sys; assert len(analysis.load(sys.argv[1]).configs); {USAGE}"
DRIVE = f"""import sys
from packtune.cli.frontend import TERMINAL
from packtune.cluster.connection import RayOptions
from packtune.search_spaces.reading.validation import SpecReader
from packtune.sweeps.driver import run_sweep
run_sweep(SpecReader(sys.argv[1]), sys.argv[2], RayOptions(), TERMINAL)
{USAGE}"""


def tiny_runs(runs: int, stack: int) -> dict:
    params = {"lr": {"loguniform": [1e-5, 1e-1]}, "num_gpus": 0, "fcnet_hiddens": [16]}
    params |= {"train_batch_size": 16, "minibatch_size": 16, "num_epochs": 1}
    return {
        "env": "packtune/CartPole-v1",
        "params": params | {"num_envs_per_env_runner": 4},
        "search": {"method": "random", "samples": runs // 5},
        "seeds": 5,
        "stop": {"iterations": 2},
        "packing": {"max_stack": stack},
    }


def row(task: str, runs: int, script: str, *arguments: Path) -> list[str]:
    timing = timed([sys.executable, "-c", script, *map(str, arguments)])
    cpu, kib = map(float, timing.output.split()[-2:])
    return [
        task,
        f"{runs:,}",
        f"{timing.seconds:.1f} s",
        f"{cpu:.1f} s",
        f"{kib * 1024 / 1e9:.2f} GB",
    ]


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for runs in SIZES:
            write_made_up_sweep(out := Path(scratch, f"stored-{runs}"), runs)
            rows.append(row("load and rank, 100 iterations a run", runs, LOAD, out))
        for stack, sizes in ((32, SIZES), (1, (100, 1_000))):
            for runs in sizes:
                (spec := Path(scratch, "spec.json")).write_text(json.dumps(tiny_runs(runs, stack)))
                out = Path(scratch, f"driven-{stack}-{runs}")
                rows.append(row(f"drive, {stack} to a trial", runs, DRIVE, spec, out))
    print(machine())
    print_table(["task", "runs", "wall clock", "CPU of the process", "its peak memory"], rows)


if __name__ == "__main__":
    main()
