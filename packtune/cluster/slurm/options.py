"""Reads a user's options of sbatch, as far as they decide what a job gets."""

import argparse
import contextlib
import math
import os
import re
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from packtune.cluster.slurm.commands import gpu_count
from packtune.errors import BadInput, short_repr
from packtune.hyperparameters.values import MIB
from packtune.resources.machines.nodes import MAX_CARDS, MAX_CPUS, MAX_NODES

WARNING_SIGNAL = "B:USR1"
"""What Slurm is asked to send before the time limit. `B:` has it go to the batch script alone."""

# Each option's letter, and the variable that sbatch reads in its place.
_READ = {
    "nodes": ("N", None),
    "ntasks": ("n", None),
    "ntasks-per-node": (None, None),
    "cpus-per-task": ("c", None),
    "cpus-per-gpu": (None, "CPUS_PER_GPU"),
    "mem": (None, "MEM_PER_NODE"),
    "mem-per-cpu": (None, "MEM_PER_CPU"),
    "mem-per-gpu": (None, "MEM_PER_GPU"),
    "gres": (None, "GRES"),
    "gpus": ("G", "GPUS"),
    "gpus-per-node": (None, "GPUS_PER_NODE"),
    "gpus-per-task": (None, "GPUS_PER_TASK"),
    "partition": ("p", "PARTITION"),
    "time": ("t", "TIMELIMIT"),
    "signal": (None, "SIGNAL"),
    "export": (None, "EXPORT"),
    "array": ("a", "ARRAY_INX"),
    "wrap": (None, None),
}
_REFUSED = {
    "array": "one job runs the whole sweep; for more nodes, pass --nodes",
    "wrap": "packtune writes the script; --print shows it",
}
_UNITS = {"K": 2**10, "M": MIB, "G": 2**30, "T": 2**40}


class JobOptions(NamedTuple):
    """What the options ask for on each node. None is left to packtune, and 0 is a whole node's."""

    nodes: int
    cpus: int | None
    gpus: int | None
    memory: int | None
    memory_per_cpu: int | None
    partition: str | None
    seconds: int | None
    """The time limit, if one is given."""
    passes_variables: bool


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"among the options for sbatch, {message}")


def read_options(arguments: Sequence[str]) -> JobOptions:
    """Raises BadInput for an option that a sweep's job cannot have. sbatch checks all the rest."""
    for argument in arguments:
        if not argument.isprintable() or argument in (":", "hetjob"):
            raise BadInput(f"{short_repr(argument)} cannot be an option of a sweep's job")
        if _is_a_script(argument):
            raise BadInput(f"sbatch would run {argument} for the sweep: {_REFUSED['wrap']}")
    parser = _Parser(add_help=False)
    for name, (letter, _) in _READ.items():
        parser.add_argument(f"--{name}", *([f"-{letter}"] if letter else []), dest=name)
    parser.add_argument("--exclusive", nargs="?", const="job")
    parser.add_argument("--wait", "-W", action="store_true")
    typed = vars(parser.parse_known_args(arguments)[0])
    if typed["wait"]:
        raise BadInput("sbatch's --wait is refused: put --wait before the --, to follow the job")
    given = {
        name: typed[name] or (variable and os.environ.get(f"SBATCH_{variable}")) or ""
        for name, (_, variable) in _READ.items()
    }
    for name in filter(given.get, _REFUSED):
        raise BadInput(f"sbatch's --{name} is refused: {_REFUSED[name]}")
    if given["signal"] and not re.fullmatch(rf"{WARNING_SIGNAL}@\d+", given["signal"]):
        raise BadInput(f"sbatch's --signal must be {WARNING_SIGNAL}@SECONDS, the time for saving")

    def count(name: str, most: int = MAX_CPUS) -> int | None:
        """Of a range its start, and of a type and a number that number."""
        number = re.split("[-,]", given[name].rpartition(":")[2])[0]
        if given[name] and not (number.isdecimal() and int(number) <= most):
            raise BadInput(f"sbatch's --{name}: expected 0 to {most}; found {given[name]!r}")
        return int(number) if given[name] else None

    nodes = count("nodes", MAX_NODES) or 1
    tasks = count("ntasks-per-node") or math.ceil((count("ntasks") or 1) / nodes)
    gpus = gpu_count(given["gres"]) or count("gpus-per-node", MAX_CARDS)
    if (in_all := count("gpus", MAX_CARDS * nodes)) is not None:
        gpus = math.ceil(in_all / nodes)
    elif a_task := count("gpus-per-task", MAX_CARDS):
        gpus = tasks * a_task
    cpus = tasks * (count("cpus-per-task") or 1)
    if gpus and (a_gpu := count("cpus-per-gpu")):
        cpus = gpus * a_gpu
    is_sized = any(given[name] for name in _READ if name.startswith(("cpus", "ntasks")))
    memory, a_cpu, for_gpus = (_size(n, given[n]) for n in ("mem", "mem-per-cpu", "mem-per-gpu"))
    return JobOptions(
        nodes=nodes,
        cpus=0 if typed["exclusive"] == "job" else cpus if is_sized else None,
        gpus=gpus,
        memory=for_gpus * (gpus or 1) if for_gpus else memory,
        memory_per_cpu=a_cpu,
        partition=given["partition"] or None,
        seconds=seconds_of(given["time"]),
        passes_variables=(given["export"] or "ALL").partition(",")[0].upper() == "ALL",
    )


def _is_a_script(word: str) -> bool:
    with contextlib.suppress(OSError), open(word if os.path.isfile(word) else "", "rb") as file:
        return file.read(2) == b"#!"
    return False


def _size(name: str, text: str) -> int | None:
    if not text:
        return None
    if not (size := re.fullmatch(r"(\d{1,15})([KMGT]?)B?", text.upper())):
        raise BadInput(f"sbatch's --{name}: expected a size such as 16G; found {short_repr(text)}")
    return int(size[1]) * _UNITS[size[2] or "M"]


def seconds_of(limit: str) -> int | None:
    """A limit as Slurm writes it: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. None for any other."""
    if not re.fullmatch(r"(\d{1,9}-)?\d{1,9}(:\d{1,9}){0,2}", limit):
        return None
    days, _, clock = limit.rpartition("-")
    parts = list(map(int, clock.split(":")))
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = 86_400 * int(days or 0) + sum(a * b for a, b in zip(parts, units, strict=False))
    return 60 * math.ceil(seconds / 60) or None
