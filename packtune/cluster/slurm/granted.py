"""Describes this machine by what a Slurm job holds of it, which its variables do not always say."""

import contextlib
import os

from packtune.cluster.slurm.commands import allocated_nodes
from packtune.errors import BadInput
from packtune.process_state import in_slurm_job
from packtune.resources.machines.nodes import Node, this_machine, with_memory_up_to
from packtune.resources.machines.slurm_limits import slurm_limits


def granted_machine(cpus: int | None = None, simulate_gpus: int = 0) -> Node:
    """`this_machine`, with no more memory than a job holds here. srun alone does not tell that."""
    machine = this_machine(cpus, simulate_gpus)
    if "SLURMD_NODENAME" in os.environ and in_slurm_job() and not slurm_limits().memory:
        with contextlib.suppress(BadInput):  # A container may lack Slurm's commands.
            for node in allocated_nodes(os.environ["SLURM_JOB_ID"]):
                if node.name == os.environ["SLURMD_NODENAME"]:
                    return with_memory_up_to(machine, node.memory)
    return machine
