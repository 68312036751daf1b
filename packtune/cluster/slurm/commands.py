"""Calls Slurm's own commands, and reads what they say of jobs and nodes."""

import contextlib
import os
import re
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from packtune.errors import BadInput
from packtune.hyperparameters.values import MIB
from packtune.process_state import in_slurm_job
from packtune.resources.machines.nodes import Node

_ENDED = {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"}
_ENDED |= {"DEADLINE", "OUT_OF_MEMORY"}
# With these a user changes what squeue and sinfo list, or which jobs scancel takes.
_USERS_FILTERS = ("SQUEUE_", "SINFO_", "SCANCEL_")
# Within a job, the variables that describe it. A job that is submitted there must not inherit them.
_OF_THIS_JOB = re.compile(r"SLURMD?_(?!CONF|CLUSTERS$|JWT$)\w+|SRUN_\w+|CUDA_VISIBLE_DEVICES")
# srun would read these as options, and give the step only one task's part of its node.
_OF_A_TASK = re.compile(
    r"SRUN_CPUS_PER_TASK|SLURM_(NPROCS|NTASKS\w*|CPUS_PER_\w+|GPUS\w*|GPU_BIND|TRES_\w+|MEM_PER_\w+"
    r"|DISTRIBUTION|CPU_BIND\w*|EXACT|EXCLUSIVE|HOSTFILE|LABELIO|UNBUFFEREDIO|STD\w+MODE)"
    r"|CUDA_VISIBLE_DEVICES"
)
ONE_TASK = ("srun", "--nodes=1", "--ntasks=1", "--overlap", "--mem=0", "--mpi=none", "--export=ALL")
"""Starts a step beside the job's others. Use it with `step_variables`."""
_BUSY = re.compile("timed out|Unable to contact|Connection re|temporarily unavailable|Zero Bytes")
_TRIES, _PAUSE_SECONDS = 4, 2


class NoAnswer(BadInput):
    """Slurm's controller has not answered. It may still have done what it was asked."""


def slurm(*command: str, given: str = "", variables: Mapping[str, str] | None = None) -> str:
    """Run a command, and return its output. Raises BadInput with what it says if it fails.

    A busy controller is asked again, though not for a job, of which there could then be two.
    """
    for _ in range(0 if command[0] == "sbatch" else _TRIES - 1):
        with contextlib.suppress(NoAnswer):
            return _output_of(command, given, variables or {})
        time.sleep(_PAUSE_SECONDS)
    return _output_of(command, given, variables or {})


def _output_of(command: Sequence[str], given: str, variables: Mapping[str, str]) -> str:
    if not shutil.which(command[0]):
        raise BadInput(f"Slurm's {command[0]} is not on the PATH; use the cluster's login node")
    env = {name: each for name, each in os.environ.items() if not name.startswith(_USERS_FILTERS)}
    if in_slurm_job():
        env = {name: each for name, each in env.items() if not _OF_THIS_JOB.fullmatch(name)}
    done = subprocess.run(
        command,
        input=given,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        env=env | dict(variables),
    )
    if done.returncode:
        kind = NoAnswer if _BUSY.search(done.stderr) else BadInput
        raise kind(done.stderr.strip() or f"{command[0]} ended with status {done.returncode}")
    return done.stdout


class QueuedJob(NamedTuple):
    """A job as squeue lists it. `reason` is why it waits or has ended, in Slurm's word."""

    state: str
    reason: str
    is_preempted: bool
    restarts: int
    name: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def on_cluster(name: str | None) -> dict[str, str]:
    """The variables that point Slurm's commands at another of the site's clusters."""
    return {"SLURM_CLUSTERS": name} if name else {}


def queued_job(number: str, cluster: str | None = None) -> QueuedJob | None:
    """One of the user's jobs. Slurm forgets a job some minutes after its end."""
    fields = "--Format=JobID:|,State:|,Reason:|,PreemptTime:|,RestartCnt:|,Name:"
    options = "--me", "--all", "--states=all", "--noheader", fields
    for line in slurm("squeue", *options, variables=on_cluster(cluster)).splitlines():
        if line.startswith(f"{number}|"):
            _, state, reason, preempted, restarts, name = line.split("|", 5)
            return QueuedJob(state, reason, any(map(str.isdigit, preempted)), int(restarts), name)
    return None


def allocated_nodes(number: str) -> list[Node]:
    """The GPUs and the memory that a job holds on each of its nodes. Their CPUs are left at 0."""
    line = r"(?m)^ +Nodes=(\S+) CPU_IDs=\S* Mem=(\d+) GRES=(\S*)"
    return [
        Node(name, 0, gpu_count(resources), int(mebibytes) * MIB or None)
        for names, mebibytes, resources in re.findall(
            line, slurm("scontrol", "--details", "show", "job", number)
        )
        for name in slurm("scontrol", "show", "hostnames", names).split()
    ]


def partition_nodes(partitions: str | None) -> list[Node]:
    """One node of each size in these partitions, or in the default one. None without Slurm."""
    if not shutil.which("sinfo"):
        return []
    nodes = []
    for line in slurm("sinfo", "--all", "--noheader", "--exact", "-o%P %c %m %G").splitlines():
        partition, cpus, mebibytes, resources = line.split(maxsplit=3)
        named = partition.rstrip("*") in (partitions or "").split(",")
        if (named if partitions else partition.endswith("*")) and int(cpus):
            # A site that does not count memory leaves it at 1 MiB.
            memory = int(mebibytes) * MIB if int(mebibytes) > 1 else None
            nodes.append(Node(partition, int(cpus), gpu_count(resources), memory))
    return nodes


def gpu_count(resources: str) -> int:
    """The GPUs among generic resources such as `gpu`, `gpu:2,nic:1` or `gpu:a100:2(IDX:0,3)`."""
    entries = (each.split(":") for each in re.sub(r"\(.*?\)", "", resources).split(","))
    return sum(
        int(entry[-1]) if entry[-1].isdecimal() else 1
        for entry in entries
        if entry[0].removeprefix("gres/") == "gpu"
    )


def step_variables() -> dict[str, str]:
    """This process's variables, for an srun whose step is not to be like the job's tasks."""
    kept = {name: each for name, each in os.environ.items() if not _OF_A_TASK.fullmatch(name)}
    return kept | {"SLURM_CPU_BIND": "quiet,none"}
